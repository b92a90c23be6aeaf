"""A caller gives 3 s to an orchestrator, which fans out to a runner. Two of the three tasks would need 10 s.

    pip install fastapi httpx uvicorn 'pydantic-ai-slim[openai]'
    python examples/orchestrator

All three servers run in this process, on loopback. The model is pretend, and no tracing is set up.
"""

import asyncio
import os
import socket
import time
from importlib import import_module

import httpx
import uvicorn

from tidegate import Ticket
from tidegate.integrations.http import pass_deadline


async def call(url: str) -> None:
    async with pass_deadline(httpx.AsyncClient(timeout=60), hosts=["127.0.0.1"]) as client:
        await client.post(url, json={"prompts": ["warm-up: 0"]})  # an agent's first run is slow with imports
        began = time.monotonic()
        with Ticket(3):
            response = await client.post(url, json={"prompts": ["tides: 2", "currents: 20", "storms: 20"]})
        took = time.monotonic() - began
    report = response.raise_for_status().json()
    print("caller had 3000 ms")
    print(f"  orchestrator had {report['had'] * 1000:.0f} ms")
    for answer in report["answers"]:
        print(f"    runner had {answer['had'] * 1000:.0f} ms")
        print(f"      {'partial' if answer['partial'] else 'whole'}: {answer['text']}")
    for child in report["shed"]:
        print(f"    shed {child['prompt']!r}: {child['why']}")
    print(f"answered after {took * 1000:.0f} ms")


async def main() -> None:
    sockets = {name: socket.create_server(("127.0.0.1", 0)) for name in ("pretend_model", "runner", "orchestrator")}
    urls = {name: f"http://127.0.0.1:{each.getsockname()[1]}" for name, each in sockets.items()}
    os.environ.update(
        MODEL_URL=f"{urls['pretend_model']}/v1", RUNNER_URL=urls["runner"], PYDANTIC_AI_NO_BANNER="1", no_proxy="*"
    )
    servers = {name: uvicorn.Server(uvicorn.Config(import_module(name).app, log_level="warning")) for name in sockets}
    async with asyncio.TaskGroup() as tasks:
        for name, server in servers.items():
            tasks.create_task(server.serve([sockets[name]]))
        await call(f"{urls['orchestrator']}/research")
        for server in servers.values():
            server.should_exit = True


asyncio.run(main())
