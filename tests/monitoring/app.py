"""Two small gates in a row, of which the first only observes, so that every metric moves."""

import asyncio

from starlette.responses import PlainTextResponse

from tidegate import Gate
from tidegate.asgi import GateMiddleware


async def work(scope, receive, send):
    if scope["type"] == "http":
        await asyncio.sleep(0.05)
        await PlainTextResponse("done")(scope, receive, send)


enforced = GateMiddleware(work, gate=Gate(2, max_waiting=4, routes=["/run"]), metrics_path="/metrics")
app = GateMiddleware(enforced, gate=Gate(1, max_waiting=1, routes=["/run"], name="trial", enforce=False))
