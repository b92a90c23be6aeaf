"""Which server this process works for, found without asking anyone."""

import os
import sys
from contextlib import suppress
from traceback import walk_stack

# Where the functions live that these servers give to `multiprocessing` as their workers.
_WORKER_MODULES = ("uvicorn._subprocess", "hypercorn.", "granian.server")


_master: int | None = None


def master_pid() -> int | None:
    """The process that started this worker, or None outside a server that has workers."""
    # Remembered, so that a child which a handler forks belongs to the same server.
    global _master
    _master = _master or _find_master()
    return _master


def _find_master() -> int | None:
    if uwsgi := sys.modules.get("uwsgi"):
        if uwsgi.masterpid():
            return int(uwsgi.masterpid())
        # Without a master, the first worker starts the others.
        return None if uwsgi.numproc == 1 else os.getpid() if uwsgi.worker_id() == 1 else os.getppid()
    if "gunicorn.arbiter" in sys.modules and os.environ.get("SERVER_SOFTWARE", "").startswith("gunicorn"):
        return os.getppid()
    if processes := sys.modules.get("multiprocessing"):
        target = getattr(processes.current_process(), "_target", None)
        if (getattr(target, "__module__", None) or "").startswith(_WORKER_MODULES):
            return int(processes.parent_process().pid)
    return None


def is_preloading() -> bool:
    """Whether the app is being loaded before this process, or a fork of it, has become a worker."""
    if uwsgi := sys.modules.get("uwsgi"):
        return not uwsgi.worker_id()
    # A spawned worker first imports the script that started the server.
    if (processes := sys.modules.get("multiprocessing")) and hasattr(processes.current_process(), "_inheriting"):
        return True
    if "gunicorn.arbiter" not in sys.modules:
        return False
    # Every thread's callers, because the app may have started a thread in the master.
    stacks = map(walk_stack, sys._current_frames().values())
    callers = {frame.f_globals.get("__name__", "") for stack in stacks for frame, _ in stack}
    return "gunicorn.arbiter" in callers and not any(name.startswith("gunicorn.workers") for name in callers)


def namespace() -> int:
    """Containers can share a directory without sharing process ids."""
    with suppress(OSError):
        return os.stat("/proc/self/ns/pid").st_ino
    return 0
