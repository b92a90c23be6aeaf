"""The pretend agent and its server. Nothing but `protect` differs between the two rounds."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from ..._core.gate import Gate
from ..._frameworks.protect import protect
from .traffic import SLOTS


class Agent:
    """Runs `SLOTS` tasks at once and queues the rest in order, as a model server or a connection pool does."""

    def __init__(self) -> None:
        self.finished: list[int] = []
        self.unfinished = 0
        self.stopping = False
        self._model = asyncio.Semaphore(SLOTS)

    async def run(self, request: Request) -> PlainTextResponse:
        self.unfinished += 1
        async with self._model:
            if not self.stopping:
                await asyncio.sleep(float(request.query_params["work"]))
        self.unfinished -= 1
        self.finished.append(int(request.query_params["number"]))
        return PlainTextResponse("done")


@contextmanager
def serving(agent: Agent, gate: Gate | None) -> Iterator[tuple[str, int]]:
    app = Starlette(routes=[Route("/agent", agent.run, methods=["POST"])])
    if gate is not None:
        protect(app, gate)
    with socket.create_server(("127.0.0.1", 0)) as listener, running(app, listener) as address:
        try:
            yield address
        finally:
            agent.stopping = True


@contextmanager
def running(app: Starlette, listener: socket.socket) -> Iterator[tuple[str, int]]:
    """The address of a uvicorn server. It runs on a thread, so it cannot outlive the demo however that ends."""
    config = uvicorn.Config(app, loop="asyncio", ws="none", lifespan="off", log_config=None, log_level="error")
    config.load()  # its imports would otherwise delay the first callers of the first round
    server = uvicorn.Server(config)
    address = listener.getsockname()
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    try:
        thread.start()
        yield address
    finally:
        server.should_exit = True
        if thread.is_alive():
            thread.join(timeout=3)
