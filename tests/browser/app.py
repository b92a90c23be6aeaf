"""The waiting-room example, with runs that end only when a test says so, and with CORS for one other origin."""

import asyncio
import os

from fastapi.middleware.cors import CORSMiddleware

from examples.waiting_room import app as example
from tidegate import RequestClass

app, gate = example.app, example.gate
if origin := os.environ.get("OTHER_ORIGIN"):
    app.add_middleware(CORSMiddleware, allow_origins=[origin], allow_methods=["*"], allow_headers=["*"])
turns = asyncio.Semaphore(0)


async def run_agent(prompt):
    await turns.acquire()
    return f"done: {prompt}"


example.run_agent = run_agent


@app.post("/finish")
async def finish():
    turns.release()


@app.post("/configure")
async def configure(changes: dict):
    if "classes" in changes:
        changes["classes"] = [RequestClass(**each) for each in changes["classes"]]
    gate.configure(**changes)


@app.post("/drain")
async def drain():
    gate.drain()
