"""Threads are no hidden queue. Under WSGI, one always stays free to say no."""

import pytest

from tests.support.servers import until

from .probe import THREADED, THREADS, on


def waiters_after_a_flood(probe):
    probe.hold()
    flood = [probe.send() for _ in range(THREADS + 8)]

    def settled():
        waiting = probe.snapshot()["waiting"]
        return sum(call.answered() for call in flood) + waiting == len(flood) and waiting

    return until(settled)


@on(*THREADED)
def test_the_thread_count_is_found_unasked(probe):
    probe.install()
    assert waiters_after_a_flood(probe) == THREADS - 2
    assert set(probe.names("shed")) == {"queue_full"}


@on(*THREADED)
def test_threads_overrides_the_count(probe):
    probe.install(options={"threads": 5})
    assert waiters_after_a_flood(probe) == 3


@on("gunicorn-gevent")
def test_gevent_has_no_cap(probe):
    probe.install()
    assert waiters_after_a_flood(probe) == THREADS + 8


@on(*THREADED, "gunicorn-sync")
@pytest.mark.parametrize(("concurrency", "warnings"), [(1, 0), (THREADS, 1)])
def test_a_concurrency_out_of_reach_is_warned_of_once(probe, concurrency, warnings):
    probe.install(concurrency)
    assert [probe.send().status for _ in range(3)] == [200] * 3
    assert probe.log().count("can never reach concurrency") == warnings


def until_started(probe, runs):
    until(lambda: len(probe.names("start")) == runs, explain=lambda: len(probe.names("start")))


# AnyIO's pool never shrinks, so each test has a server of its own: other arguments start another.
@on(("uvicorn", "--backlog", 1001), ("hypercorn-trio", "--backlog", 1001))
def test_def_endpoints_fill_every_slot_and_leave_threads_for_the_health_check(probe):
    probe.install(60, routes=["/thread"])
    for _ in range(70):
        probe.send("/thread", name="run")
    until_started(probe, 60)
    probe.until_gauges(waiting=10)
    assert probe.send("/def-health").status == 200


@on(("uvicorn", "--backlog", 1002))
def test_def_endpoints_fill_the_slots_of_two_gates(probe):
    probe.install(60, routes=["/thread"], install="two-gates")
    for path in ["/thread", "/second"] * 60:
        probe.send(path, name="run")
    until_started(probe, 120)
    assert probe.send("/def-health").status == 200


@on(("uvicorn", "--backlog", 1003))
def test_waiting_def_endpoints_fill_the_slots_that_configure_adds(probe):
    probe.install(routes=["/thread"])
    for _ in range(60):
        probe.send("/thread", name="run")
    probe.until_gauges(waiting=59)
    probe.configure(concurrency=60)
    until_started(probe, 60)
