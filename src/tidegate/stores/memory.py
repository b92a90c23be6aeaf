"""The store of a gate that has its slots to itself, and the base of the shared ones."""

from _thread import LockType
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from ..errors import Reason
from ..policy.flows import REFUSED, Request
from ..policy.lanes import Lane
from ..policy.scheduler import Scheduler
from ..shed_log import logger

if TYPE_CHECKING:
    from limits import RateLimitItem

    from .notices import Notices
    from .quota import Quota


class Worker(NamedTuple):
    """This process's side of a gate."""

    name: str
    scheduler: Scheduler
    lock: LockType  # guards the scheduler
    wake: Callable[[], None]  # wakes the waiters in the scheduler's outbox; takes the lock
    upkeep: Callable[[], None]  # for a keeper to call often, without the lock


class MemoryStore:
    scope = "memory"
    up = True
    remote = False
    notices: "Notices | None" = None

    def __init__(self, worker: Worker, clock: Callable[[], float] = monotonic) -> None:
        self._worker = worker
        self._scheduler = worker.scheduler
        self._clock = clock
        # Every decision is made inside `turn`. A shared store reads the other workers' rows on the way in, and
        # writes this worker's on the way out.
        self.turn: AbstractContextManager[object] = worker.lock
        self._news: deque[tuple[int, str, Exception | None]] = deque()

    def note(self, level: int, text: str, error: Exception | None = None) -> None:
        """Keep a line for the log. A log handler may block, yield or use the gate, so it never runs under the lock."""
        self._news.append((level, f"gate {self._worker.name!r} {text}", error))

    def write_log(self) -> None:
        with suppress(IndexError):  # another thread took the last line
            while self._news:
                level, text, error = self._news.popleft()
                logger.log(level, "%s", text, exc_info=error)

    def totals(self, lane: Lane) -> Sequence[float]:
        """The lane's tally for the whole server."""
        return list(lane.tally)

    def arrive_at_rate(self, request: Request, rates: "Sequence[RateLimitItem]", now: float) -> None:
        """Like the scheduler's `arrive`. Only a request that passes the door is charged."""
        key = (request.route.lane.name, repr(request.tenant))
        if blocked_for := self._quota.blocked_for(rates, *key):
            self._scheduler.refuse(request, Reason.RATE_LIMITED, now, retry_after=blocked_for)
            return
        self._scheduler.arrive(request, now)
        if request.state != REFUSED:
            self._charge(request, rates, key)

    def follow_settings(self) -> None:
        """The gate's classes may have changed. Called with the lock held."""

    def close(self) -> None:
        """The gate is gone, or the process is ending."""

    def disown(self) -> None:
        """This is a forked child: let go of what belongs to the parent, without touching it."""

    @cached_property
    def _quota(self) -> "Quota":
        from .quota import Quota, WindowTable

        return Quota(WindowTable(self._clock), self._clock)

    def _charge(self, request: Request, rates: "Sequence[RateLimitItem]", key: tuple[str, str]) -> None:
        self._quota.charge(rates, *key)
