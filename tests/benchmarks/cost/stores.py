"""The shared stores between real processes: hand-overs, Redis's round trips, and how much one Redis carries."""

import asyncio
import logging
import multiprocessing
import os
from contextlib import suppress
from statistics import median
from time import monotonic, sleep

import redis

from tests.support.redis_server import redis_server, url_of
from tidegate import Gate, Overloaded

_spawn = multiprocessing.get_context("spawn")


def fresh_host():
    return f"host://bench-{os.urandom(6).hex()}"


def _wait_for_turns(store, pipe):
    async def main():
        gate = Gate(1, store=store, name="hand-over")
        while pipe.recv():
            async with gate.slot():
                started = monotonic()
            pipe.send(started)

    asyncio.run(main())


async def time_hand_over(store, times=200):
    """Seconds from the end of a run in this process to the start of a waiter in another."""
    ours, theirs = _spawn.Pipe()
    other = _spawn.Process(target=_wait_for_turns, args=(store, theirs), daemon=True)
    other.start()
    gate, gaps = Gate(1, store=store, name="hand-over"), []
    for _ in range(times):
        async with gate.slot():
            ours.send(True)
            while not gate._engine.scheduler.peers.waiting:
                gate.snapshot()
                await asyncio.sleep(0.002)
            freed = monotonic()
        # A blocking read, so that this process takes no core from the hand-over.
        gaps.append(ours.recv() - freed)
    ours.send(False)
    other.join()
    return median(gaps)


def _scripts_run(client):
    return client.info("commandstats").get("cmdstat_evalsha", {}).get("calls", 0)


async def count_round_trips(url, times=500):
    """Seconds and round trips before an admitted run starts, and round trips for a refusal."""
    gate, client, waits, trips = Gate(1, store=url, name="trips"), redis.Redis.from_url(url), [], []
    # Too small for a busy worker to take slots ahead.
    roomy = Gate(2, store=url, name="roomy")
    for _ in range(times):
        await asyncio.sleep(0.002)
        before, began = _scripts_run(client), monotonic()
        async with roomy.slot():
            waits.append(monotonic() - began)
            trips.append(_scripts_run(client) - before)
    holding = asyncio.Event()

    async def hold():
        async with gate.slot():
            holding.set()
            await asyncio.Event().wait()

    holder = asyncio.create_task(hold())
    await holding.wait()
    await asyncio.sleep(0.1)
    before = _scripts_run(client)
    for _ in range(20 * times):
        with suppress(Overloaded):
            async with gate.slot(wait=False):
                raise AssertionError("the gate is full")
    per_refusal = (_scripts_run(client) - before) / (20 * times)
    holder.cancel()
    return median(waits), median(trips), per_refusal


def _load(url, rate, seconds, ready, done):
    async def main():
        gate = Gate(10_000, store=url, name="fleet")
        with gate.slot():
            pass
        ready.wait()
        began, count = monotonic(), 0
        while monotonic() - began < seconds:
            async with gate.slot():
                await asyncio.sleep(1 / rate)
            count += 1
        done.put(count)

    logging.disable()
    asyncio.run(main())


def redis_seconds_per_request(url, workers, rate=200, seconds=3):
    """Redis's own CPU time for each request, while `workers` processes offer `rate` a second between them."""
    client, ready, done = redis.Redis.from_url(url), _spawn.Barrier(workers + 1), _spawn.Queue()
    client.flushall()
    arguments = (url, rate / workers, seconds, ready, done)
    processes = [_spawn.Process(target=_load, args=arguments, daemon=True) for _ in range(workers)]
    for process in processes:
        process.start()
    ready.wait(120)

    def cpu():
        info = client.info("cpu")
        return info["used_cpu_sys"] + info["used_cpu_user"]

    before = cpu()
    sleep(seconds)
    used = cpu() - before
    requests = sum(done.get(timeout=60) for _ in processes)
    for process in processes:
        process.join()
    return used / requests


async def measure():
    def hand_over(where, seconds, most):
        verdict = "met" if seconds < most / 1000 else "MISSED"
        return f"hand-over between processes, {where}", f"{seconds * 1e6:,.0f} µs", "", f"under {most} ms: {verdict}"

    rows = [hand_over("host", await time_hand_over(fresh_host()), 2)]
    with redis_server() as server:
        url = url_of(server)
        rows.append(hand_over("loopback Redis", await time_hand_over(url), 5))
        wait, trips, per_refusal = await count_round_trips(url)
        rows.append(("Redis: arrival to start", f"{wait * 1e6:,.0f} µs", f"{trips:g} round trip", ""))
        rows.append(("Redis: a refusal under flood", "", f"{per_refusal:.4f} round trips", ""))
        for workers in (4, 16, 64):
            cost = redis_seconds_per_request(url, workers)
            what = f"Redis's CPU for a request, {workers} workers"
            rows.append((what, f"{cost * 1e6:,.0f} µs", f"one core: {1 / cost:,.0f} a second", ""))
    return rows
