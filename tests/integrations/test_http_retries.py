"""`retry_refusals`, against a scripted server and a real gate."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from werkzeug.serving import make_server

from tests.support.servers import PATIENCE
from tidegate import Gate, Overloaded, Ticket, current_ticket
from tidegate.integrations.http import pass_deadline, retry_refusals
from tidegate.integrations.http.retries import asked_pause
from tidegate.wsgi import GateMiddleware

from .http_rig import NO_CONNECTION, Watched, answer, refusal, running


def test_it_waits_as_told_and_marks_its_attempts(call, backend):
    backend.script = [refusal(429, 50, {"retry-after": 3600}), refusal(529), answer()]
    assert retry_refusals(pass_deadline(call.client, backend.url)) is call.client
    with Watched(100) as ticket:
        assert call(backend.url, "PUT", body=b"work").status_code == 200
    assert backend.sent("x-stainless-retry-count") == [None, "1", "2"]
    assert [request.body for request in backend.seen] == [b"work"] * 3
    assert backend.seen[1].at - backend.seen[0].at >= 0.049
    first, second, _ = map(int, backend.sent("x-deadline-ms"))
    assert first - second >= 49
    assert ticket.overloads == 2


def test_what_is_repeated(call, backend):
    retry_refusals(call.client, budget=2)
    for why, response, request, attempts in [
        ("the attempts run out", refusal(503), {}, 3),
        ("no refusal", refusal(500), {}, 1),
        ("told not to", refusal(headers={"x-should-retry": "False"}), {}, 1),
        ("no quota", refusal(body={"code": "insufficient_quota"}), {}, 1),
        ("past max_wait", refusal(milliseconds=3_600_000), {}, 1),
        ("it may have run", refusal(), {"method": "POST"}, 1),
        ("a key", refusal(), {"method": "POST", "headers": {"Idempotency-Key": "1"}}, 3),
        ("the server vouches", refusal(headers={"x-should-retry": "true"}), {"method": "POST"}, 3),
        ("the body is spent", refusal(), {"method": "PUT", "body": [b"a", b"b"]}, 1),
    ]:
        backend.script, backend.seen = [response], []
        last = call(backend.url, **request)
        assert last.status_code > 400 and isinstance(last.json(), dict), why
        assert len(backend.seen) == attempts, why


def test_it_gives_up_when_the_wait_would_pass_the_deadline(call, backend):
    backend.script = [refusal(milliseconds=50_000), answer()]
    retry_refusals(call.client)
    with Ticket(49):
        assert call(backend.url).status_code == 429


def test_the_budget_runs_out_and_calls_earn_it_back(call, backend):
    backend.script = [refusal(milliseconds=0)]
    retry_refusals(call.client, attempts=100, budget=0.25)
    counts = []
    for _ in range(5):
        backend.seen = []
        call(backend.url)
        counts.append(len(backend.seen))
    assert counts == [11, 1, 1, 2, 1]


def test_a_post_that_found_no_connection_is_repeated(call, backend):
    retry_refusals(call.client, attempts=11, max_wait=0, budget=0.01)
    with socket.socket() as unheard, pytest.raises(NO_CONNECTION):
        unheard.bind(("127.0.0.1", 0))
        call(f"http://127.0.0.1:{unheard.getsockname()[1]}", "POST", body=b"work")
    backend.script = [refusal(milliseconds=0), answer()]
    assert call(backend.url).status_code == 429, "those retries should have used up the budget"


def test_a_post_whose_connection_broke_is_not_repeated(call, backend):
    backend.script = [lambda handler: handler.connection.shutdown(socket.SHUT_RDWR), answer()]
    retry_refusals(call.client, max_wait=0)
    with pytest.raises(Exception, match=r"disconnected|closed connection"):
        call(backend.url, "POST", body=b"work")
    assert len(backend.seen) == 1


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": " 2 "}, 2),
        ({"retry-after": "2", "retry-after-ms": "1500.5"}, 1.5005),
        ({"retry-after": "2", "retry-after-ms": "nan"}, 2),
        ({"retry-after": "Sun, 06 Nov 1994 08:49:37 GMT", "date": "Sun, 06 Nov 1994 08:49:30 GMT"}, 7),
        ({"retry-after": "Sun, 06 Nov 1994 08:49:37 GMT"}, 0),
        ({"retry-after": "Sun, 06 Nov 99999 08:49:37 GMT"}, None),
        ({"retry-after": "-1"}, None),
        ({"retry-after": "soon"}, None),
    ],
)
def test_forms_of_retry_after(headers, seconds):
    assert asked_pause(headers) == seconds


@pytest.mark.parametrize(
    "setting", [{"attempts": 0}, {"attempts": 2.5}, {"max_wait": -1}, {"max_wait": None}, {"budget": 0}]
)
def test_a_bad_setting_fails_at_once(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))}=.* must be"):
        retry_refusals(requests.Session(), **setting)


def gated(gate, work):
    def app(environ, start_response):
        work()
        start_response("200 OK", [("content-length", "0")])
        return []

    return running(make_server("127.0.0.1", 0, GateMiddleware(app, gate=gate, threads=16), threaded=True))


def test_a_real_gate_reads_the_attempt_and_the_deadline(call):
    sheds, left = [], []
    gate = Gate(1, max_waiting=0, routes=["*"], store="memory://", on_shed=sheds.append)
    with gate.slot():
        time.sleep(0.001)  # a short run, so that the gate's advice is short
    retry_refusals(pass_deadline(call.client, ["127.0.0.1"]), attempts=2)
    with gated(gate, lambda: left.append(current_ticket().remaining())) as server, ThreadPoolExecutor(1) as other:
        url, slot = f"http://127.0.0.1:{server.port}", gate.slot()
        other.submit(slot.__enter__).result(PATIENCE)
        with Watched(100) as ticket:
            assert call(url).status_code == 429
            other.submit(slot.__exit__, None, None, None).result(PATIENCE)
            assert call(url).status_code == 200
    assert [shed.attempt for shed in sheds] == [1, 2]
    assert ticket.overloads == 2
    assert 0 < left[0] < 100


def test_a_post_that_a_handler_refused_halfway_runs_once(call):
    runs = []

    def work():
        runs.append("charged the card")
        raise Overloaded(retry_after=0.001)

    retry_refusals(call.client)
    with gated(Gate(4, routes=["*"], store="memory://"), work) as server:
        assert call(f"http://127.0.0.1:{server.port}", "POST").status_code == 429
    assert len(runs) == 1
