"""Whether a job may join a queue now, should wait, or is refused."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from random import uniform
from time import monotonic
from types import EllipsisType
from typing import Generic, NamedTuple, NoReturn, TypedDict, TypeVar

import anyio.to_thread

from ..._config.durations import Duration
from ..._config.errors import Overloaded, Reason
from ..._config.settings import checked_name, count, optional_function, seconds
from ..._core.ticket import current_ticket
from ..._policy.triage import LONGEST_RETRY_AFTER
from ..._report.shed_log import Shed, ShedLog, logger
from ..._runtime.waking import running_loop
from . import metrics
from .ledger import Ledger

_T = TypeVar("_T")
JobDeadline = Duration | EllipsisType | None  # `...` stands for the backlog's


class Options(TypedDict, total=False):
    max_depth: int | None
    max_age: Duration | None
    max_wait: Duration
    deadline: Duration | None
    inherit_deadline: bool
    on_shed: Callable[[Shed], object] | None


class Reading(NamedTuple):
    depth: int | None  # None if the queue cannot tell
    age: float | None
    now: float  # by the ledger's clock


class Stamp(NamedTuple):
    """What an admitted job takes along, by the ledger's clock."""

    enqueued_at: float
    deadline_at: float | None


@dataclass
class Offer(Generic[_T]):
    push: Callable[[Stamp], _T]
    jobs: int
    what: str
    arrived: float
    deadline: float
    wait_until: float
    pushed: tuple[_T] | None = None


class Bound:
    """The settings and the decisions of every backlog. A subclass says how to read its queue."""

    def __init__(
        self,
        name: str,
        place: str,
        *,
        max_depth: int | None = None,
        max_age: Duration | None = None,
        max_wait: Duration = 0,
        deadline: Duration | None = None,
        inherit_deadline: bool = False,
        on_shed: Callable[[Shed], object] | None = None,
    ) -> None:
        if max_depth is None and max_age is None:
            raise ValueError("a backlog needs a bound: give max_depth, max_age or both")
        if not isinstance(inherit_deadline, bool):
            raise TypeError(f"inherit_deadline={inherit_deadline!r} must be True or False")
        self.name = checked_name(name)
        self._max_depth = inf if max_depth is None else count("max_depth", max_depth, least=1)
        self._max_age = inf if max_age is None else seconds("max_age", max_age, zero=False)
        self._max_wait = seconds("max_wait", max_wait)
        self._deadline = None if deadline is None else seconds("deadline", deadline, zero=False)
        self._inherit_deadline = inherit_deadline
        self._log = ShedLog(self.name, optional_function("on_shed", on_shed))
        self._pid = os.getpid()
        self._full_since = self._last_full_at = -inf
        self._warned_of_loop = False
        self._watcher = metrics.Watcher(self.name, place, self._figures)

    def admit(self, jobs: int = 1, *, deadline: JobDeadline = ...) -> float | None:
        """Wait for room for `jobs` more jobs, or raise `Overloaded`. Return their deadline, to store with them."""
        return self._enqueue(self._offer(_deadline_at, jobs, "*", deadline))

    async def admit_async(self, jobs: int = 1, *, deadline: JobDeadline = ...) -> float | None:
        """`admit` for an event loop. The queue is read in a thread."""
        return await self._enqueue_async(self._offer(_deadline_at, jobs, "*", deadline))

    def _read(self) -> Reading:
        raise NotImplementedError

    def _ledger(self) -> Ledger:
        raise NotImplementedError

    def _figures(self) -> metrics.Figures:
        depth, age, _ = self._read()
        return metrics.Figures(depth, age, self._ledger().counts())

    def _offer(self, push: Callable[[Stamp], _T], jobs: int, what: str, deadline: JobDeadline) -> Offer[_T]:
        if count("jobs", jobs, least=1) > self._max_depth:
            raise ValueError(f"jobs={jobs} can never fit in max_depth={self._max_depth}: enqueue fewer at a time")
        now, callers = monotonic(), current_ticket().remaining()
        callers = inf if callers is None else callers
        own = self._deadline if deadline is ... else deadline
        left = min(inf if own is None else seconds("deadline", own), callers if self._inherit_deadline else inf)
        return Offer(push, jobs, what, now, now + left, now + min(self._max_wait, callers, left))

    def _enqueue(self, offer: Offer[_T]) -> _T:
        if self._max_wait and _on_event_loop():
            offer.wait_until = offer.arrived
            if not self._warned_of_loop:
                self._warned_of_loop = True
                logger.warning("backlog %r cannot wait on an event loop: await the `_async` method", self.name)
        while True:
            pause = self._try(offer)
            if offer.pushed:
                return offer.pushed[0]
            time.sleep(pause)

    async def _enqueue_async(self, offer: Offer[_T]) -> _T:
        while True:
            pause = await anyio.to_thread.run_sync(self._try, offer)
            if offer.pushed:
                return offer.pushed[0]
            await anyio.sleep(pause)

    def _try(self, offer: Offer[_T]) -> float:
        """Push, refuse, or give the seconds until the next try.

        Reading and pushing are one call, so that only producers that are inside it together can overshoot.
        """
        depth, age, clock = self._read()
        depth, age, now = depth or 0, age or 0.0, monotonic()
        surplus = depth + offer.jobs - self._max_depth
        if surplus <= 0 and age <= self._max_age:
            self._last_full_at = -inf
            if now >= offer.deadline:
                self._refuse(offer, Reason.EXPIRED, 0.0, age)
            offer.pushed = (offer.push(Stamp(clock, None if offer.deadline == inf else clock + offer.deadline - now)),)
            return 0.0

        if now - self._last_full_at > 2 * LONGEST_RETRY_AFTER:
            self._full_since = now
        self._last_full_at = now
        # Uneven, so that waiting producers do not all see the same free place.
        pause = min(0.01 + (now - offer.arrived) / 4, 0.25) * uniform(0.5, 1)
        if now + pause < offer.wait_until:
            return pause
        # A queue in balance drains `depth` jobs in `age` seconds. One that stays full is likely to do so as long again.
        room_after = max(age * surplus / depth if surplus > 0 else 0.0, age - self._max_age, now - self._full_since)
        self._refuse(offer, Reason.QUEUE_FULL if surplus > 0 else Reason.WAIT_TOO_LONG, room_after, age)

    def _refuse(self, offer: Offer[_T], reason: Reason, room_after: float, age: float) -> NoReturn:
        retry_after = min(max(room_after, 1.0), LONGEST_RETRY_AFTER / 1.5) * uniform(1, 1.5)
        wait, waited = max(age, room_after), monotonic() - offer.arrived
        self._ledger().add(reason.value)
        if self._pid != os.getpid():  # the timer that ends the log's window did not survive the fork
            self._pid = os.getpid()
            self._log.start_afresh()
        shed = Shed(reason, self.name, "jobs", offer.what, None, 0, waited, None, retry_after, wait)
        self._log.write(shed, line=self._log.wants_line(shed.class_name, reason))
        raise Overloaded(reason, retry_after, estimated_wait=wait)


def _deadline_at(stamp: Stamp) -> float | None:
    return stamp.deadline_at


def _on_event_loop() -> bool:
    if trio := sys.modules.get("trio"):
        with suppress(RuntimeError):
            return bool(trio.lowlevel.current_task())
    return running_loop() is not None
