"""Under WSGI, one thread always stays free to say no."""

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
