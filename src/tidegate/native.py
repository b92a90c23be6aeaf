"""The standard library as it is without gevent's patches.

A gate's lock is shared with threads of the operating system, which must go on while a worker's greenlets block.
"""

import importlib
import sys
from _thread import LockType
from collections.abc import Callable
from functools import cache
from typing import Any


@cache
def original(module: str, name: str) -> Any:
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original(module, name) if monkey else getattr(importlib.import_module(module), name)


def new_lock() -> LockType:
    lock: LockType = original("_thread", "allocate_lock")()
    return lock


def start_thread(work: Callable[[], object]) -> None:
    original("_thread", "start_new_thread")(work, ())


def under_gevent() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("socket"))
