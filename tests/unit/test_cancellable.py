"""Runs of a cancellable class end at their deadline or when their caller leaves. Others never do."""

import anyio
import pytest
from werkzeug.test import Client

from tidegate import DeadlineExceeded, Gate, RequestClass, asgi, current_ticket, wsgi
from tidegate.asgi import listener

from .test_slots import assert_clean, backends


def play(backend, app, *, cancellable=True, deadline=None, hang_up=False, chunks=1):
    """The statuses sent. The caller hangs up once `app` sets its event, if asked to."""
    gate = Gate(1, classes=[RequestClass("a", routes=["*"], cancellable=cancellable, deadline=deadline)])
    statuses = []

    async def main():
        ready = anyio.Event()
        body = [{"type": "http.request", "body": b"x" * 1000, "more_body": left > 0} for left in range(chunks)]

        async def receive():
            if body:
                return body.pop()
            await (ready.wait() if hang_up else anyio.sleep_forever())
            return {"type": "http.disconnect"}

        async def send(message):
            statuses.extend([message["status"]] if "status" in message else [])

        scope = {"type": "http", "method": "POST", "path": "/", "headers": [], "ready": ready}
        await asgi.GateMiddleware(app, gate=gate)(scope, receive, send)

    anyio.run(main, backend=backend)
    assert_clean(gate)
    return statuses


async def endless(scope, receive, send):
    while (await receive()).get("more_body"):
        pass
    scope["ready"].set()
    await anyio.sleep_forever()


async def respond(send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body"})


@backends
def test_the_deadline_ends_the_run(backend):
    assert play(backend, endless, deadline=0.05) == [504]


@backends
@pytest.mark.parametrize("chunks", [1, 50])
def test_a_hang_up_ends_the_run_even_behind_a_large_body(backend, chunks, monkeypatch):
    monkeypatch.setattr(listener, "BYTES_EACH", 3000)
    assert play(backend, endless, hang_up=True, chunks=chunks) == [504]


@backends
@pytest.mark.parametrize("cancellable", [True, False])
def test_work_after_the_answer_and_other_classes_go_on(backend, cancellable):
    finished = []

    async def app(scope, receive, send):
        if cancellable:
            await respond(send)
        scope["ready"].set()
        await anyio.sleep(current_ticket().remaining() + 0.02)
        finished.append(True)

    play(backend, app, cancellable=cancellable, deadline=0.2, hang_up=True)
    assert finished


def test_a_wsgi_stream_ends_at_its_deadline():
    def app(environ, start_response):
        start_response("200 OK", [])
        while True:
            yield b"more"

    gate = Gate(1, classes=[RequestClass("a", routes=["*"], cancellable=True, deadline=0.2)])
    with pytest.raises(DeadlineExceeded):
        Client(wsgi.GateMiddleware(app, gate=gate)).get("/", buffered=True)
    assert_clean(gate)
