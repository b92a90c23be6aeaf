"""Deadlines on the way in, while waiting, and in the handler."""

import time
from http.client import IncompleteRead

import pytest

from tests.support.servers import until

from .probe import CONCURRENT, MAIN, PROXIED, both_installs, on

ODD_DEADLINES = [
    *(([text], 400) for text in ("", "abc", "nan", "inf", "1e999", "30s", "9" * 5000)),
    (["-1"], 408),
    (["0"], 408),
    (["60000.5"], 200),
    (["90000", "60000"], 200),
    (["60000", "abc"], 400),
]


@on(*MAIN)
def test_the_handler_sees_the_deadline_less_the_wait(probe, record_property):
    probe.install()
    probe.hold()
    began = time.monotonic()
    call = probe.queue(headers={"X-Deadline-Ms": 5000})
    until(lambda: probe.figures()["oldest_waiting"] >= 0.6)
    probe.release()
    seen = call.json
    record_property("seen", seen)
    # A socket's age is known only to a tick of the kernel.
    least = 5 - (time.monotonic() - began) - 0.02
    assert least <= seen["remaining"] <= 4.4
    assert least <= int(seen["header"]) / 1000 <= 4.4


@on(*CONCURRENT, *PROXIED)
def test_a_request_that_expires_while_waiting_never_runs(probe):
    probe.install()
    holder = probe.hold(name="holder")
    call = probe.send(name="late", headers={"X-Deadline-Ms": 500})
    assert (call.status, call.json["reason"]) == (429, "expired")
    assert probe.snapshot()["waiting"] == 0
    assert not holder.answered()
    probe.release()
    probe.assert_clean()
    assert "late" not in probe.names("start")


@on(*CONCURRENT)
@both_installs
def test_a_run_past_its_ceiling_answers_504(probe, install):
    probe.install(install=install)
    call = probe.send("/ceiling", name="slow", headers={"X-Deadline-Ms": 300})
    assert (call.status, call.headers["x-should-retry"], call.json["reason"]) == (504, "false", "expired")
    probe.assert_clean()


@on(*CONCURRENT, "gunicorn-sync")
def test_odd_deadlines_get_their_documented_answers(probe):
    probe.install(len(ODD_DEADLINES))
    for values, status in ODD_DEADLINES:
        call = probe.send(headers=[("X-Deadline-Ms", value) for value in values])
        assert call.status == status, values
        if status == 200:
            assert 30_000 < int(call.json["header"]) <= 60_000
        elif status == 400:
            assert "X-Deadline-Ms" in call.json["detail"]
        else:
            assert call.headers["x-should-retry"] == "false"
    assert len(probe.names("start")) == 2


@on(*CONCURRENT)
@pytest.mark.parametrize(("install", "path"), [("protect", "/raise"), ("wrap", "/raise"), ("wrap", "/bare/{}")])
def test_our_errors_in_a_handler_become_answers(probe, install, path):
    probe.install(2, install=install)
    call = probe.send(path.format("overloaded"), error="overloaded", name="")
    assert (call.status, call.headers["retry-after"]) == (429, "7")
    assert probe.send(path.format("deadline"), error="deadline", name="").status == 504
    probe.assert_clean()


@on(*CONCURRENT)
@pytest.mark.parametrize("error", ["overloaded", "deadline"])
def test_our_errors_after_the_headers_break_the_response_off(probe, error):
    probe.install()
    call = probe.send("/raise", error=error, late=1)
    assert call.response.read(5) == b"half\n"
    probe.release("error")
    with pytest.raises((IncompleteRead, ConnectionResetError)):
        call.response.read()
    probe.until_logged("ended a response early")
    probe.assert_clean()


# On asyncio's own loop, reading a large body starts the connection's next request in the context of this one.
@on(("uvicorn", "--loop", "asyncio", "--http", "h11"), ("uvicorn", "--loop", "asyncio", "--http", "httptools"))
def test_the_next_request_on_a_connection_sees_no_deadline_of_the_last(probe):
    probe.install(routes=["/run"], deadline=60)
    first = probe.send(body=bytes(2_000_000), read=1)
    assert first.json["remaining"] > 0
    assert probe.send("/other", over=first).json["remaining"] is None
