"""The callers. They arrive on schedule however the server is doing, and each tries once."""

import asyncio
from collections.abc import Callable, Sequence
from random import Random
from time import monotonic
from typing import NamedTuple

SLOTS = 8
RUN_SECONDS = 0.4
DEADLINE = 1.5
SECONDS = 6
OVERLOAD = 2.5
_TICK = 0.1


class Call(NamedTuple):
    number: int
    at: float
    work: float


class Reply(NamedTuple):
    number: int
    status: int | None  # None if the caller gave up
    seconds: float


def plan(seed: int) -> list[Call]:
    random = Random(seed)
    count = round(SECONDS * OVERLOAD * SLOTS / RUN_SECONDS)
    arrivals = sorted(random.uniform(0, SECONDS) for _ in range(count))
    return [Call(number, at, RUN_SECONDS * random.uniform(0.5, 1.5)) for number, at in enumerate(arrivals)]


async def send(
    calls: Sequence[Call], address: tuple[str, int], show: Callable[[float, Sequence[Reply]], None]
) -> list[Reply]:
    replies: list[Reply] = []
    began = monotonic()

    async def caller(call: Call) -> None:
        await asyncio.sleep(began + call.at - monotonic())
        sent = monotonic()
        try:
            async with asyncio.timeout(DEADLINE):
                target = f"/agent?number={call.number}&work={call.work}"
                status = await post(address, target, f"X-Deadline-Ms: {DEADLINE * 1000:.0f}")
        except TimeoutError:
            status = None
        replies.append(Reply(call.number, status, monotonic() - sent))

    callers = {asyncio.create_task(caller(call)) for call in calls}
    while callers:
        done, callers = await asyncio.wait(callers, timeout=_TICK)
        await asyncio.gather(*done)
        show(monotonic() - began, replies)
    return replies


async def post(address: tuple[str, int], target: str, header: str) -> int:
    # A bare socket needs no client library, and no proxy setting can send it off the machine.
    reader, writer = await asyncio.open_connection(*address)
    try:
        writer.write(
            f"POST {target} HTTP/1.1\r\nHost: {address[0]}\r\n"
            f"{header}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode()
        )
        return int((await reader.read()).split()[1])
    finally:
        writer.close()
