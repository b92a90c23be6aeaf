"""A bound on an RQ queue, and jobs that keep their deadline.

A job with a deadline is enqueued as a call of `run_in_time`, so that workers need no setting that could be forgotten.
"""

import time
from collections.abc import Awaitable
from contextlib import suppress
from datetime import datetime
from inspect import iscoroutine
from typing import Any, Unpack

from .versions import require

require("rq")

from rq import Queue, get_current_job
from rq.job import Job
from rq.utils import import_attribute

from .._config.errors import DeadlineExceeded
from .._core.ticket import Ticket
from .backlog.bound import Bound, JobDeadline, Offer, Options, Reading, Stamp
from .backlog.ledger import Ledger, RedisLedger, start_job
from .backlog.lists import Lists

__all__ = ["RQBacklog"]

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
            raise TypeError(f"queue={queue!r} is not an RQ queue: give rq.Queue(name, connection=...)")
        self.queue = queue
        ledger = RedisLedger(queue.connection, queue.name)
        self._lists = Lists(ledger, [queue.key], _HEAD, self._enqueued_at, queue.job_class.redis_job_namespace_prefix)
        super().__init__(queue.name if name is None else name, f"rq:{queue.name}", **options)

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
            meta = {**(kwargs.get("meta") or {}), _SKEW: stamp.enqueued_at - time.time()}
            options = {**kwargs, "meta": meta}
            if stamp.deadline_at is None:
                return self.queue.enqueue(function, *args, **options)
            call = self._wrapped(Queue.parse_args(function, *args, **kwargs), stamp.deadline_at)
            return self.queue.enqueue(run_in_time, **{**options, **call})

        what = function if isinstance(function, str) else getattr(function, "__qualname__", type(function).__name__)
        return self._offer(push, 1, what, deadline)

    def _wrapped(self, call: Any, deadline_at: float) -> dict[str, Any]:
        """The arguments of `Queue.enqueue` that make `run_in_time` stand in for `call`."""
        plain = self.queue.job_class.create(
            call.func, call.args, call.kwargs, connection=self.queue.connection, description=call.description
        )
        ours = {"tidegate_call": (plain.instance, plain.func_name, deadline_at)}
        return {"args": plain.args, "kwargs": {**plain.kwargs, **ours}, "description": plain.description}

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


def run_in_time(*args: Any, tidegate_call: tuple[Any, str, float], **kwargs: Any) -> Any:
    """Fail unrun if the job has expired, and else run it with a ticket. Queued jobs hold this name and signature."""
    instance, name, deadline_at = tidegate_call
    job = get_current_job()
    assert job is not None
    try:
        ticket = start_job(RedisLedger(job.connection, job.origin), deadline_at)
    except DeadlineExceeded:
        job.retries_left = 0
        raise
    function = import_attribute(name) if instance is None else getattr(instance, name)
    with ticket:
        result = function(*args, **kwargs)
    return _with_ticket(ticket, result) if iscoroutine(result) else result


async def _with_ticket(ticket: Ticket, work: Awaitable[Any]) -> Any:
    with ticket:
        return await work
