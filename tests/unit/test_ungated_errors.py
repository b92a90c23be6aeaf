"""A view that takes its own slot gets the usual answers, although no pattern matches its route."""

import pytest
from flask import Flask
from starlette.applications import Starlette
from starlette.routing import Route
from starlette.testclient import TestClient
from werkzeug.test import Client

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
