"""Floods one gate through both middlewares, and prints what happened as JSON.

    python -m tests.soak.flood REQUESTS STORE enforce|observe

Load is counted in turns of the event loop, so it is ten times capacity however fast the machine is.
"""

import asyncio
import gc
import json
import resource
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing
from contextvars import Context
from pathlib import Path
from queue import Queue
from random import Random
from typing import NamedTuple

from tidegate import DeadlineExceeded, Gate, RequestClass, asgi, current_ticket, wsgi
from tidegate._core import positions
from tidegate._report import prometheus as metrics

CONCURRENCY = 16
TURNS_A_RUN = 16
# Cut and degraded runs are short, which about doubles the capacity.
OFFERS_A_TURN = 20 * CONCURRENCY // TURNS_A_RUN
KEYS = 100_000
THREADS = 4
SAMPLES = 20
# Of address space, on top of what the process has mapped once its threads run.
HEADROOM = 256 * 2**20


class Planned(Exception):
    """A failure that the flood asked for."""


class Call(NamedTuple):
    path: str
    headers: dict[str, str]
    fate: str
    query: str = ""


def calls(count):
    random = Random(1)
    fates = ["plain"] * 12 + ["hang up", "hang up", "cancel", "raise", "break off", "overrun", "classify", "poll"]
    for number in range(count):
        key, fate = number * 7919 % KEYS, random.choice(fates)
        headers = {"x-tenant": f"tenant-{key}" if random.random() < 0.9 else "noisy", "x-fate": fate}
        headers["x-wait-id"] = f"{number:032}"
        if random.random() < 0.2:
            headers["x-deadline-ms"] = random.choice(["0", "2", "60000"])
        if random.random() < 0.2:
            headers["x-stainless-retry-count"] = str(number)
        if fate == "poll":
            yield Call("/status", {}, fate, f"id={max(number - 20, 0):032}")
        else:
            yield Call(f"/{random.choice(['chat', 'batch', 'batch', 'other'])}/{key}", headers, fate)


