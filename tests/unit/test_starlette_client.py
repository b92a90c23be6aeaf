"""Starlette's test client starts a new event loop for each request. Users' own tests must not lose slots to that."""

import io
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from fastapi import BackgroundTasks, FastAPI, HTTPException, WebSocket
from fastapi.responses import StreamingResponse
from starlette.testclient import TestClient

from tests.support.servers import until
from tidegate import Gate, Overloaded, current_ticket, protect

from .apps import held

pytestmark = pytest.mark.parametrize("backend", ["asyncio", "trio"])


def make_app(gate):
    app = FastAPI()
    protect(app, gate)
    app.state.running_in_background = []

    @app.get("/async")
    async def on_the_loop():
        return current_ticket().remaining()

    @app.get("/sync")
    def on_a_thread():
        return current_ticket().remaining()

    @app.get("/stream")
    def stream():
        return StreamingResponse(io.BytesIO(b"a\nb\n"))

    @app.get("/background")
    def background(tasks: BackgroundTasks):
        tasks.add_task(lambda: app.state.running_in_background.append(gate.snapshot().running))

    @app.get("/invalid")
    def invalid(required: int):
        pass

    @app.get("/raise/{kind}")
    def fail(kind: str):
        raise {"http": HTTPException(403), "overloaded": Overloaded(), "crash": KeyError()}[kind]

    @app.get("/endless")
    async def endless():
        async with current_ticket().ceiling(margin=59.95):
            await anyio.sleep_forever()

    @app.websocket("/socket")
    async def socket(websocket: WebSocket):
        await websocket.accept()
        await websocket.send_text("hello")
        await websocket.close()

    return app


def assert_all_ran(gate, count):
    snapshot = gate.snapshot()
    assert (snapshot.running, snapshot.classes["default"].admitted) == (0, count)


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/async", 200),
        ("/sync", 200),
        ("/stream", 200),
        ("/background", 200),
        ("/invalid", 422),
        ("/missing", 404),
        ("/raise/http", 403),
        ("/raise/overloaded", 429),
        ("/raise/crash", 500),
        ("/endless", 504),
    ],
)
def test_every_ending_frees_the_slot(backend, path, status):
    gate = Gate(1, routes="*", max_wait=0, deadline=60)
    client = TestClient(make_app(gate), backend=backend, raise_server_exceptions=False)
    statuses = [client.get(path).status_code for _ in range(2)]
    with client:
        statuses += [client.get(path).status_code for _ in range(2)]
    assert statuses == [status] * 4
    assert_all_ran(gate, 4)


def test_an_exception_that_reaches_the_test(backend):
    gate = Gate(1, routes="*")
    with pytest.raises(KeyError):
        TestClient(make_app(gate), backend=backend).get("/raise/crash")
    assert_all_ran(gate, 1)


@pytest.mark.parametrize("path", ["/async", "/sync"])
def test_the_ticket_reaches_the_handler_and_no_further(backend, path):
    with TestClient(make_app(Gate(1, routes="*")), backend=backend) as client:
        assert 0 < client.get(path, headers={"X-Deadline-Ms": "60000"}).json() <= 60
        assert client.get(path).json() is None


def test_a_background_task_keeps_the_slot(backend):
    app = make_app(Gate(1, routes="*"))
    TestClient(app, backend=backend).get("/background")
    assert app.state.running_in_background == [1]


def test_a_full_gate_refuses_requests_but_not_websockets(backend):
    gate = Gate(1, routes="*", max_wait=0)
    with held(gate), TestClient(make_app(gate), backend=backend) as client:
        assert client.get("/async").status_code == 429
        with client.websocket_connect("/socket") as socket:
            assert socket.receive_text() == "hello"


def test_waiters_in_separate_event_loops_are_all_served(backend):
    gate = Gate(1, routes="*", max_wait=3600)
    client = TestClient(make_app(gate), backend=backend)
    with ThreadPoolExecutor(3) as threads, held(gate):
        responses = [threads.submit(client.get, "/async") for _ in range(3)]
        until(lambda: gate.snapshot().waiting == 3)
    assert [response.result().status_code for response in responses] == [200] * 3
    assert_all_ran(gate, 4)
