"""The cost of waiters, through the ASGI middleware."""

import asyncio
import gc
import tracemalloc
from itertools import count
from time import perf_counter

from tidegate import Gate
from tidegate.asgi import GateMiddleware

from .requests import BODY, HEADERS, ROUTE, scope

_PATIENT = {**HEADERS, "x-deadline-ms": "100000000"}


class Crowd:
    """One run, and callers who wait behind it."""

    def __init__(self, flows, gated=True, **options):
        self.gate = Gate(1, max_wait=100_000, max_waiting=20_000, routes=[ROUTE], name="crowd")
        self.app = self._hold
        if gated:
            self.app = GateMiddleware(self._hold, gate=self.gate, tenant=lambda view: view.raw["tenant"], **options)
        self._flows, self._numbers, self._tasks, self._running = flows, count(), set(), []

    async def _hold(self, scope, receive, send):
        self._running.append(asyncio.get_running_loop().create_future())
        await self._running[-1]
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body"})

    def call(self):
        """Start a request. Gives the future that makes its caller hang up."""
        number, hang_up = next(self._numbers), asyncio.get_running_loop().create_future()
        messages = [{"type": "http.request", "body": BODY}]

        async def receive():
            return messages.pop() if messages else await hang_up

        async def send(message):
            pass

        task = asyncio.create_task(self.app(scope(number, _PATIENT, tenant=number % self._flows), receive, send))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return hang_up

    async def fill(self, waiters):
        for _ in range(waiters + 1):
            self.call()
        await _turns(3)

    async def time_cycle(self, cycles):
        """Seconds for two requests to queue, one to hang up, and a slot to be handed on."""
        waiting = self.gate.snapshot().waiting
        began = perf_counter()
        for _ in range(cycles):
            self.call()
            self.call().set_result({"type": "http.disconnect"})
            self._running.pop().set_result(None)
            await _turns(4)
        seconds = (perf_counter() - began) / cycles
        assert self.gate.snapshot().waiting == waiting, self.gate.snapshot()
        return seconds

    async def close(self):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


async def _turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def bytes_per_waiter(waiters=2000):
    """What a waiting request takes beyond the same request held by the bare app."""
    taken = {}
    for gated in (True, False):
        crowd = Crowd(100, gated)
        await crowd.fill(0)
        gc.collect()
        tracemalloc.start()
        await crowd.fill(waiters - 1)
        taken[gated] = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert crowd.gate.snapshot().waiting == waiters * gated
        await crowd.close()
    return (taken[True] - taken[False]) / waiters
