"""What the HTTP clients' hooks add to a call. The transports answer from memory, or I/O would hide it."""

import asyncio
import inspect
import io
from statistics import median
from time import perf_counter

import httpx
import httpx2
import requests
import urllib3

from tidegate import Ticket
from tidegate.integrations.http import pass_deadline, retry_refusals

URL = "http://runner.internal/agent"
HOOKS = {
    "both hooks, no deadline": (lambda client: retry_refusals(pass_deadline(client, [URL])), None),
    "`pass_deadline`": (lambda client: pass_deadline(client, [URL]), 3600),
    "`retry_refusals`": (retry_refusals, 3600),
}


class _Adapter(requests.adapters.HTTPAdapter):
    def send(self, request, **how):
        return self.build_response(request, urllib3.HTTPResponse(io.BytesIO(b"{}"), status=200, preload_content=False))


def _session():
    session = requests.Session()
    session.trust_env = False
    session.mount("http://", _Adapter())
    return session


def _httpx(library, kind):
    transport = library.MockTransport(lambda request: library.Response(200, stream=library.ByteStream(b"{}")))
    return lambda: kind(transport=transport, trust_env=False)


async def _time_calls(client, seconds_left, count=20):
    is_async = inspect.iscoroutinefunction(client.get)
    await asyncio.sleep(0)  # lets the loop drop cancelled timers
    with Ticket(seconds_left):
        began = perf_counter()
        for _ in range(count):
            response = client.get(URL, timeout=None)
            if is_async:
                await response
        return (perf_counter() - began) / count


async def _rows(name, make, rounds):
    bare, hooked = make(), {what: (hook(make()), left) for what, (hook, left) in HOOKS.items()}
    calls, added = [], {what: [] for what in hooked}
    for _ in range(rounds):
        for what, (client, left) in hooked.items():
            calls.append(await _time_calls(bare, left))
            added[what].append(await _time_calls(client, left) - calls[-1])
    return [
        (f"{name}: {what}", f"{median(each) * 1e6:,.1f} µs", f"{median(each) / median(calls):.2f} of a bare call", "")
        for what, each in added.items()
    ]


async def measure(rounds=60):
    clients = {
        "httpx": _httpx(httpx, httpx.Client),
        "httpx, async": _httpx(httpx, httpx.AsyncClient),
        "httpx2": _httpx(httpx2, httpx2.Client),
        "httpx2, async": _httpx(httpx2, httpx2.AsyncClient),
        "requests": _session,
    }
    return [row for name, make in clients.items() for row in await _rows(name, make, rounds)]


if __name__ == "__main__":
    for row in asyncio.run(measure()):
        print(" | ".join(row))
