"""Keeps gates whole across a fork."""

import os
from _thread import get_ident
from functools import partial
from typing import Protocol
from weakref import WeakSet

from .native import OwnedLock


class Forkable(Protocol):
    lock: OwnedLock

    def start_afresh_in_child(self) -> None: ...


watched: WeakSet[Forkable] = WeakSet()
# Locked across a fork, so that no child starts from half a decision.
_forking: dict[int, list[Forkable]] = {}


def _before() -> None:
    locked = _forking[get_ident()] = sorted(watched, key=id)
    for each in locked:
        each.lock.acquire()


def _after(in_child: bool) -> None:
    for each in _forking.pop(get_ident(), ()):
        if in_child:
            each.start_afresh_in_child()
        each.lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=partial(_after, False), after_in_child=partial(_after, True))
