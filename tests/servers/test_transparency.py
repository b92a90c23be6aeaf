"""With room to spare, an app behaves the same with the gate as without it."""

from http.client import IncompleteRead
from io import BytesIO

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.support.servers import ASGI, PATIENCE, WSGI, until
from tidegate.wsgi.upload import Upload

from .probe import CANCELLABLE, CONCURRENT_WSGI, on

LINES = b"".join(b"line %d\n" % number for number in range(5000))
CASES = {
    "request": {"path": "/request", "body": LINES, "headers": [("Accept", "a"), ("Accept", "b")]},
    "head": {"path": "/file", "method": "HEAD"},
    **{case: {"path": f"/{case}"} for case in ("stream", "file", "empty", "own-500", "background", "raise")},
}
WSGI_CASES = {
    **{case: {"path": f"/{case}", "body": LINES} for case in ("input", "readlines")},
    **{case: {"path": f"/{case}"} for case in ("write", "tuple", "second-thoughts")},
}


def outcome(call):
    try:
        headers = [(name, value) for name, value in call.headers.items() if name.lower() != "date"]
        return call.status, headers, call.body
    except (IncompleteRead, ConnectionResetError) as error:
        return type(error)
    finally:
        call.hang_up()


def outcomes(probe, send):
    cases = CASES if probe.server.name in ASGI else CASES | WSGI_CASES
    return {name: outcome(send(**request)) for name, request in cases.items()}


@pytest.fixture
def ungated(probe):
    (probe.directory / "file").write_bytes(LINES)
    probe.install(install="plain", routes=["/nothing"])
    return outcomes(probe, probe.send)


@on(*ASGI, *WSGI, "granian-wsgi")
@pytest.mark.parametrize("gate", [{}, {"classes": CANCELLABLE}], ids=["plain", "cancellable"])
def test_admitted_requests_get_the_same_answers(probe, ungated, gate):
    probe.install(5, install="plain", **gate)
    assert outcomes(probe, probe.send) == ungated
    assert probe.figures()["admitted"] == len(ungated)
    until(lambda: len(probe.names("background")) == 2)
    probe.until_gauges(running=0)


@on(*ASGI, *CONCURRENT_WSGI)
def test_requests_that_have_waited_get_the_same_answers(probe, ungated):
    def send_behind_another(**request):
        probe.hold(name=(name := f"before{len(probe.names('start'))}"))
        call = probe.queue(**request)
        probe.release(name)
        return call

    probe.install(install="plain")
    assert outcomes(probe, send_behind_another) == ungated


@on(*ASGI, *WSGI, "granian-wsgi")
def test_an_exception_in_mid_body_looks_the_same(probe):
    def fail(routes):
        probe.install(install="plain", routes=routes)
        (probe.directory / "release-raise-late").unlink(missing_ok=True)
        call = probe.send("/raise-late")
        assert call.response.read(4) == b"half"
        probe.release("raise-late")
        return outcome(call)

    assert fail(["*"]) == fail(["/nothing"])


# Uwsgi answers `Expect` only through its router.
@on(*ASGI, "gunicorn-sync", "gunicorn-gthread", "gunicorn-gevent", "waitress", "granian-wsgi")
def test_a_caller_that_expects_100_continue_is_told_to_go_on(probe):
    probe.install()
    call = probe.send(method="POST", headers={"Content-Length": len(LINES), "Expect": "100-continue"}, read=1)
    assert call.connection.recv(1000).startswith(b"HTTP/1.1 100")
    call.connection.sendall(LINES)
    assert call.status == 200


@on(*ASGI)
def test_a_websocket_passes_a_full_gate(probe):
    probe.install(install="plain", max_waiting=0)
    probe.hold()
    with connect("ws://localhost/", sock=probe.server.connect(), open_timeout=PATIENCE) as websocket:
        websocket.send("hello")
        assert websocket.recv(PATIENCE) == "HELLO"
        with pytest.raises(ConnectionClosed, match="4001"):
            websocket.recv(PATIENCE)


@pytest.mark.parametrize("hint", [None, -1, 0, 1, 10])
def test_readlines_takes_its_hint(hint):
    assert Upload(BytesIO(LINES), 20).readlines(hint) == BytesIO(LINES).readlines(hint)


@on("gunicorn-gthread", "waitress")
@pytest.mark.parametrize("validator", ["wsgiref", "werkzeug"])
def test_validators_pass_on_both_sides_of_the_gate(probe, validator):
    (probe.directory / "file").write_bytes(LINES)
    probe.install(install=validator, max_waiting=1)
    answers = {"stream": 200, "file": 200, "write": 200, "background": 200, "overloaded": 429}
    for case, status in answers.items():
        assert outcome(probe.send(f"/{case}"))[0] == status, case
        probe.until_gauges(running=0)
    probe.hold()
    waiter = probe.queue("/request", body=LINES)
    # Werkzeug's takes any answer to HEAD for a body that is too short.
    for request in [{}, {"body": LINES}, *([{"method": "HEAD"}] if validator == "wsgiref" else [])]:
        assert outcome(probe.send("/request", **request))[0] == 429
    assert outcome(probe.send("/request", headers={"X-Deadline-Ms": "abc"}))[0] == 400
    assert outcome(probe.send("/metrics"))[0] == 200
    probe.release()
    assert outcome(waiter)[0] == 200
    probe.until_gauges(running=0)
    assert [line for line in probe.log().splitlines() if "Warning" in line or "Error" in line] == []
