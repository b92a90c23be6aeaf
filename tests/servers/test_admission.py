"""Who runs, who waits and who is refused."""

import time

import pytest

from tests.support.servers import until

from .probe import CONCURRENT, MAIN, PROXIED, both_installs, on

TWO_CLASSES = [
    {"name": "chat", "routes": ["/run", "/other"]},
    {"name": "background", "routes": ["/background"]},
]


@on(*MAIN)
def test_a_burst_fills_the_queue_to_max_wait_and_the_rest_hear_at_once(probe, record_property):
    probe.install(2, max_wait=2)
    for _ in range(3):
        assert [call.status for call in [probe.send(seconds=0.2), probe.send(seconds=0.2)]] == [200, 200]
    probe.until_gauges(running=0)
    usual = probe.figures()["services"]["seconds"] / 6

    began = time.monotonic()
    calls = [probe.send(name="burst", held=1) for _ in range(50)]

    def settled():
        refused, snapshot = [call for call in calls if call.answered()], probe.snapshot()
        return snapshot["running"] == 2 and len(refused) + snapshot["waiting"] == 48 and refused

    refused = until(settled)
    # On a busy machine the burst itself outlasts a run, and the gate rightly takes runs to be slower.
    slowest = max(usual, time.monotonic() - began)
    waiting = 48 - len(refused)
    record_property("waiting", waiting)
    assert int(0.7 * 2 * 2 / slowest) <= waiting <= 30
    assert {(call.status, call.json["reason"]) for call in refused} <= {(429, "wait_too_long"), (429, "displaced")}
    probe.release()
    assert {call.status for call in calls} == {200, 429}
    assert probe.peak() == 2


@on(*CONCURRENT)
@both_installs
@pytest.mark.parametrize("status", [429, 503])
def test_a_refusal_says_why_and_when_to_return(probe, install, status):
    probe.install(max_waiting=0, install=install, options={"status_code": status})
    holder = probe.hold()
    call = probe.send()
    assert call.status == status
    assert call.headers["content-type"] == "application/problem+json"
    assert 0 <= int(call.headers["retry-after"]) * 1000 - int(call.headers["retry-after-ms"]) < 1000
    assert (call.json["reason"], call.json["class"]) == ("queue_full", "default")
    assert not holder.answered()


@on(*MAIN)
def test_a_first_attempt_overtakes_a_retry_and_both_overtake_background_work(probe):
    probe.install(classes=TWO_CLASSES)
    probe.hold(name="holder")
    calls = [
        probe.queue("/background", name="background"),
        probe.queue(name="retry", headers={"x-stainless-retry-count": 1}),
        probe.queue(name="first"),
    ]
    probe.release()
    assert [call.status for call in calls] == [200] * 3
    assert probe.names("start") == ["holder", "first", "retry", "background"]


@on(*MAIN)
def test_reserved_slots_stay_free_under_a_background_flood(probe):
    probe.install(3, classes=[{**TWO_CLASSES[0], "reserved": 1}, TWO_CLASSES[1]])
    # More than a threaded server has threads.
    flood = [probe.send("/background", name="flood", held=1) for _ in range(60)]
    until(lambda: sum(call.answered() for call in flood) + probe.snapshot()["waiting"] == 58)
    assert probe.send().status == 200
    assert probe.figures("background")["admitted"] == 2


@on(*MAIN)
def test_with_every_run_stuck_refusals_are_logged_and_memory_stays_flat(probe, record_property):
    def flood(requests):
        call = probe.send()
        for _ in range(requests):
            assert call.status == 429 and call.body
            call = probe.send(over=call)

    probe.install(2, max_waiting=2, name="stuck")
    stuck = [probe.hold("/run"), probe.hold("/run"), probe.queue(), probe.queue()]
    flood(200)
    before = probe.memory_blocks()
    flood(1500)
    growth = probe.memory_blocks() - before
    record_property("blocks", growth)
    assert growth < 750
    assert "reason=queue_full gate='stuck'" in probe.log()
    assert probe.log().count("gate='stuck'") < 200
    assert not any(call.answered() for call in stuck)


@on(*MAIN)
def test_refusals_use_no_quota_and_teach_nothing(probe):
    probe.install(max_waiting=0, classes=[{"name": "default", "routes": ["*"], "rate": "3/hour", "service_time": 300}])
    probe.hold("/run")
    before = probe.figures()["estimated_wait"]
    assert {probe.send(headers={"Connection": "close"}).json["reason"] for _ in range(200)} == {"queue_full"}
    assert probe.figures()["estimated_wait"] == pytest.approx(before, rel=0.1)
    probe.release()
    for _ in range(2):
        probe.until_gauges(running=0)
        assert probe.send().status == 200
    probe.until_gauges(running=0)
    assert probe.send().json["reason"] == "rate_limited"


@on(*CONCURRENT)
def test_no_more_than_concurrency_run_at_once_in_a_race(probe):
    probe.install(3)
    calls = [probe.send(seconds=0.002) for _ in range(50)]
    assert {call.status for call in calls} <= {200, 429}
    assert probe.peak() <= 3
    probe.assert_clean()


@on(*CONCURRENT, *PROXIED)
def test_health_and_metrics_answer_when_slots_and_queue_are_full(probe):
    probe.install(2, max_waiting=35)
    holders = [probe.hold(), probe.hold()]
    flood = [probe.send(held=1) for _ in range(45)]
    until(lambda: sum(call.answered() for call in flood) + probe.snapshot()["waiting"] == 45)
    assert probe.send().status == 429
    assert probe.send("/health").status == 200
    assert f'tidegate_in_flight{{class="default",gate="{probe.gate_name}"}} 2.0' in probe.send("/metrics").body.decode()
    assert not any(holder.answered() for holder in holders)
