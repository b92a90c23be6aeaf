"""Under WSGI, the time that a request has spent in the server's own queue counts."""

import time

import pytest

from .probe import THREADED, THREADS, on

ONE_THREAD = ["gunicorn-sync", ("waitress", "--threads=1"), ("uwsgi", "--threads", 1)]


def sit_in_backlog(probe, seconds, **options):
    """Send a request that cannot reach the app for at least `seconds`."""
    holder = probe.hold(via=options.get("via"))
    call = probe.send(name="stale", **options)
    time.sleep(seconds)  # the age under test, which nothing in the server can report yet
    probe.release()
    assert holder.status == 200
    return call


@on(*ONE_THREAD)
def test_a_request_that_sat_beyond_max_wait_is_refused(probe):
    probe.install(max_wait=0.3)
    call = sit_in_backlog(probe, 0.4)
    assert (call.status, call.json["reason"]) == (429, "wait_too_long")
    assert "stale" not in probe.names("start")
    assert probe.send().status == 200


@on(*THREADED)
def test_the_wait_behind_unguarded_requests_counts(probe):
    probe.install(max_wait=0.3, routes=["/run"])
    for _ in range(THREADS - 1):
        probe.hold()
    assert sit_in_backlog(probe, 0.4).status == 429


@on(*ONE_THREAD)
def test_the_backlog_counts_against_the_deadline(probe, record_property):
    probe.install()
    began = time.monotonic()
    seen = sit_in_backlog(probe, 0.3, headers={"X-Deadline-Ms": 60_000}).json
    record_property("waited", seen["waited"])
    assert 0.28 <= seen["waited"] <= time.monotonic() - began + 0.02
    assert int(seen["header"]) == pytest.approx(60_000 - seen["waited"] * 1000, abs=2)


@on("gunicorn-sync")
def test_a_deadline_that_passed_in_the_backlog_gets_408(probe):
    probe.install()
    assert sit_in_backlog(probe, 0.2, headers={"X-Deadline-Ms": 100}).status == 408


@on(*ONE_THREAD, "gunicorn-sync+unix")
def test_a_caller_who_left_the_backlog_never_runs(probe):
    probe.install()
    holder = probe.hold()
    probe.send(name="gone").hang_up()
    time.sleep(0.03)  # a request younger than a tick of the kernel is not checked
    probe.release()
    assert holder.status == 200
    probe.until_event("shed", "abandoned")
    assert "gone" not in probe.names("start")


@on("gunicorn-sync+unix", ("uwsgi+unix", "--threads", 1))
def test_on_a_unix_socket_the_proxys_stamp_gives_the_age(probe, proxy):
    probe.install(max_wait=0.3)
    time.sleep(0.1)  # the gate reads the proxy's clock from a request that finds the worker idle
    call = sit_in_backlog(probe, 0.8, via=proxy)
    assert (call.status, call.json["reason"]) == (429, "wait_too_long")
    assert probe.send(via=proxy).status == 200


@on("gunicorn-sync+unix", "gunicorn-gthread+unix")
@pytest.mark.parametrize("stamp", ["t=1500000000.000", "1500000000000", "t=99999999999", "nan", "t=", "9" * 50])
def test_no_stamp_gets_a_request_refused_on_an_idle_server_or_extends_a_deadline(probe, stamp):
    probe.install(max_wait=0.01)
    time.sleep(0.1)  # what makes the server idle
    call = probe.send(headers={"X-Request-Start": stamp, "X-Deadline-Ms": 60_000})
    assert call.status == 200
    assert int(call.json["header"]) <= 60_000


@on("gunicorn-sync+unix", "gunicorn-gthread+unix")
def test_a_proxy_with_a_slow_clock_gets_nothing_refused(probe):
    probe.install(2, max_wait=0.5)
    time.sleep(0.1)  # the gate reads the proxy's clock from a request that finds the worker idle
    for _ in range(35):
        assert probe.send(headers={"X-Request-Start": f"t={time.time() - 600:.3f}"}, seconds=0.02).status == 200
