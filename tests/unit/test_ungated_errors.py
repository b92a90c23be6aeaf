"""A view that takes its own slot gets the usual answers, although no pattern matches its route."""

import asyncio

import pytest
from flask import Flask
from starlette.applications import Starlette
from starlette.routing import Route
from starlette.testclient import TestClient
from werkzeug.test import Client, create_environ

from tidegate import DeadlineExceeded, Gate, asgi, wsgi

from .apps import PROTOCOLS, Service, held


def get_from_flask(gate, view):
    app = Flask(__name__)
    app.get("/agent")(view)
    app.wsgi_app = wsgi.GateMiddleware(app.wsgi_app, gate=gate)
    return app.test_client().get("/agent").status_code


def get_from_starlette(gate, view):
    app = asgi.GateMiddleware(Starlette(routes=[Route("/agent", lambda request: view())]), gate=gate)
    return TestClient(app, raise_server_exceptions=False).get("/agent").status_code


def get_from_plain_asgi(gate, view):
    return Service("asgi", gate, view).request().status


def get_from_plain_wsgi(gate, view):
    return Service("wsgi", gate, view).request().status


@pytest.mark.parametrize("get", [get_from_flask, get_from_starlette, get_from_plain_asgi, get_from_plain_wsgi])
def test_a_refused_slot_is_a_429_and_a_ceiling_a_504_and_both_count_as_unmatched(get):
    gate = Gate(1, routes=["/elsewhere"])

    def take_a_slot():
        with gate.slot(wait=False):
            raise DeadlineExceeded

    with held(gate):
        assert get(gate, take_a_slot) == 429
    assert get(gate, take_a_slot) == 504
    assert gate.snapshot().unmatched == 2


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_any_other_error_reaches_the_server(protocol):
    with pytest.raises(ZeroDivisionError):
        Service(protocol, Gate(1, routes=["/elsewhere"]), lambda: 1 / 0).request()


def test_a_wsgi_generator_is_answered_for_until_its_first_chunk():
    def run_out_of_time():
        raise DeadlineExceeded

    def app(environ, start_response):
        yield run_out_of_time()

    assert Client(wsgi.GateMiddleware(app, gate=Gate(1, routes=["/elsewhere"]))).get("/agent").status_code == 504


def read_asgi_events(gates, chunks):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        await send({"type": "http.response.body", "body": b"data: half\n\n", "more_body": True})
        raise DeadlineExceeded

    async def send(message):
        chunks.append(message.get("body", b""))

    for gate in gates:
        app = asgi.GateMiddleware(app, gate=gate)
    asyncio.run(app({"type": "http", "method": "GET", "path": "/agent", "headers": []}, asyncio.Queue().get, send))


def read_wsgi_events(gates, chunks):
    def app(environ, start_response):
        start_response("200 OK", [("Content-Type", "text/event-stream")])
        yield b"data: half\n\n"
        raise DeadlineExceeded

    for gate in gates:
        app = wsgi.GateMiddleware(app, gate=gate)
    chunks.extend(app(create_environ("/agent"), lambda *start: None))


@pytest.mark.parametrize("read", [read_asgi_events, read_wsgi_events])
@pytest.mark.parametrize("routes", [["/elsewhere"], ["/agent", "/elsewhere"], ["/agent", "/agent"]], ids=" in ".join)
def test_a_cut_stream_of_events_ends_with_one_error_however_many_gates_it_passes(read, routes):
    chunks = []
    with pytest.raises(DeadlineExceeded):
        read([Gate(1, routes=[route]) for route in routes], chunks)
    assert b"".join(chunks).count(b"event: error") == 1
