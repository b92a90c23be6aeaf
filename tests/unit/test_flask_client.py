"""Flask's test client rarely calls `close()`. Users' own tests must not lose slots to that."""

import io

import pytest
from flask import Flask, Response, abort, redirect, request, send_file, stream_with_context

from tidegate import DeadlineExceeded, Gate, Overloaded, current_ticket, protect
from tidegate.wsgi import GateMiddleware

from .apps import held


def raise_(error):
    raise error


VIEWS = {
    "json": (lambda: {"remaining": current_ticket().remaining()}, 200),
    "empty": (lambda: ("", 204), 204),
    "stream": (lambda: Response(iter([b"a", b"b"])), 200),
    "context": (lambda: Response(stream_with_context(request.path for _ in range(2))), 200),
    "file": (lambda: send_file(io.BytesIO(b"abc"), "text/plain"), 200),
    "redirect": (lambda: redirect("/json"), 302),
    "abort": (lambda: abort(403), 403),
    "crash": (lambda: raise_(KeyError()), 500),
    "overloaded": (lambda: raise_(Overloaded()), 429),
    "late": (lambda: raise_(DeadlineExceeded()), 504),
}


def make_app(gate, wrapped=False):
    app = Flask(__name__)
    app.add_url_rule("/<name>", "view", lambda name: VIEWS[name][0]())
    if wrapped:
        app.wsgi_app = GateMiddleware(app.wsgi_app, gate=gate)
    else:
        protect(app, gate)
    return app


@pytest.fixture
def gate():
    return Gate(1, routes="*", max_wait=0)


def assert_all_ran(gate, count):
    snapshot = gate.snapshot()
    assert (snapshot.running, snapshot.classes["default"].admitted) == (0, count)


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_responses_that_are_read_and_kept(gate, name, method):
    client = make_app(gate).test_client()
    kept = []
    for _ in range(3):
        kept.append(client.open(f"/{name}", method=method))
        kept[-1].get_data()
    assert [response.status_code for response in kept] == [VIEWS[name][1]] * 3
    assert_all_ran(gate, 3)


@pytest.mark.parametrize("name", VIEWS)
def test_responses_that_are_dropped_unread(gate, name):
    client = make_app(gate).test_client()
    assert [client.get(f"/{name}").status_code for _ in range(3)] == [VIEWS[name][1]] * 3
    assert_all_ran(gate, 3)


@pytest.mark.parametrize("name", ["json", "empty", "redirect", "abort", "crash", "late"])
def test_plain_responses_that_are_kept_unread(gate, name):
    client = make_app(gate).test_client()
    kept = [client.get(f"/{name}") for _ in range(3)]
    assert [response.status_code for response in kept] == [VIEWS[name][1]] * 3
    assert_all_ran(gate, 3)


@pytest.mark.parametrize("name", ["json", "stream", "file", "abort"])
def test_the_bare_middleware(gate, name):
    client = make_app(gate, wrapped=True).test_client()
    for _ in range(3):
        response = client.get(f"/{name}")
        assert (response.status_code, bool(response.data)) == (VIEWS[name][1], True)
    assert_all_ran(gate, 3)


def test_a_stream_holds_its_slot_until_it_is_closed(gate):
    with make_app(gate).test_client().get("/stream"):
        assert gate.snapshot().running == 1
    assert_all_ran(gate, 1)


def test_a_preserved_context_holds_neither_slot_nor_ticket(gate):
    with make_app(gate).test_client() as client:
        assert 0 < client.get("/json", headers={"X-Deadline-Ms": "60000"}).json["remaining"] <= 60
        assert current_ticket().remaining() is None
        assert client.get("/redirect", follow_redirects=True).json == {"remaining": None}
        assert_all_ran(gate, 3)


def test_an_exception_that_reaches_the_test(gate):
    app = make_app(gate)
    app.testing = True
    with pytest.raises(KeyError):
        app.test_client().get("/crash")
    assert_all_ran(gate, 1)


def test_users_can_test_their_refusals(gate):
    client = make_app(gate).test_client()
    with held(gate):
        assert client.get("/json").json["reason"] == "queue_full"
    assert client.get("/json").status_code == 200
