"""The pretend agent that every contender serves, and the middleware that some put in front of it.

All times here are real. Callers and service share `monotonic()`, so instants can pass between them.
"""

import asyncio
import json
import os
from pathlib import Path
from time import monotonic

from tidegate import Gate, RequestClass, current_ticket
from tidegate._policy import burst, triage
from tidegate.asgi import GateMiddleware

from .stall import run_time

SETTINGS = "OVERLOAD_SERVICE"


class Agent:
    """Queues what its workers cannot take, stops at the caller's deadline, and writes each run in a journal.

    A response could not report a run, because its caller may have hung up.
    """

    def __init__(self, workers, journal, degraded_work):
        self._workers = asyncio.Semaphore(workers)
        self._journal = journal
        self._degraded_work = degraded_work

    async def __call__(self, scope, receive, send):
        order = dict(scope["headers"]).get(b"x-order")
        if order is None:
            return await respond(send, 200)
        key, *times = order.split()
        work, deadline, *stall = map(float, times)
        try:
            async with asyncio.timeout(deadline - monotonic()), self._workers:
                await self._run(int(key), work, stall)
        except TimeoutError:
            await respond(send, 504)
        else:
            await respond(send, 200)

    async def _run(self, key, work, stall):
        degraded = self._degraded_work is not None and current_ticket().degraded
        started = monotonic()
        due = started + run_time(work * self._degraded_work if degraded else work, started, *stall)
        try:
            await asyncio.sleep(due - started)
        finally:
            # Only a gate's ticket has one, and only if it queued.
            predicted_wait = getattr(current_ticket(), "estimated_wait", 0.0)
            self._journal.write(b"%d %f %f %f %f %d\n" % (key, started, due, monotonic(), predicted_wait, degraded))


async def respond(send, status):
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-length", b"0")]})
    await send({"type": "http.response.body"})


def behind_semaphore(app, slots, timeout):
    semaphore = asyncio.Semaphore(slots)

    async def guarded(scope, receive, send):
        try:
            async with asyncio.timeout(timeout):
                await semaphore.acquire()
        except TimeoutError:
            return await respond(send, 503)
        try:
            await app(scope, receive, send)
        finally:
            semaphore.release()

    return guarded


def behind_gate(app, speed, classes, **options):
    # The cap on Retry-After is in real seconds. Left alone, it would be `speed` times as long as in real life.
    triage.LONGEST_RETRY_AFTER /= speed
    burst.LONGEST_MOMENT /= speed
    gate = Gate(classes=[RequestClass(**each) for each in classes], **options)
    return GateMiddleware(app, gate=gate, tenant=lambda request: request.headers.get("x-tenant"))


def create_app():
    settings = json.loads(os.environ[SETTINGS])
    journal = Path(settings["journals"], str(os.getpid())).open("ab", buffering=0)
    app = Agent(settings["workers"], journal, settings["degraded_work"])
    if settings["semaphore"]:
        app = behind_semaphore(app, **settings["semaphore"])
    if settings["gate"]:
        app = behind_gate(app, **settings["gate"])
    return app
