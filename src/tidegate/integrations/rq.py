"""A bound on an RQ queue, and jobs that keep their deadline.

Enqueue through `RQBacklog`, and run `rq worker --job-class tidegate.integrations.rq.DeadlineJob`.
"""

import time
from contextlib import suppress
from datetime import datetime
from typing import Any, Unpack

from rq import Queue
from rq.job import Job

from ..errors import DeadlineExceeded
from .backlog.bound import Bound, JobDeadline, Offer, Options, Reading, Stamp
from .backlog.ledger import Ledger, RedisLedger, start_job
from .backlog.lists import Lists

__all__ = ["DeadlineJob", "RQBacklog"]

_DEADLINE = "tidegate_deadline_at"
_SKEW = "tidegate_clock_skew"  # RQ writes `enqueued_at` by the producer's clock

# A job past its `ttl` leaves only its id. It is older than any job behind it, so the search goes on in growing strides.
_HEAD = """
local function head(list, length)
    local first, place = redis.call('LINDEX', list, 0), 0
    while place < length do
        local id = place == 0 and first or redis.call('LINDEX', list, place)
        local job = redis.call('HMGET', ARGV[3] .. id, 'enqueued_at', 'meta')
        if job[1] then return first, place == 0, job end
        place = math.max(place + 1, math.min(place * 2, length - 1))
    end
    return first, false, {}
end
"""


class RQBacklog(Bound):
    """Enqueues on `queue` while it is within its bounds."""

    def __init__(self, queue: Queue, *, name: str | None = None, **options: Unpack[Options]) -> None:
        if not isinstance(queue, Queue):
            raise TypeError(f"queue={queue!r} is no RQ queue: give rq.Queue(name, connection=...)")
        self.queue = queue
        ledger = RedisLedger(queue.connection, queue.name)
        self._lists = Lists(ledger, [queue.key], _HEAD, self._enqueued_at, queue.job_class.redis_job_namespace_prefix)
        super().__init__(queue.name if name is None else name, **options)

    def enqueue(self, function: Any, /, *args: Any, job_deadline: JobDeadline = ..., **kwargs: Any) -> Job:
        """`Queue.enqueue`, which raises `Overloaded` if there is no room within `max_wait`."""
        return self._enqueue(self._offer_call(function, args, kwargs, job_deadline))

    async def enqueue_async(self, function: Any, /, *args: Any, job_deadline: JobDeadline = ..., **kwargs: Any) -> Job:
        """`enqueue` for an event loop. Redis is called in a thread."""
        return await self._enqueue_async(self._offer_call(function, args, kwargs, job_deadline))

    def _offer_call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], deadline: JobDeadline
    ) -> Offer[Job]:
        def push(stamp: Stamp) -> Job:
            ours = {_DEADLINE: stamp.deadline_at, _SKEW: stamp.enqueued_at - time.time()}
            return self.queue.enqueue(function, *args, **{**kwargs, "meta": {**(kwargs.get("meta") or {}), **ours}})

        what = function if isinstance(function, str) else getattr(function, "__qualname__", type(function).__name__)
        return self._offer(push, 1, what, deadline)

    def _read(self) -> Reading:
        return self._lists.read()

    def _ledger(self) -> Ledger:
        return self._lists.ledger

    def _enqueued_at(self, written: bytes, meta: bytes | None) -> float:
        skew = 0.0
        if meta:
            with suppress(Exception):  # another producer's meta need not load here
                skew = self.queue.serializer.loads(meta).get(_SKEW, 0.0)
        return datetime.fromisoformat(written.decode()).timestamp() + skew


class DeadlineJob(Job):
    """Fails unrun with `DeadlineExceeded` if it has expired, and else runs with a `current_ticket()`."""

    def perform(self) -> Any:
        try:
            ticket = start_job(RedisLedger(self.connection, self.origin), self.meta.get(_DEADLINE))
        except DeadlineExceeded:
            self.retries_left = 0
            raise
        with ticket:
            return super().perform()
