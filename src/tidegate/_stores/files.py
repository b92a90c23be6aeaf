"""The host's directories: one for each user, and in it one for each gate of each server or named store."""

import errno
import mmap
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from .._runtime import native
from .._runtime.digests import hex_digest
from .._runtime.processes import start_time
from . import servers

# A named store's counters and rates wait this long for a worker to come back.
_KEEP_NAMED = 24 * 3600

# gevent's leaves a pipe open until its loop next runs, and can switch greenlets while the gate is locked.
close: Callable[[int], None] = native.original("os", "close")

digest = partial(hex_digest, 8)


def server_label(master_pid: int) -> str:
    return f"server-{servers.namespace()}-{master_pid}-{start_time(master_pid)}"


def open_directory(label: str, gate_name: str) -> Path:
    """Raises `OSError` if there is nowhere safe to write."""
    chosen = os.environ.get("TIDEGATE_DIR")
    # A mapped file on a disk can stall its writer while it is flushed.
    base = chosen or ("/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir())
    root = Path(base, f"tidegate-{os.geteuid()}")
    root.mkdir(0o700, parents=True, exist_ok=True)
    found = root.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise PermissionError(f"{root} must be a directory, not a link, that only this user can open")
    directory = root / f"{label}.{digest(gate_name)}"
    directory.mkdir(0o700, exist_ok=True)
    for other in root.iterdir():
        with suppress(OSError, ValueError, IndexError):
            if other != directory and _is_abandoned(other):
                shutil.rmtree(other)
    return directory


def open_file(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def map_file(descriptor: int, size: int) -> mmap.mmap:
    if os.fstat(descriptor).st_size < size:
        # On a full file system, touching a page that was never allocated kills the process.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, size)
        else:
            os.ftruncate(descriptor, size)
    return mmap.mmap(descriptor, size)


def ring(pipe: Path | str, message: bytes = b"!") -> bool:
    """Write to a worker's named pipe, and say whether the worker lives: the pipe has a reader only then."""
    try:
        descriptor = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
    except OSError as error:
        # Running out of descriptors says nothing about the worker.
        return error.errno not in (errno.ENXIO, errno.ENOENT)
    with suppress(OSError):  # it has been rung many times already
        os.write(descriptor, message)
    close(descriptor)
    return True


def _is_abandoned(directory: Path) -> bool:
    if any(ring(pipe, b"") for pipe in directory.glob("bell-*")):
        return False
    kind, *identity = directory.stem.split("-")
    if kind == "server" and int(identity[0]) == servers.namespace():
        return start_time(int(identity[1])) != identity[2]
    return time.time() - directory.stat().st_mtime > _KEEP_NAMED
