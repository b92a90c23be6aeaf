"""Django through the plain middleware, under both protocols."""

import random
from hashlib import sha256

import pytest

from tests.support.servers import until

from .probe import MAIN, on

SERVERS = (*MAIN, "hypercorn", "granian", "waitress", "uwsgi")
A_MINUTE = {"X-Deadline-Ms": 60_000}
both_views = pytest.mark.parametrize("views", ["", "/async"], ids=["sync", "async"])


@on(*SERVERS)
@both_views
def test_a_request_runs_waits_or_is_refused_and_its_view_sees_the_ticket(probe, views):
    probe.install(install="django", max_waiting=1)
    probe.hold(f"{views}/run")
    waiter = probe.queue(f"{views}/run", body=bytes(100_000), headers={"X-Deadline-Ms": 600_000})
    assert probe.send(f"{views}/run").json["status"] == 429
    probe.release()
    assert 0 < waiter.json["remaining"] < 600
    assert waiter.json["digest"] == sha256(bytes(100_000)).hexdigest()
    probe.assert_clean()


@on(*MAIN)
@both_views
def test_a_ceiling_answers_504(probe, views):
    probe.install(install="django")
    assert probe.send(f"{views}/ceiling", headers={"X-Deadline-Ms": 300}).json["status"] == 504


@on(*SERVERS)
@both_views
def test_our_errors_become_answers_and_others_stay_500(probe, views):
    probe.install(3, install="django")
    call = probe.send(f"{views}/raise", error="overloaded")
    assert (call.status, call.headers["retry-after"]) == (429, "7")
    assert probe.send(f"{views}/raise", error="deadline").status == 504
    assert probe.send(f"{views}/raise", error="bug", headers=A_MINUTE).status == 500
    probe.assert_clean()


@on(*MAIN)
@both_views
def test_our_errors_become_answers_on_ungated_routes_too(probe, views):
    probe.install(install="django", routes=["/elsewhere"])
    errors = ("overloaded", "deadline", "bug")
    assert [probe.send(f"{views}/raise", error=error).status for error in errors] == [429, 504, 500]
    assert probe.figures()["admitted"] == 0


# Django collects a stream of the other protocol's kind before it sends any.
@pytest.mark.parametrize(
    ("server", "path"), [("uvicorn", "/async/stream"), ("gunicorn-gthread", "/stream")], indirect=["server"]
)
def test_a_stream_arrives_as_sent_and_keeps_its_slot_and_ticket(probe, path):
    probe.install(install="django")
    call = probe.send(path, headers=A_MINUTE)
    for index in range(3):
        probe.until_gauges(running=1)
        probe.release(f"chunk{index}")
        assert 0 < float(call.response.readline().split()[1]) < 60
    assert call.body == b""
    probe.assert_clean()


@on(*SERVERS)
def test_a_file_arrives_whole_and_frees_the_slot(probe):
    content = random.Random(0).randbytes(300_000)
    (probe.directory / "file").write_bytes(content)
    probe.install(install="django")
    assert probe.send("/file").body == content
    probe.assert_clean()


@on(*MAIN)
def test_a_sync_view_keeps_its_slot_after_a_hang_up(probe):
    probe.install(install="django")
    probe.hold().hang_up()
    waiter = probe.queue()
    until(lambda: probe.figures()["oldest_waiting"] > 0.2 or waiter.answered())
    probe.release()
    assert (waiter.status, probe.peak()) == (200, 1)


@on(*MAIN)
def test_an_upload_that_stops_gets_408(probe):
    probe.install(install="django", options={"stall_timeout": 0.2})
    assert probe.send(method="POST", headers={"Content-Length": 100_000}).status == 408
    probe.assert_clean()
