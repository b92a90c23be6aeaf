"""What `meter` adds to a model call. The transports answer from memory, or I/O would hide it."""

import asyncio
import inspect
import json
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median
from time import thread_time

import anthropic
import httpx
import httpx2
import openai

from tests.integrations.meter_rig import sse, stream_events, whole_answer
from tidegate import Gate, Quota
from tidegate.integrations.http import meter

TARGET = 50e-6
CALLS = 400
EVENTS = 1000
# Code has the quotes and escapes that make a prompt dear to search.
CODE = Path(json.decoder.__file__).read_text()
PROMPTS = {"a short prompt": "hello", "a 100 kB prompt": (CODE * 20)[:100_000]}
PLENTY = 1_000_000_000
OTHER_HEADERS = {f"x-other-{number}": "value" for number in range(14)}


def _limit_headers(api, number):
    """As with a real provider, what is left and the times differ from call to call."""
    now = datetime(2024, 10, 29, tzinfo=UTC) + timedelta(seconds=number)
    headers = {"date": format_datetime(now, usegmt=True)}
    if api == "chat":
        name, units = "x-ratelimit-{field}-{unit}", ("requests", "tokens")
    else:
        name, units = "anthropic-ratelimit-{unit}-{field}", ("requests", "tokens", "input-tokens", "output-tokens")
    for place, unit in enumerate(units, 1):
        used = len(units) * number + place
        reset = f"{used}ms" if api == "chat" else f"{now + timedelta(seconds=place):%Y-%m-%dT%H:%M:%SZ}"
        fields = {"limit": PLENTY, "remaining": PLENTY - used, "reset": reset}
        headers |= {name.format(field=field, unit=unit): str(value) for field, value in fields.items()}
    return headers


def _client(library, kind, api, streams=False):
    kind_of_body = "text/event-stream" if streams else "application/json"
    fixed = {"content-type": kind_of_body, **OTHER_HEADERS}
    headers = cycle([library.Headers(fixed | _limit_headers(api, number)) for number in range(CALLS)])
    chunks = list(map(sse, stream_events(api, EVENTS))) if streams else [json.dumps(whole_answer(api)).encode()]

    class Body(library.SyncByteStream, library.AsyncByteStream):
        def __iter__(self):
            return iter(chunks)

        async def __aiter__(self):
            for chunk in chunks:
                yield chunk

    transport = library.MockTransport(lambda request: library.Response(200, headers=next(headers), stream=Body()))
    return kind(transport=transport, trust_env=False, base_url="http://provider.test/v1")


def _plain(library, kind, streams=False):
    client = _client(library, kind, "chat", streams)
    return client, lambda **body: client.post("/chat/completions", json=body)


def _sdk(kind, api):
    http = _client(httpx2, httpx2.AsyncClient, api)
    client = kind(base_url="http://provider.test", api_key="unused", http_client=http)
    return client, (client.messages if api == "messages" else client.chat.completions).create


async def _time_call(ask, prompt):
    began = thread_time()
    answer = ask(model="large", max_tokens=100, messages=[{"role": "user", "content": prompt}])
    if inspect.isawaitable(answer):
        await answer
    return thread_time() - began


async def _added(make, prompt, calls):
    """Seconds that the meter adds to a call inside a gate's slot, and those of a bare call."""
    (_, bare), (client, metered), quota = make(), make(), Quota("bench")
    meter(client, quota)
    async with Gate(8, quotas=[quota], name="metering").slot():
        pairs = [(await _time_call(bare, prompt), await _time_call(metered, prompt)) for _ in range(calls)]
    return median(after - before for before, after in pairs), median(before for before, _ in pairs)


async def measure(calls=CALLS):
    clients = {
        "httpx": partial(_plain, httpx, httpx.Client),
        "httpx2, async": partial(_plain, httpx2, httpx2.AsyncClient),
        "openai, async": partial(_sdk, openai.AsyncOpenAI, "chat"),
        "anthropic, async": partial(_sdk, anthropic.AsyncAnthropic, "messages"),
    }
    rows = []
    for name, make in clients.items():
        for what, prompt in PROMPTS.items():
            added, bare = await _added(make, prompt, calls)
            verdict = f"at most {TARGET * 1e6:g} µs: {'met' if added <= TARGET else 'MISSED'}"
            rows.append((f"{name}: `meter`, {what}", added, bare, verdict))
    for name in ("httpx", "httpx2, async"):
        added, bare = await _added(partial(clients[name], streams=True), "hello", calls // 10)
        rows.append((f"{name}: `meter`, each chunk of a stream", added / EVENTS, bare / EVENTS, ""))
    return [
        (what, f"{added * 1e6:,.1f} µs", f"{added / bare:.2f} of a bare one", end) for what, added, bare, end in rows
    ]


if __name__ == "__main__":
    for row in asyncio.run(measure()):
        print(" | ".join(row))
