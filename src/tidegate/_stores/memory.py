"""The store of a gate that has its slots to itself."""

from collections.abc import Callable, Sequence
from functools import cached_property
from time import monotonic

from .._policy.flows import ClassState
from .protocol import Rates, Worker


class MemoryStore:
    scope = "memory"
    up = True
    remote = False
    mailbox = None

    def __init__(self, worker: Worker, clock: Callable[[], float] = monotonic) -> None:
        self._clock = clock
        self.transaction = worker.lock

    @cached_property
    def rates(self) -> Rates:
        from .windows import RateWindows, WindowTable

        return RateWindows(WindowTable(self._clock), self._clock)

    def tally(self, request_class: ClassState) -> Sequence[float]:
        return list(request_class.tally)

    def follow_settings(self) -> None:
        pass

    def close(self, *, forked: bool = False) -> None:
        pass
