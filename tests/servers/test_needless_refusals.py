"""What a plain semaphore would answer, the gate answers too."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.servers import until

from .probe import MAIN, on


def teach(probe, seconds, runs=2):
    calls = [probe.send("/login", seconds=seconds, password="right") for _ in range(runs)]
    assert [call.status for call in calls] == [200] * runs
    probe.until_gauges(running=0)


# With 8 threads, most of the burst is in the server's own backlog.
@on(*MAIN, ("gunicorn-gthread", "--threads", 8))
def test_a_burst_of_401s_on_a_route_that_was_slow_is_answered(probe):
    probe.install(2, max_wait=5)
    teach(probe, 2)
    calls = [probe.send("/login", seconds=0.003) for _ in range(40)]
    assert [call.status for call in calls] == [401] * 40


@on(*MAIN)
def test_batches_of_mostly_quick_answers_are_answered(probe):
    probe.install(2, max_wait=2)
    # A batch would need 4 s if all of its requests were as slow as the fifth that log in.
    batch = [{"seconds": 0.4, "password": "right"}, *[{}] * 4] * 4
    for _ in range(3):
        calls = [probe.send("/login", **query) for query in batch]
        assert [call.status for call in calls] == [200, 401, 401, 401, 401] * 4


@on(*MAIN)
def test_a_long_stream_does_not_get_the_other_requests_of_its_route_refused(probe):
    probe.install(2, max_wait=1, routes=["/run"])
    stream = probe.send(seconds=4)
    with ThreadPoolExecutor(10) as callers:
        assert set(callers.map(lambda _: probe.send(seconds=0.02).status, range(100))) == {200}
    assert stream.status == 200
    assert {call.status for call in [probe.send(seconds=0.02) for _ in range(25)]} == {200}


@on(*MAIN)
def test_an_idle_gate_serves_a_burst_after_long_runs_have_ended(probe):
    probe.install(2, max_wait=1, routes=["/run"])
    for _ in range(10):
        assert probe.send(seconds=0.02).status == 200
    holders = [probe.hold("/run") for _ in range(2)]
    assert probe.send().status == probe.send().status == 429
    probe.release()
    assert [call.status for call in holders] == [200, 200]
    probe.until_gauges(running=0)
    assert {call.status for call in [probe.send(seconds=0.02) for _ in range(20)]} == {200}


@on(*MAIN)
def test_needless_and_late_refusals_show_in_the_metrics_and_the_status(probe):
    probe.install(max_wait=1, max_waiting=1, routes=["/run"], options={"status_path": "/status"})
    probe.hold("/run")
    assert probe.send().json["reason"] == "wait_too_long"
    probe.configure(max_wait=600)
    waiter = probe.queue()
    assert probe.send().json["reason"] == "queue_full"
    probe.release()
    assert waiter.status == 200
    until(lambda: probe.send("/status").json["classes"]["default"]["needless_refusals"] == 1)
    assert probe.send("/status").json["classes"]["default"]["late_refusals"] == 1
    metrics = probe.send("/metrics").body.decode()
    for kind in ("needless", "late"):
        assert f'tidegate_{kind}_refusals_total{{class="default",gate="{probe.gate_name}"}} 1.0' in metrics
