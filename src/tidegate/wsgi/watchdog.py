"""Looks at running requests from outside, because a thread that is blocked on its caller cannot."""

import os
from collections.abc import Callable
from time import monotonic
from typing import Protocol
from weakref import ref

from .._report.shed_log import logger
from .._runtime import native

_EVERY = 0.25


class Watched(Protocol):
    def check_caller(self, now: float) -> None: ...


# Weak, so that a response which is dropped unclosed is still finalized.
watched: dict[int, Callable[[], Watched | None]] = {}
_started = native.new_lock()


def watch(run: Watched) -> None:
    watched[id(run)] = ref(run)
    if not _started.locked() and _started.acquire(blocking=False):
        native.start_thread(_patrol)


def _patrol() -> None:
    sleep = native.original("time", "sleep")
    while True:
        sleep(_EVERY)
        _check_all()


def _check_all() -> None:
    for reference in list(watched.values()):
        if run := reference():
            try:
                run.check_caller(monotonic())
            except Exception:
                # Once for each run, and the others must still be watched.
                watched.pop(id(run), None)
                logger.exception("stopped watching a request for a slow caller")


def _start_afresh() -> None:
    global _started
    watched.clear()
    _started = native.new_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
