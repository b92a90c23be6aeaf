"""The service that `sockets` puts under load. Its settings come from the environment."""

import asyncio
import json
import os
from contextlib import nullcontext

from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from tidegate import Gate, Quota, current_ticket, protect
from tidegate.integrations.http import meter

from .cases import Call
from .provider import MODEL, SCRIPT_HEADER, messages

SETTINGS = json.loads(os.environ["QUOTA_AGENT"])
LONGEST_ANSWER = 2000

if SETTINGS["sdk"] == "openai":
    import openai as sdk

    client = sdk.AsyncOpenAI(base_url=f"{SETTINGS['provider']}/v1", api_key="pretend")
else:
    import anthropic as sdk

    client = sdk.AsyncAnthropic(base_url=SETTINGS["provider"], api_key="pretend")

quotas = [Quota(SETTINGS["sdk"], **SETTINGS["quota"])] if "quota" in SETTINGS else []
if quotas:
    client = meter(client, *quotas)
create = (client.chat.completions if SETTINGS["sdk"] == "openai" else client.messages).create

limiter = None
if "limiter" in SETTINGS:
    from aiolimiter import AsyncLimiter  # only in the bench extra

    limiter = AsyncLimiter(*SETTINGS["limiter"])


async def agent(request):
    number, calls = json.loads(request.headers[SCRIPT_HEADER])
    # Without a gate nothing reads the caller's deadline, so the peers get it here.
    ceiling = nullcontext() if "concurrency" in SETTINGS else asyncio.timeout(SETTINGS["deadline"])
    try:
        async with ceiling, current_ticket().ceiling():
            for call in map(Call._make, calls):
                if limiter:
                    await limiter.acquire(min(call.tokens, limiter.max_rate))
                script = {SCRIPT_HEADER: json.dumps([os.getpid(), number, call])}
                await create(model=MODEL, messages=messages(call), max_tokens=LONGEST_ANSWER, extra_headers=script)
                await asyncio.sleep(call.tool_seconds)
    except sdk.RateLimitError:
        return PlainTextResponse("the provider refused", 502)
    except TimeoutError:
        return PlainTextResponse("too late", 504)
    return PlainTextResponse("done")


app = Starlette(routes=[Route("/agent", agent, methods=["POST"])])
if "concurrency" in SETTINGS:
    # The default wait, in the case's own time.
    options = {"max_wait": 30 / SETTINGS.get("speed", 1), "store": SETTINGS.get("store")}
    protect(app, Gate(SETTINGS["concurrency"], quotas=quotas, routes=["POST /agent"], **options))
