"""A bound on a Celery queue in Redis, and tasks that keep their deadline.

Enqueue through `CeleryBacklog`, and make the app with `Celery(..., task_cls=DeadlineTask)`. Neither uses signals,
because Celery swallows what their handlers raise.
"""

from datetime import UTC, datetime
from functools import cache
from typing import Any, Unpack

from .versions import require

require("celery")

from celery import Celery, Task
from celery.canvas import Signature
from celery.result import AsyncResult
from redis import Redis

from .._config.settings import checked_name
from .backlog.bound import Bound, JobDeadline, Offer, Options, Reading, Stamp
from .backlog.ledger import Ledger, MemoryLedger, RedisLedger, start_job
from .backlog.lists import Lists

__all__ = ["CeleryBacklog", "DeadlineTask"]

_DEADLINE = "tidegate_deadline_at"
_QUEUE = "tidegate_queue"
_ENQUEUED = "tidegate_enqueued_at"

# Searched, not decoded, as a message can be large. A retry keeps the first try's timestamp, which is not its wait.
_HEAD = f"""
local function head(list)
    local message = redis.call('LINDEX', list, -1)
    local function field(name, pattern)
        local _, last = string.find(message, '"' .. name .. '":', 1, true)
        return last and string.match(message, '^ ?"?(' .. pattern .. ')', last + 1)
    end
    local stamp = field('retries', '%d+') == '0' and field('{_ENQUEUED}', '[%d.]+')
    return field('delivery_tag', '[^"]+') or redis.sha1hex(message), stamp, stamp and {{stamp}} or {{}}
end
"""


class CeleryBacklog(Bound):
    """Sends tasks to `queue`, or else to the app's default queue, while it is within its bounds."""

    def __init__(
        self, app: Celery, queue: str | None = None, *, name: str | None = None, **options: Unpack[Options]
    ) -> None:
        if not isinstance(app, Celery):
            raise TypeError(f"app={app!r} is not a Celery app: give Celery(broker='redis://...')")
        with app.connection_for_write() as connection:  # it does not connect yet
            if (broker := connection.transport.driver_type) != "redis":
                raise ValueError(f"the app's broker is {broker}: set a Redis broker first, or use backlog.Backlog")
        self.app = app
        self.queue = checked_name(app.conf.task_default_queue if queue is None else queue)
        super().__init__(self.queue if name is None else name, f"celery:{self.queue}", **options)

    def enqueue(self, signature: Signature, *, deadline: JobDeadline = ..., **options: Any) -> AsyncResult:
        """`signature.apply_async(**options)`, which raises `Overloaded` if there is no room within `max_wait`."""
        return self._enqueue(self._offer_task(signature, options, deadline))

    async def enqueue_async(self, signature: Signature, *, deadline: JobDeadline = ..., **options: Any) -> AsyncResult:
        """`enqueue` for an event loop. Redis is called in a thread."""
        return await self._enqueue_async(self._offer_task(signature, options, deadline))

    def _offer_task(self, signature: Signature, options: dict[str, Any], deadline: JobDeadline) -> Offer[AsyncResult]:
        if not isinstance(signature, Signature) or signature.subtask_type:
            raise TypeError("enqueue takes one task, as task.s(...): for a group or chain, call admit(jobs) first")
        given = {**signature.options, **options}
        if given.get("queue") not in (None, self.queue):
            raise ValueError(f"queue={given['queue']!r} is not this backlog's {self.queue!r}: leave it out")
        task = self.app.tasks.get(signature.task)

        def push(stamp: Stamp) -> AsyncResult:
            expiry = {}
            if stamp.deadline_at is not None and not isinstance(task, DeadlineTask):
                if task is not None:
                    raise TypeError(f"{signature.task} would ignore its deadline: give it base=DeadlineTask")
                # Only the worker knows this task's class, but every worker heeds Celery's own expiry.
                if given.get("expires") is None:
                    expiry = {"expires": datetime.fromtimestamp(stamp.deadline_at, UTC)}
            ours = {_ENQUEUED: stamp.enqueued_at, _DEADLINE: stamp.deadline_at, _QUEUE: self.queue}
            headers = {**(given.get("headers") or {}), **ours}
            return signature.apply_async(**{**options, **expiry, "queue": self.queue, "headers": headers})

        return self._offer(push, 1, signature.task, deadline)

    def _read(self) -> Reading:
        return _lists(self.app, self.queue).read()

    def _ledger(self) -> Ledger:
        return _lists(self.app, self.queue).ledger


class DeadlineTask(Task):  # type: ignore[misc]
    """A task that runs with a `current_ticket()`. If it has expired, it raises `DeadlineExceeded` without running."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        request = self.request
        headers = request.headers or {}
        # A task that calls itself as a function meets the same request again.
        if headers.get(_DEADLINE) is None or request.get("tidegate_started"):
            return super().__call__(*args, **kwargs)
        request.tidegate_started = True
        try:
            ledger: Ledger = _lists(self.app, headers[_QUEUE]).ledger
        except Exception:  # the job is here already, and must not be lost because the broker is away
            ledger = MemoryLedger()
        with start_job(ledger, headers[_DEADLINE]):
            return super().__call__(*args, **kwargs)


@cache
def _lists(app: Celery, queue: str) -> Lists:
    """The queue's lists, one for each step of priority, on connections made with the broker's own settings."""
    # Kombu's pool of 10 is meant for one thread, and has no timeouts.
    options = {"socket_timeout": 5, "socket_connect_timeout": 5, **app.conf.broker_transport_options}
    with app.connection_for_write(transport_options={**options, "max_connections": 2**31}) as connection:
        channel = connection.ensure_connection(max_retries=0).default_channel
        prefix, client = channel.global_keyprefix, Redis(connection_pool=channel.pool)
        keys = [f"{prefix}{queue}{channel.sep}{step}" if step else prefix + queue for step in channel.priority_steps]
    return Lists(RedisLedger(client, queue, prefix), keys, _HEAD, float)
