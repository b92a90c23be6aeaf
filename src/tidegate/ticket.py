"""What running work knows about its own deadline."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from math import inf, isnan
from time import monotonic
from types import TracebackType

from . import waking
from .durations import Duration, in_seconds
from .errors import DeadlineExceeded
from .processes import start_time

DEADLINE_HEADER = "X-Deadline-Ms"
DEADLINE_VARIABLE = "TIDEGATE_DEADLINE_MS"
_IMPORTED_AT = monotonic()

_MILLISECONDS = re.compile(r"\s*[-+]?[0-9]{1,12}(\.[0-9]{1,20})?\s*")
_THOUSANDS = re.compile(r"[0-9]{1,3}(,[0-9]{3})+(\.[0-9]*)?")


def parse_milliseconds(text: str) -> float:
    """The seconds in a value of the deadline header. Of repeated values, the shortest counts."""
    if len(text) <= 12 and text.isdecimal():
        return int(text) / 1000
    if len(text) <= 256 and not _THOUSANDS.fullmatch(text):
        values = text.split(",")
        if all(map(_MILLISECONDS.fullmatch, values)):
            return min(float(value.strip()) for value in values) / 1000
    raise ValueError(
        f"{DEADLINE_HEADER} must be the milliseconds left, as a plain number of at most 12 digits such as 30000"
    )


class Ticket:
    """The right to run, until a deadline if there is one.

    The gate makes tickets. Work outside it makes its own, and `with ticket:` makes that the current one.
    """

    deadline: float
    _clock: Callable[[], float] = monotonic
    _timeout: Callable[[float | None], AbstractAsyncContextManager[waking.Timer]] = staticmethod(waking.timeout)
    _cut = False  # the deadline cut the work short, so its length says little about the next run
    _entered: tuple["Ticket", ...] = ()

    def __init__(self, seconds_left: Duration | None = None) -> None:
        left = in_seconds(seconds_left)
        if left is not None and isnan(left):
            raise ValueError("seconds_left=nan is no duration: give seconds, or None for no deadline")
        self.deadline = inf if left is None else monotonic() + left

    @staticmethod
    def from_header(value: str | bytes | None) -> "Ticket":
        """A ticket from a value of `X-Deadline-Ms`. Without a value, it has no deadline."""
        text = value.decode("latin-1") if isinstance(value, bytes) else value
        return Ticket(None if text is None else parse_milliseconds(str(text)))

    @staticmethod
    def from_env(name: str = DEADLINE_VARIABLE) -> "Ticket":
        """A ticket from the milliseconds that were left when this process started."""
        try:
            ticket = Ticket.from_header(os.environ.get(name) or None)
        except ValueError as error:
            raise ValueError(str(error).replace(DEADLINE_HEADER, name)) from None
        ticket.deadline -= _process_age()
        return ticket

    def __enter__(self) -> "Ticket":
        self._entered += (CURRENT.get(),)
        CURRENT.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        CURRENT.set(self._entered[-1])
        self._entered = self._entered[:-1]

    @property
    def degraded(self) -> bool:
        """Whether to do the cheap version of the work."""
        return False

    @property
    def waited(self) -> float:
        """Seconds between arrival and start."""
        return 0.0

    def remaining(self) -> float | None:
        """Seconds until the deadline, never below 0, or None if there is none."""
        if self.deadline == inf:
            return None
        left = self.deadline - self._clock()
        return left if left > 0 else 0.0

    def headers(self) -> dict[str, str]:
        """The header that passes the deadline on to another service."""
        left = self.remaining()
        return {} if left is None else {DEADLINE_HEADER: str(int(left * 1000))}

    def environ(self) -> dict[str, str]:
        """The variable that passes the deadline on to a subprocess, for `Ticket.from_env`."""
        return {DEADLINE_VARIABLE: self.headers().get(DEADLINE_HEADER, "")}

    def report_overload(self) -> None:
        """Tell a gate with `min_concurrency` that the backend refused this run's call as overloaded."""

    def steps(self, most: int, margin: Duration = 0) -> Iterator[int]:
        """Like `range(most)`, but it ends once one more step at the pace so far would pass the deadline's `margin`."""
        spare = _margin(margin)
        began = last_began = self._clock()
        for step in range(most):
            now = self._clock()
            # Agents' steps tend to grow with their context, so the last one can say more than the mean.
            pace = max((now - began) / step, now - last_began) if step else 0.0
            if now + pace + spare >= self.deadline:
                self._cut = True
                return
            last_began = now
            yield step

    def ceiling(self, margin: Duration = 0) -> "Ceiling":
        """Raise `DeadlineExceeded` in the block, `margin` before the deadline.

        Under `async with` the block is cancelled. A plain `with` cannot interrupt a thread, so it checks on entry.
        """
        return Ceiling(self, _margin(margin))


def _margin(margin: Duration) -> float:
    seconds = in_seconds(margin)
    if not seconds >= 0:
        raise ValueError(f"margin={margin!r} must be 0 or more seconds")
    return seconds


def _process_age() -> float:
    """Importing an agent library can take seconds, and they count."""
    if sys.platform == "linux" and (ticks := start_time(os.getpid())):
        return time.clock_gettime(time.CLOCK_BOOTTIME) - int(ticks) / os.sysconf("SC_CLK_TCK")
    return monotonic() - _IMPORTED_AT


class Ceiling:
    _timeout: AbstractAsyncContextManager[object] | None = None

    def __init__(self, ticket: Ticket, margin: float) -> None:
        self._ticket = ticket
        self._margin = margin

    def __enter__(self) -> None:
        self._time_left()

    def __exit__(self, *error: object) -> None:
        pass

    async def __aenter__(self) -> None:
        left = self._time_left()
        if left is not None:
            self._timeout = self._ticket._timeout(left)
            await self._timeout.__aenter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._timeout is not None:
            try:
                await self._timeout.__aexit__(kind, error, traceback)
            except TimeoutError:
                raise self._reached() from error

    def _time_left(self) -> float | None:
        left = self._ticket.remaining()
        if left is not None and left <= self._margin:
            raise self._reached()
        return None if left is None else left - self._margin

    def _reached(self) -> DeadlineExceeded:
        self._ticket._cut = True
        return DeadlineExceeded("the run reached its ceiling")


CURRENT: ContextVar[Ticket] = ContextVar("tidegate.ticket", default=Ticket())  # noqa: B039


def current_ticket() -> Ticket:
    """The ticket of the work in progress. Outside any, a ticket without a deadline."""
    return CURRENT.get()
