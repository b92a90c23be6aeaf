"""The store of a gate that has its slots to itself, and the seam that the shared stores fill."""

from _thread import LockType
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING

from ..policy.flows import Lane

if TYPE_CHECKING:
    from .quota import Quota


class MemoryStore:
    scope = "memory"

    def __init__(self, lock: LockType, clock: Callable[[], float]) -> None:
        # Every decision is made inside `turn`. A shared store reads the other workers' rows on the way in, and
        # writes this worker's on the way out.
        self.turn: AbstractContextManager[object] = lock
        self._clock = clock

    @cached_property
    def quota(self) -> "Quota":
        from .quota import Quota, WindowTable

        return Quota(WindowTable(self._clock), self._clock)

    def totals(self, lane: Lane) -> Sequence[float]:
        """The lane's tally for the whole server."""
        return list(lane.tally)
