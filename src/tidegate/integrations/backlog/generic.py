"""A backlog for any queue that can tell its depth or the age of its oldest job."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Unpack

from ..._config.durations import Duration, in_seconds
from ..._config.settings import checked_name
from ..._core.ticket import Ticket
from ..._stores.origins import Origin
from .bound import Bound, Options, Reading
from .ledger import Ledger, MemoryLedger, RedisLedger, start_job

if TYPE_CHECKING:
    from redis import Redis


class Backlog(Bound):
    """Producers call `admit()` and store its result with the job. Workers pass that value to `start()`.

    With a `redis` client, all processes share its clock and their counts.
    """

    def __init__(
        self,
        depth: Callable[[], int] | None = None,
        oldest_age: Callable[[], Duration | None] | None = None,
        *,
        name: str = "default",
        redis: "Redis | None" = None,
        **options: Unpack[Options],
    ) -> None:
        for setting, function, bound in (("depth", depth, "max_depth"), ("oldest_age", oldest_age, "max_age")):
            if function is None and options.get(bound) is not None:
                raise ValueError(f"{bound} has nothing to measure: give {setting}=, a function that reads the queue")
            if function is not None and (not callable(function) or inspect.iscoroutinefunction(function)):
                raise TypeError(f"{setting}={function!r} must be a plain function without arguments, not `async def`")
        if redis is not None and (not hasattr(redis, "hincrby") or hasattr(redis, "__aenter__")):
            raise TypeError(f"redis= is a {type(redis).__name__}: give a blocking client, redis.Redis.from_url(...)")
        self._depth, self._oldest_age = depth, oldest_age
        self._own_ledger = MemoryLedger() if redis is None else RedisLedger(redis, checked_name(name))
        self._oldest_at: float | None = None
        super().__init__(name, str(Origin()) if redis is None else "redis", **options)

    def start(self, deadline_at: float | None) -> Ticket:
        """Return a job's ticket for `with`, given the result of `admit`. Raise `DeadlineExceeded` if it has expired."""
        return start_job(self._own_ledger, deadline_at)

    def _ledger(self) -> Ledger:
        return self._own_ledger

    def _read(self) -> Reading:
        depth, now = self._depth() if self._depth else None, self._own_ledger.now()
        if self._oldest_age is None:
            return Reading(depth, None, now)
        age = in_seconds(self._oldest_age())
        if age is None and depth:
            # A head that has expired often loses its timestamp, and is no younger for that.
            age = now - (self._oldest_at or now)
        self._oldest_at = None if age is None or depth == 0 else now - age
        return Reading(depth, max(age or 0.0, 0.0), now)
