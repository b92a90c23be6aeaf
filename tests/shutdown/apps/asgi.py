import asyncio

import fastapi_service

from .record import is_released, note


async def run_agent(prompt, steps):
    await asyncio.sleep(0.01)
    if prompt != "chat":
        note("started", prompt)
        while not is_released():
            await asyncio.sleep(0.01)
    return prompt


fastapi_service.run_agent = run_agent


async def app(scope, receive, send):
    if scope.get("query_string"):
        note("accepted", scope["query_string"].decode())
    await fastapi_service.app(scope, receive, send)
