"""What the status path costs while 1,000 requests wait, and what being polled costs an admission."""

import asyncio
import json
import logging
import multiprocessing
import threading
from contextlib import asynccontextmanager
from functools import partial
from itertools import count
from statistics import median
from time import monotonic, process_time, sleep, thread_time

from tests.support.redis_server import redis_server, url_of
from tidegate import Gate, RequestClass, asgi, wsgi
from tidegate._core import positions

from .requests import HEADERS, ROUTE, asgi_app, environ, receive, scope, time_asgi, wsgi_app
from .stores import fresh_host

WAITERS = 1000
# Longer than Redis's answer is kept, so that no request gains from the one before it.
PAUSE = 0.16
POLL_EVERY = 0.005
LAST = f"id={WAITERS:032}"

_spawn = multiprocessing.get_context("spawn")


def _gate(store):
    classes = [RequestClass("quick", routes=[ROUTE], reserved=1), RequestClass("slow", routes=["/slow"])]
    return Gate(2, max_wait=1e6, max_waiting=2 * WAITERS, classes=classes, store=store, name="polled")


@asynccontextmanager
async def _crowd(gate, tenants):
    """One run and its waiters, each with an id, while one more comes or goes every 10 ms."""

    def forever(*_):
        return asyncio.Event().wait()

    app = asgi.GateMiddleware(forever, gate=gate, status_path="/status", tenant=lambda view: view.raw["tenant"])

    def call(number):
        headers = {"x-wait-id": f"{number:032}"}
        return asyncio.create_task(app(scope(0, headers, path="/slow", tenant=number % tenants), forever, forever))

    async def churn():
        for number in count(WAITERS + 1):
            task = call(number)
            try:
                await asyncio.sleep(0.01)
            finally:
                task.cancel()
            await asyncio.sleep(0.01)

    tasks = [call(number) for number in range(WAITERS + 1)]
    async with asyncio.timeout(60):
        while gate.snapshot().waiting < WAITERS:
            await asyncio.sleep(0.01)
    tasks.append(asyncio.create_task(churn()))
    try:
        yield
    finally:
        for task in reversed(tasks):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _keep_a_crowd(store, tenants, pipe):
    async def main():
        async with _crowd(_gate(store), tenants):
            pipe.send("full")
            await asyncio.to_thread(pipe.recv)

    logging.disable()
    asyncio.run(main())


@asynccontextmanager
async def _crowd_elsewhere(store, tenants):
    ours, theirs = _spawn.Pipe()
    other = _spawn.Process(target=_keep_a_crowd, args=(store, tenants, theirs), daemon=True)
    other.start()
    theirs.close()
    ours.recv()
    try:
        yield
    finally:
        ours.send("leave")
        other.join()


async def _ask_asgi(app, query):
    sent = []

    async def send(message):
        sent.append(message.get("body", b""))

    await app(scope(0, method="GET", path="/status", query_string=query.encode()), receive, send)
    return b"".join(sent)


def _ask_wsgi(app, query):
    request = environ(0, REQUEST_METHOD="GET", PATH_INFO="/status", QUERY_STRING=query, CONTENT_LENGTH="")
    body = app(request, lambda status, headers: None)
    text = b"".join(body)
    if hasattr(body, "close"):
        body.close()
    return text


async def _cpu(ask, query, times, pause):
    """The median CPU seconds of a request, in all of this process's threads."""
    seconds = []
    for _ in range(times):
        await asyncio.sleep(pause)
        began = process_time()
        text = await ask(query)
        seconds.append(process_time() - began)
        answer = json.loads(text)
        assert answer["position"] >= WAITERS // 2 if query else "slow" in answer["classes"], answer
    return median(seconds)


async def _request_rows(gate, where, times):
    on_wsgi = wsgi.GateMiddleware(wsgi_app, gate=gate, status_path="/status")

    async def ask_wsgi(query):
        return _ask_wsgi(on_wsgi, query)

    asks = {"ASGI": partial(_ask_asgi, asgi.GateMiddleware(asgi_app, gate=gate, status_path="/status"))}
    asks["WSGI"] = ask_wsgi
    async with asyncio.timeout(60):
        while json.loads(await ask_wsgi(LAST))["state"] != "waiting":
            await asyncio.sleep(PAUSE)
    rows = []
    for what, query in (("status", ""), ("position", LAST)):
        for protocol, ask in asks.items():
            busy, rare = await _cpu(ask, query, 20 * times, 0), await _cpu(ask, query, times, PAUSE)
            figures = f"{busy * 1e6:,.0f} µs", f"{rare * 1e6:,.0f} µs after a pause"
            verdict = "met" if max(busy, rare) < 0.001 else "MISSED"
            rows.append((f"{what}, {protocol}, {where}", *figures, f"under 1 ms: {verdict}"))
    return rows


async def _admission_row(gate, where, rounds):
    """Rounds with and without a thread that polls take turns, so that both meet the same machine."""
    app = asgi.GateMiddleware(asgi_app, gate=gate, status_path="/status")
    polled = wsgi.GateMiddleware(wsgi_app, gate=gate, status_path="/status")

    def poll(stop):
        while not stop.is_set():
            _ask_wsgi(polled, LAST)
            sleep(POLL_EVERY)

    async def admissions():
        began = process_time()
        await time_asgi(app, 2000, headers=HEADERS)
        return (process_time() - began) / 2000

    costs, ratios = [], []
    for _ in range(rounds):
        quiet, stop = await admissions(), threading.Event()
        poller = threading.Thread(target=poll, args=[stop])
        poller.start()
        costs.append(await admissions())
        stop.set()
        poller.join()
        ratios.append(costs[-1] / quiet)
    what = f"an admission, with the CPU of a thread that asks for a position every 5 ms, {where}"
    return what, f"{median(costs) * 1e6:,.1f} µs", f"{median(ratios):.2f} of one that is not polled", ""


def _listing_row(gate, where):
    seconds = []
    for _ in range(20):
        began = thread_time()
        positions.list_requests(gate._engine, monotonic())
        seconds.append(thread_time() - began)
    return (
        f"listing a worker's waiters for the others, {where}",
        f"{median(seconds) * 1e6:,.0f} µs",
        "at most 1% of a core",
        "",
    )


async def measure(times=7):
    rows = []
    for tenants, whose in ((1, "one tenant"), (WAITERS, "1,000 tenants")):
        gate = _gate("memory://")
        async with _crowd(gate, tenants):
            rows += await _request_rows(gate, f"1,000 waiters of {whose} in memory", times)
            rows.append(await _admission_row(gate, whose, 3 * times))
            rows.append(_listing_row(gate, whose))
        with redis_server() as server:
            for kind, store in (("host", fresh_host()), ("Redis", url_of(server))):
                async with _crowd_elsewhere(store, tenants):
                    gate = _gate(store)
                    rows += await _request_rows(gate, f"1,000 waiters of {whose} in another worker, {kind}", times)
                    gate._engine._close_store()
    return rows


if __name__ == "__main__":
    logging.disable()
    for row in asyncio.run(measure()):
        print(" | ".join(row))
