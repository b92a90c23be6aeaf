"""What running work knows about its own deadline."""

import re
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from datetime import timedelta
from math import inf
from time import monotonic
from types import TracebackType

from . import waking
from .errors import DeadlineExceeded

DEADLINE_HEADER = "X-Deadline-Ms"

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
    """The right to run, until a deadline if there is one."""

    deadline: float
    _clock: Callable[[], float] = monotonic
    _cut = False  # the deadline cut the work short, so its length says little about the next run

    def __init__(self, deadline: float = inf) -> None:
        self.deadline = deadline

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

    def ceiling(self, margin: float | timedelta = 0) -> "Ceiling":
        """Raise `DeadlineExceeded` in the block, `margin` before the deadline.

        Under `async with` the block is cancelled. A plain `with` cannot interrupt a thread, so it checks on entry.
        """
        seconds = margin.total_seconds() if isinstance(margin, timedelta) else margin
        if not seconds >= 0:
            raise ValueError(f"margin={margin!r} must be 0 or more seconds")
        return Ceiling(self, seconds)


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
            self._timeout = waking.timeout(left)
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
