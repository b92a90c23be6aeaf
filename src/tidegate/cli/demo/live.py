"""`tidegate demo --serve`: a gated pretend agent that stays up, for its live page."""

import asyncio
import os
import socket
from contextlib import suppress
from time import monotonic

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.routing import Route

from ..._config.settings import RequestClass
from ..._core.gate import Gate
from ..._frameworks.protect import protect
from . import tides
from .service import running
from .traffic import post

_STEP = 0.1


def serve(port: int, seconds: float, seed: int) -> None:
    gate = Gate(
        concurrency=tides.SLOTS,
        name="demo",
        classes=[
            RequestClass("chat", routes=["POST /chat"], max_wait=5, deadline=15),
            RequestClass("batch", routes=["POST /batch"], max_wait=15, deadline=60, reserved=2, concurrency=4),
        ],
    )
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        why = os.strerror(error.errno) if error.errno else error
        raise SystemExit(f"tidegate demo cannot listen on port {port}: {why}. Choose another with --port.") from None
    with listener, running(_app(gate), listener) as address:
        try:
            print(f"The live page is at http://{address[0]}:{address[1]}/status")
            print(f"This stops after {seconds:g} s, or on Ctrl-C.\n", flush=True)
            asyncio.run(_send(address, seconds, seed))
        finally:
            gate.drain()
    print(f"\nStopped after {seconds:g} s. For longer, pass --seconds.")


def _app(gate: Gate) -> Starlette:
    async def agent(request: Request) -> PlainTextResponse:
        done_at = monotonic() + float(request.query_params.get("work", 1))
        # In steps, so that no run holds up the end of the demo.
        while (left := done_at - monotonic()) > 0 and not gate.draining:
            await asyncio.sleep(min(left, _STEP))
        return PlainTextResponse("done")

    routes = [Route(f"/{name}", agent, methods=["POST"]) for name in tides.RUN_SECONDS]
    app = Starlette(routes=[*routes, Route("/", RedirectResponse("/status"))])
    protect(app, gate, status_path="/status", metrics_path="/metrics")
    return app


async def _send(address: tuple[str, int], seconds: float, seed: int) -> None:
    """`asyncio.run` cancels the calls that are left."""
    began = monotonic()
    calls: set[asyncio.Task[None]] = set()
    phase = None
    for caller in tides.callers(seed, seconds):
        await asyncio.sleep(began + caller.at - monotonic())
        if caller.phase is not phase:
            phase = caller.phase
            print(f"{caller.at:5.0f} s  {phase.title}", flush=True)
        calls.add(call := asyncio.create_task(_call(caller, address)))
        call.add_done_callback(calls.discard)
    await asyncio.sleep(began + seconds - monotonic())


async def _call(caller: tides.Caller, address: tuple[str, int]) -> None:
    # The server sees a caller who runs out of patience as one who hangs up.
    with suppress(TimeoutError):
        async with asyncio.timeout(caller.caller_max_wait):
            target = f"/{caller.class_name}?work={caller.work}"
            await post(address, target, f"x-stainless-retry-count: {caller.attempt}")
