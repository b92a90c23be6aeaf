import asyncio
from urllib.parse import parse_qsl

from .common import block_until_released, fork, gate, intercept
from .setup import is_released, note

# isort: split
# Only now, when the clocks have been set.
from tidegate import current_ticket
from tidegate.asgi import GateMiddleware


async def handler(scope, receive, send):
    query = _query(scope)
    name = query.get("name")
    if name:
        note("start", name)
        try:
            if "fork" in query:
                fork(query["fork"])
            if "blocking" in query:
                block_until_released(name)
            while "held" in query and not is_released(name):
                await asyncio.sleep(0.01)
            async with current_ticket().ceiling():
                await asyncio.sleep(float(query.get("seconds", 0)))
        finally:
            note("end", name)
    await _answer(send, 200, b"")


gated = GateMiddleware(handler, gate=gate, metrics_path="/metrics")


async def app(scope, receive, send):
    if scope["type"] == "lifespan":
        for _ in range(2):
            await send({"type": f"{(await receive())['type']}.complete"})
    elif answer := intercept(scope["path"], _query(scope)):
        await _answer(send, *answer)
    else:
        await gated(scope, receive, send)


def _query(scope):
    return dict(parse_qsl(scope["query_string"].decode()))


async def _answer(send, status, body):
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-length", b"%d" % len(body))]})
    await send({"type": "http.response.body", "body": body})
