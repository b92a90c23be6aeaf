"""Plays tasks against one address. Attempts are recorded in agent time, as the simulator records them."""

import asyncio
from time import monotonic
from typing import NamedTuple

from tidegate._simulation.outcome import Attempt

from .connection import Connection

TIMED_OUT = "timed out"
BROKEN = "broken connection"


class Clock(NamedTuple):
    """Agent time, which starts at the real instant `origin` and runs `speed` times as fast."""

    origin: float
    speed: float

    def now(self):
        return self.agent(monotonic())

    def agent(self, instant):
        return (instant - self.origin) * self.speed

    def real(self, instant):
        return self.origin + instant / self.speed

    def real_seconds_until(self, instant):
        return self.real(instant) - monotonic()


def path_of(stream):
    return f"/{stream.class_name}/{stream.route}"


class Callers:
    def __init__(self, address, clock, workload, keep_alive):
        self.clock = clock
        self.attempts = []  # the service knows each by its index
        self.lags = []  # real seconds by which each attempt was sent late
        self._address = address
        self._stall = " ".join(map(str, [*map(clock.real, workload.stall), workload.stall_speed]))
        self._keep_alive = keep_alive
        self._idle = []

    async def play(self, tasks):
        try:
            async with asyncio.TaskGroup() as group:
                for task in tasks:
                    await self._sleep_until(task.at)
                    group.create_task(self._call(task))
        finally:
            for connection in self._idle:
                connection.close()

    async def _sleep_until(self, instant):
        if (seconds := self.clock.real_seconds_until(instant)) > 0:
            await asyncio.sleep(seconds)

    async def _call(self, task):
        due, number = task.at, 1
        while due is not None:
            await self._sleep_until(due)
            self.lags.append(-self.clock.real_seconds_until(due))
            attempt = Attempt(task, number, self.clock.now())
            retry_after = await self._try(attempt)
            due = None if attempt.on_time else task.next_try(number, attempt.ended, retry_after)
            number += 1

    async def _try(self, attempt):
        """Record what becomes of the attempt, and return how long its caller was told to wait, if at all."""
        deadline = attempt.task.deadline_at(attempt.sent)
        request = self._request(len(self.attempts), attempt, deadline)
        self.attempts.append(attempt)
        retry_after = None
        try:
            async with asyncio.timeout(self.clock.real_seconds_until(deadline)):
                status, retry_after = await self._ask(request)
            attempt.reason = None if status == 200 else str(status)
        except TimeoutError:
            attempt.reason = TIMED_OUT
        except OSError:
            attempt.reason = BROKEN
        attempt.ended = self.clock.now()
        if attempt.reason is None and attempt.ended > deadline:
            attempt.reason = TIMED_OUT
        attempt.on_time = attempt.reason is None
        return None if retry_after is None else retry_after * self.clock.speed

    def _request(self, key, attempt, deadline):
        task, clock = attempt.task, self.clock
        lines = [
            f"POST {path_of(task.stream)} HTTP/1.1",
            "host: localhost",
            "content-length: 0",
            f"x-deadline-ms: {max(0, clock.real_seconds_until(deadline)) * 1000:.3f}",
            f"x-envoy-attempt-count: {attempt.number}",
            # Only the service reads this one.
            f"x-order: {key} {task.work / clock.speed:f} {clock.real(deadline):f} {self._stall}",
        ]
        if task.tenant is not None:
            lines.append(f"x-tenant: {task.tenant}")
        if not self._keep_alive:
            lines.append("connection: close")
        return "\r\n".join([*lines, "", ""]).encode()

    async def _ask(self, request):
        connection = await self._connect()
        try:
            answer = await connection.ask(request)
        except BaseException:
            connection.close()
            raise
        if connection.is_open():
            self._idle.append(connection)
        return answer

    async def _connect(self):
        while self._idle:
            if (connection := self._idle.pop()).is_open():
                return connection
        _, connection = await asyncio.get_running_loop().create_connection(Connection, *self._address)
        return connection
