"""What a handler pays for its ticket, and for fan-out."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter
from timeit import timeit

from tidegate import Gate, Ticket, current_ticket

ITEMS = 10_000


def time_in_a_slot(function):
    with Gate(8).slot(deadline=3600):
        return timeit(function, number=ITEMS) / ITEMS


def time_slots(gate, use):
    def slot():
        with gate.slot(deadline=3600) as ticket:
            use(ticket)

    return timeit(slot, number=ITEMS) / ITEMS


def time_nested():
    gate = Gate(8)
    with gate.slot():
        return time_slots(gate, id)


def each_of(function):
    return timeit(function, number=1) / ITEMS


async def each_awaited(function):
    began = perf_counter()
    await function()
    return (perf_counter() - began) / ITEMS


async def pause(item):
    await asyncio.sleep(0)


async def by_hand():
    slots = asyncio.Semaphore(8)

    async def child(item):
        async with slots:
            await pause(item)

    await asyncio.gather(*map(child, range(ITEMS)))


def on_executor():
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(id, range(ITEMS)))


def timers():
    return {
        "remaining": partial(time_in_a_slot, lambda: current_ticket().remaining()),
        "step": partial(each_of, lambda: list(Ticket(3600).steps(ITEMS))),
        "degraded": partial(time_slots, Gate(8), lambda ticket: ticket.degraded),
        "adaptive": partial(time_slots, Gate(8, min_concurrency=1), lambda ticket: ticket.report_overload()),
        "nested": time_nested,
        "map": partial(each_awaited, partial(Gate(8).map, pause, range(ITEMS))),
        "gather": partial(each_awaited, by_hand),
        "map_sync": partial(each_of, partial(Gate(8).map_sync, id, range(ITEMS))),
        "executor": partial(each_of, on_executor),
    }
