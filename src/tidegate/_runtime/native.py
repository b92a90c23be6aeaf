"""The standard library as it is without gevent's patches.

A gate's lock is shared with threads of the operating system, which must go on while a worker's greenlets block.
"""

import importlib
import sys
from _thread import LockType
from collections.abc import Callable
from functools import cache
from typing import Any, Protocol


@cache
def original(module: str, name: str) -> Any:
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original(module, name) if monkey else getattr(importlib.import_module(module), name)


def new_lock() -> LockType:
    lock: LockType = original("_thread", "allocate_lock")()
    return lock


class OwnedLock(Protocol):
    def acquire(self, blocking: bool = True) -> bool: ...

    def release(self) -> None: ...

    def __enter__(self) -> object: ...

    def __exit__(self, *error: object) -> None: ...

    def _is_owned(self) -> bool:
        """Whether this thread holds it."""


def new_owned_lock() -> OwnedLock:
    """A lock by which a finalizer or a signal handler can tell that it has interrupted the holder."""
    lock: OwnedLock = original("_thread", "RLock")()
    return lock


def start_thread(work: Callable[[], object]) -> None:
    original("_thread", "start_new_thread")(work, ())


def under_gevent() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("socket"))
