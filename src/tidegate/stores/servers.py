"""Which server this process works for, found without asking anyone."""

import os
import sys
from contextlib import suppress
from traceback import walk_stack

# Where the functions live that these servers give to `multiprocessing` as their workers.
_WORKER_MODULES = ("uvicorn._subprocess", "hypercorn.", "granian.server")


def master_pid() -> int | None:
    """The process that started this worker, or None outside a server that has workers."""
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
    """Whether this is a master that loads the app before it forks its workers."""
    if uwsgi := sys.modules.get("uwsgi"):
        return not uwsgi.worker_id()
    if "gunicorn.arbiter" not in sys.modules:
        return False
    callers = {frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe())}
    return "gunicorn.arbiter" in callers and not any(name.startswith("gunicorn.workers") for name in callers)


def namespace() -> int:
    """Containers can share a directory without sharing process ids."""
    with suppress(OSError):
        return os.stat("/proc/self/ns/pid").st_ino
    return 0