class Flood:
    def __init__(self, store, enforce):
        classes = [
            RequestClass("chat", routes="/chat/{id}", rate="100/minute", reserved=2),
            RequestClass("batch", routes="/batch/{rest:path}", cancellable=True),
        ]
        # A long `max_wait` shows up anything that is kept until a waiter's timer would have run out.
        self.gate = Gate(
            CONCURRENCY, classes=classes, max_wait=3600, max_waiting=50, store=store, enforce=enforce, on_shed=self.shed
        )
        options = {"gate": self.gate, "classify": self.classify, "status_path": "/status"}
        options["tenant"] = lambda view: view.headers["x-tenant"]
        self.asgi = asgi.GateMiddleware(self.asgi_app, **options)
        self.wsgi = wsgi.GateMiddleware(self.wsgi_app, threads=THREADS + 1, **options)
        self.counts, self.unplanned, self.samples = Counter(), set(), []
        self._lock = threading.Lock()

    def count(self, what, change=1):
        with self._lock:
            self.counts[what] += change
            self.counts["most inside"] = max(self.counts["most inside"], self.counts["inside"])
            return self.counts[what]

    def classify(self, view):
        if view.headers["x-fate"] == "classify":
            raise Planned
        self.count("offered")
        return "batch" if view.path.startswith("/other") else None

    def shed(self, shed):
        if self.count("reported") % 10 == 0:
            raise Planned

    def work(self, fate):
        """The steps of one run, for both apps."""
        self.count("inside")
        try:
            yield from range(TURNS_A_RUN // 2 if current_ticket().degraded else TURNS_A_RUN)
            if fate in ("raise", "overrun"):
                raise Planned if fate == "raise" else DeadlineExceeded
        finally:
            self.count("inside", -1)

    async def asgi_app(self, scope, receive, send):
        fate = dict(scope["headers"])[b"x-fate"].decode()
        with closing(self.work(fate)) as steps:
            for _ in steps:
                await asyncio.sleep(0)
        await send({"type": "http.response.start", "status": 200, "headers": []})
        if fate == "break off":
            raise Planned
        await send({"type": "http.response.body", "body": b"ok"})

    def wsgi_app(self, environ, start_response):
        for step in self.work(environ["HTTP_X_FATE"]):
            if step == 0:
                time.sleep(0)  # lets other threads in; once, as it is slow on a busy machine
        start_response("200 OK", [])
        yield b"o"
        if environ["HTTP_X_FATE"] == "break off":
            raise Planned
        yield b"k"

    async def call_asgi(self, call):
        scope = {"type": "http", "method": "POST", "path": call.path, "query_string": call.query.encode()}
        scope["headers"] = [(name.encode(), value.encode()) for name, value in call.headers.items()]
        unread = [{"type": "http.request", "body": bytes(1000)}]

        async def receive():
            if unread:
                return unread.pop()
            await (asyncio.sleep(0) if call.fate == "hang up" else asyncio.Event().wait())
            return {"type": "http.disconnect"}

        async def send(message):
            pass

        if call.fate == "cancel":
            asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
        try:
            await self.asgi(scope, receive, send)
        except Exception as error:
            self.failed(error)

    def serve_wsgi(self, queue):
        for call in iter(queue.get, None):
            environ = {"HTTP_" + name.upper().replace("-", "_"): value for name, value in call.headers.items()}
            environ |= {"REQUEST_METHOD": "POST", "PATH_INFO": call.path, "QUERY_STRING": call.query}
            self.count("through wsgi")
            try:
                with ExitStack() as stack:
                    body = self.wsgi(environ, lambda *_: None)
                    stack.callback(getattr(body, "close", list))
                    for _ in body:
                        if call.fate == "hang up":
                            break
            except Exception as error:
                self.failed(error)

    def failed(self, error):
        # A ceiling that is reached after the headers is left for the server to see.
        if not isinstance(error, Planned | DeadlineExceeded):
            self.unplanned.add(repr(error))

    async def run(self, requests):
        queue, tasks = Queue(OFFERS_A_TURN), set()
        threads = [threading.Thread(target=self.serve_wsgi, args=(queue,), daemon=True) for _ in range(THREADS)]
        for thread in threads:
            thread.start()
        resource.setrlimit(resource.RLIMIT_AS, (memory()[0] + HEADROOM,) * 2)
        for number, call in enumerate(calls(requests), 1):
            if number % 10 == 0 and not queue.full():
                queue.put(call)
            else:
                tasks.add(task := asyncio.create_task(self.call_asgi(call)))
                task.add_done_callback(tasks.discard)
            if number % OFFERS_A_TURN == 0:
                await asyncio.sleep(0)
            if number % (requests // SAMPLES) == 0:
                self.sample()
        await asyncio.gather(*tasks, return_exceptions=True)
        for _ in threads:
            queue.put(None)
        for thread in threads:
            thread.join()

    def sample(self):
        """In mid-flood, because some leaks would clear when the gate falls idle."""
        series = metrics.scrape().count(b"\ntidegate_")
        # This cache is bounded, but fills too slowly to count as warm-up.
        assert positions._heading.cache_info().maxsize
        positions._heading.cache_clear()
        gc.collect()
        self.samples.append({"blocks": sys.getallocatedblocks(), "resident": memory()[1], "series": series})

    def report(self):
        snapshot = self.gate.snapshot()
        classes = snapshot.classes.values()
        figures = {
            "admitted": sum(each.admitted for each in classes),
            "shed": sum((Counter(each.shed) for each in classes), Counter()),
            "would shed": sum(sum(each.would_shed.values()) for each in classes),
            "left over": snapshot.running + snapshot.waiting + self.counts["inside"],
        }
        # Each in a context of its own, or they would nest. A leaked slot makes the last one raise.
        slots = [(Context(), self.gate.slot("chat", tenant="fresh", wait=False)) for _ in range(CONCURRENCY)]
        for context, slot in slots:
            context.run(slot.__enter__)
        figures["fresh"] = self.gate.snapshot().running
        for context, slot in slots:
            context.run(slot.__exit__, None, None, None)
        return {**self.counts, **figures, "unplanned": sorted(self.unplanned), "samples": self.samples}


def memory():
    """Bytes mapped, and bytes resident."""
    return [int(pages) * resource.getpagesize() for pages in Path("/proc/self/statm").read_text().split()[:2]]


if __name__ == "__main__":
    flood = Flood(sys.argv[2], enforce=sys.argv[3] == "enforce")
    asyncio.run(flood.run(int(sys.argv[1])))
    print(json.dumps(flood.report()))
