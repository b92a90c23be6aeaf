"""Hand-overs and the event loop's stalls, with thousands of slots, waiters and tenants on four workers.

python -m tests.benchmarks.tenants [--stores host redis] [--seconds 15]

The cost of a hand-over is all the CPU time of the workers and of Redis, with nothing taken off, over the runs that
started. Stalls are watched afterwards, for as long again, because watching costs CPU time too. The longest gap between
two ticks of a loop is given in three ways:

- The CPU time of the loop's thread, which leaves out all waiting.
- That of all its worker's threads, which adds waits for the gate's lock and for the interpreter. It overstates the
  stall if the loop waited for a core while other threads ran.
- The time on the clock, which adds waits for a core.
"""

import argparse
import asyncio
import gc
import logging
import multiprocessing
from contextlib import nullcontext, suppress
from random import Random
from time import monotonic, process_time, thread_time

import redis

from tests.support.redis_server import redis_server, url_of
from tidegate import Gate, Overloaded, Quota, RequestClass, Tenant

from .cost.stores import fresh_host

WORKERS, SLOTS, WAITERS = 4, 5000, 20_000
MEAN_RUN = 25  # seconds, so 200 hand-overs a second
TICK = 0.002
_spawn = multiprocessing.get_context("spawn")


async def _longest_stall(seconds):
    clocks, ends_at, longest = (thread_time, process_time, monotonic), monotonic() + seconds, [0.0] * 3
    while monotonic() < ends_at:
        before = [clock() for clock in clocks]
        await asyncio.sleep(TICK)
        longest = [max(most, clock() - then) for most, clock, then in zip(longest, clocks, before, strict=True)]
    return longest


def _cpu_time(store, number):
    """The first worker counts that of Redis too."""
    if number or not store.startswith("redis"):
        return process_time()
    with redis.Redis.from_url(store) as client:
        used = client.info("cpu")
    return process_time() + used["used_cpu_sys"] + used["used_cpu_user"]


async def _serve(store, tenants, with_plans, seconds, number, ready):
    random, quota = Random(number), Quota("llm", tokens="1000000000/minute")
    classes = [RequestClass("chat", per_tenant=max(2, 2 * SLOTS // tenants) if with_plans else None)]
    gate = Gate(SLOTS, max_wait=1e5, max_waiting=10**5, classes=classes, store=store, quotas=[quota] * with_plans)
    starts = 0
    measuring = asyncio.Event()

    async def caller():
        nonlocal starts
        while True:
            tenant = random.randrange(tenants)
            if with_plans:
                tenant = Tenant(tenant, weight=1 + tenant % 3)
            enter = gate.reserve if with_plans and random.random() < 0.2 else gate.slot
            with suppress(Overloaded):
                async with enter(tenant=tenant):
                    starts += 1
                    async with quota.spend(1000) if with_plans else nullcontext():
                        if not measuring.is_set():
                            await measuring.wait()
                        await asyncio.sleep(random.expovariate(1 / MEAN_RUN))

    callers = []
    for _ in range((SLOTS + WAITERS) // WORKERS // 25):
        callers += [asyncio.create_task(caller()) for _ in range(25)]
        await asyncio.sleep(0.01)
    # A full collection of 6,000 tasks stalls a loop with or without a gate.
    gc.collect()
    gc.freeze()
    await asyncio.to_thread(ready.wait, 300)
    measuring.set()
    await asyncio.sleep(2)
    cpu, starts = _cpu_time(store, number), 0
    await asyncio.sleep(seconds)
    cpu, counted = _cpu_time(store, number) - cpu, starts
    stalls = await _longest_stall(seconds)
    assert not any(each.done() for each in callers)
    return counted, cpu, stalls, gate._engine.scheduler.pool.waiting


def _work(results, *arguments):
    async def main():
        results.put(await _serve(*arguments))
        await asyncio.Event().wait()

    logging.disable()
    asyncio.run(main())


def play(store, tenants, with_plans, seconds):
    """Hand-overs a second, the CPU time of each, the loop's longest stall by each clock, and the waiters."""
    ready, results = _spawn.Barrier(WORKERS), _spawn.Queue()
    processes = [
        _spawn.Process(target=_work, args=(results, store, tenants, with_plans, seconds, number, ready), daemon=True)
        for number in range(WORKERS)
    ]
    for process in processes:
        process.start()
    try:
        starts, cpu, stalls, waiting = zip(*(results.get(timeout=2 * seconds + 150) for _ in processes), strict=True)
    finally:
        for process in processes:
            process.kill()
            process.join()
    return sum(starts) / seconds, sum(cpu) / max(1, sum(starts)), [*map(max, *stalls)], min(waiting)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stores", nargs="+", default=["host", "redis"])
    parser.add_argument("--seconds", type=float, default=15)
    options = parser.parse_args(arguments)
    print(
        "| store | tenants | caps, weights, reservations, quota | waiters | hand-overs a second | CPU for each | ",
        end="",
    )
    print("of ten tenants' | longest stall: loop's CPU | all threads' | on the clock |\n" + "|---" * 10 + "|")
    for store in options.stores:
        for with_plans in (False, True):
            few = None
            for tenants in (10, 10_000):
                with redis_server() if store == "redis" else nullcontext() as server:
                    where = url_of(server) if server else fresh_host()
                    rate, each, stalls, waiting = play(where, tenants, with_plans, options.seconds)
                few = few or each
                print(
                    f"| {store} | {tenants:,} | {'yes' if with_plans else 'no'} | {waiting:,} | {rate:.0f} | "
                    f"{each * 1e3:.2f} ms | {each / few:.2f} |",
                    *(f"{stall * 1e3:.1f} ms |" for stall in stalls),
                    flush=True,
                )


if __name__ == "__main__":
    main()
