"""The queue sized in time, and the estimates behind it."""

from math import inf
from random import Random

import pytest

from tidegate import RequestClass
from tidegate.policy.flows import QUEUED, REFUSED, STARTED
from tidegate.policy.rows import write_row
from tidegate.policy.run_times import RunTimes

from .rig import Rig, queued, reasons


def learned(concurrency=2, seconds=0.2, max_wait=2):
    rig = Rig(concurrency, max_wait=max_wait)
    rig.learn(seconds)
    return rig


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_the_queue_holds_what_can_start_in_time_at_any_time_scale(scale):
    burst = learned(seconds=0.2 * scale, max_wait=2.01 * scale).burst(50)
    assert queued(burst) == 20
    assert reasons(burst) == ["wait_too_long"] * 28


def test_service_time_is_a_guess_that_measurements_replace():
    def waiters_after(runs):
        rig = Rig(1, classes=[RequestClass("a", service_time=15, max_wait=301)])
        rig.learn(30, times=runs)
        return queued(rig.burst(50))

    assert (waiters_after(0), waiters_after(5)) == (20, 10)


def test_without_evidence_only_the_cap_and_the_timers_apply():
    rig = Rig(1, max_wait=2, max_waiting=40)
    burst = rig.burst(50)
    assert reasons(burst) == ["queue_full"] * 9
    rig.advance(2)
    assert reasons(burst[1:41]) == ["wait_too_long"] * 40


def test_a_deadline_that_the_wait_would_eat_is_refused_at_the_door():
    rig = learned(1, seconds=1, max_wait=30)
    rig.burst(3)
    assert rig.arrive(deadline=3.5).reason == "deadline_too_close"
    assert rig.arrive(deadline=4.5).state == QUEUED


def test_a_waiter_leaves_when_too_little_of_its_deadline_is_left():
    rig = learned(1, seconds=1, max_wait=30)
    rig.arrive()
    waiter = rig.arrive(deadline=5)
    rig.advance(3.9)
    assert waiter.state == QUEUED
    rig.advance(0.2)
    assert waiter.reason == "expired"


def overload(rig, rounds, arrivals=40, **fields):
    """Offer more than can be served before each finish, and give the queue's length at the end."""
    for _ in range(rounds):
        rig.burst(arrivals, **fields)
        length = len(rig.having(QUEUED))
        rig.advance(1)
        rig.finish(rig.having(STARTED)[0])
        rig.requests = rig.having(QUEUED) + rig.having(STARTED)
    return length


def drain(rig):
    while rig.having(STARTED):
        rig.advance(1)
        rig.finish(rig.having(STARTED)[0])


def test_a_standing_overload_shortens_the_queue_until_it_has_passed():
    rig = learned(1, seconds=1, max_wait=30.5)
    assert overload(rig, 3) == 30
    assert overload(rig, 500) == 1
    drain(rig)
    assert overload(rig, 1) == 30


@pytest.mark.parametrize(("arrivals", "length"), [(2, 6), (3, 3), (4, 2)])
def test_the_harder_the_overload_the_shorter_the_queue(arrivals, length):
    assert overload(learned(1, seconds=1, max_wait=30.5), 1000, arrivals) == length


@pytest.mark.parametrize("concurrency", [2, 8])
def test_spare_slots_end_an_overload_though_a_long_run_goes_on(concurrency):
    rig = learned(concurrency, seconds=1, max_wait=30)
    rig.arrive().flow.strain = 4
    rig.learn(1, times=15)
    rig.burst(concurrency - 1)
    assert queued(rig.burst(10, attempt=2)) == 10


@pytest.mark.parametrize(("others", "is_kept"), [("abcdefg", True), ("aaaaaaa", False)], ids=["many", "one"])
def test_strain_outlasts_an_idle_moment_only_among_many_flows(others, is_kept):
    rig = learned(8, seconds=1)
    for tenant in others:
        rig.arrive(tenant=tenant)
    request = rig.arrive(tenant="strained")
    request.flow.strain = 1
    rig.finish(request)
    assert request.flow.is_overloaded() is is_kept


def test_a_tenant_who_returns_after_an_overload_is_not_degraded():
    rig = learned(8, seconds=1)
    rig.arrive(tenant="other")
    request = rig.arrive(tenant="strained")
    request.flow.strain = 4
    rig.finish(request)
    request.flow.note_loss()
    assert not rig.scheduler.degrade(rig.arrive(tenant="strained"), rig.now)


def test_spare_slots_that_a_class_may_not_use_do_not_hide_its_overload():
    rig = Rig(8, classes=[RequestClass("a", concurrency=1)], max_wait=30.5)
    rig.learn(1)
    overload(rig, 100)
    assert rig.arrive().flow.is_overloaded()


def test_a_queue_that_is_fed_in_batches_lasts_from_one_to_the_next():
    rig = learned(1, seconds=1, max_wait=30.5)
    for turn in range(1500):
        if turn % 12 == 0:
            rig.burst(100)
        assert rig.having(STARTED)
        overload(rig, 1, arrivals=0)


def test_strain_passes_to_other_workers_in_a_row():
    first, second = (learned(1, seconds=1, max_wait=30.5) for _ in range(2))
    overload(first, 500)
    second.scheduler.peers.absorb("first", write_row(first.pool, True, 32))
    assert second.arrive().flow.strain == first.arrive().flow.strain > 3


def test_refused_retries_do_not_make_an_overload():
    assert overload(learned(1, seconds=1, max_wait=30.5), 100, attempt=2) == 30


def test_under_a_standing_overload_a_retry_does_not_queue():
    rig = learned(1, seconds=1, max_wait=30)
    flow = rig.arrive().flow
    assert rig.arrive(attempt=2).state == QUEUED
    flow.strain = 1
    assert (rig.arrive(attempt=2).state, rig.arrive().state) == (REFUSED, QUEUED)


@pytest.mark.parametrize(("deadline", "affordable"), [(inf, 30), (16, 15)])
def test_under_a_standing_overload_callers_stay_away_for_as_long_as_they_could_have_waited(deadline, affordable):
    rig = learned(1, seconds=1, max_wait=30)
    overload(rig, 400, arrivals=3)
    told = [request.retry_after for request in rig.burst(200, deadline=deadline) if request.state == REFUSED]
    assert (min(told), max(told)) == pytest.approx((affordable / 1.5, affordable), rel=0.02)


def test_promises_do_not_outlive_the_callers_of_an_overload():
    rig = learned(1, seconds=1, max_wait=3.1)
    overload(rig, 100)
    drain(rig)
    rig.advance(1)
    assert rig.burst(5)[-1].retry_after <= 4 * 1.5


@pytest.mark.parametrize(
    ("odd_caller", "every"),
    [({"deadline": 0.05}, 1), ({"patience": 0}, 1), ({"deadline": 3}, 10)],
    ids=["tiny deadlines", "no patience", "a few tight deadlines"],
)
def test_callers_who_ask_too_much_do_not_get_others_refused(odd_caller, every):
    rig = learned(1, seconds=1, max_wait=30)
    patient = rig.burst(25)
    for turn in range(300):
        if turn % every == 0:
            assert rig.arrive(**odd_caller).state == REFUSED
        rig.advance(1)
        rig.finish(rig.having(STARTED)[0])
        patient.append(rig.arrive())
    assert reasons(patient) == []


def test_strain_never_refuses_a_wait_that_is_nothing_to_the_caller():
    rig = learned(1, seconds=0.003, max_wait=600)
    rig.arrive().flow.strain = 1
    assert queued(rig.burst(100)) == 100


def test_a_strained_flow_keeps_more_of_its_deadline():
    def slack(strain):
        rig, random = Rig(1, max_wait=1000), Random(1)
        for _ in range(200):
            rig.learn(random.lognormvariate(0, 1), times=1)
        rig.arrive().flow.strain = strain
        return rig.arrive(deadline=30).start_by - rig.now

    assert slack(0) > slack(1) + 1


def test_refusals_leave_the_estimate_alone():
    rig = learned()
    rig.burst(10)
    before = rig.scheduler.triage.outlook(rig.pool.lanes[0], rig.now)
    rig.burst(200, patience=0)
    assert rig.scheduler.triage.outlook(rig.pool.lanes[0], rig.now) == before


@pytest.mark.parametrize(
    "poison",
    [
        {"seconds": 3600, "times": 1},
        {"seconds": 0.05, "times": 1000, "complete": False, "deadline": 0.05},
        {"seconds": 0.001, "times": 1000, "complete": False},
    ],
    ids=["an hour-long stream", "tiny deadlines", "quick failures"],
)
def test_odd_runs_do_not_bend_the_estimate(poison):
    rig = learned()
    rig.learn(**poison)
    assert queued(rig.burst(50)) in (19, 20)


def test_a_stream_that_never_ends_costs_its_own_slot_only():
    rig = Rig(4, max_wait=2)
    rig.arrive()
    rig.learn(0.2)
    rig.advance(3600)
    assert 27 <= queued(rig.burst(100)) <= 30


@pytest.mark.parametrize("warm", [True, False])
def test_stuck_workers_get_new_work_refused_at_the_door(warm):
    rig = learned() if warm else Rig(2, max_wait=2)
    rig.burst(2)
    rig.advance(10)
    assert reasons(rig.burst(5)) == ["wait_too_long"] * 5


def test_the_estimate_follows_a_change_of_pace_within_a_few_runs():
    rig = Rig(2, max_wait=2.01)
    rig.learn(0.2, times=250)
    rig.learn(0.8, times=20)
    assert queued(rig.burst(50)) == 5


def test_a_stalled_route_is_not_locked_out_once_it_recovers():
    rig = Rig(2, classes=[RequestClass("a"), RequestClass("b")], max_wait=5)
    rig.learn(600, "a")
    rig.learn(1, "b")
    others = rig.burst(4, "b")
    probe, second = rig.burst(2, "a", deadline=10)
    assert (probe.state, second.state) == (QUEUED, REFUSED)
    rig.advance(1)
    rig.finish(others[0])
    assert probe.state == STARTED


def test_refused_callers_are_spread_out_behind_the_backlog():
    rig = learned()
    told = sorted(request.retry_after for request in rig.burst(122) if request.state == REFUSED)
    assert told[0] >= 2
    assert max(sum(start <= each < start + 1 for each in told) for start in told) <= 30


def test_near_the_cap_the_jitter_goes_downward():
    rig = learned(1, seconds=500, max_wait=30)
    told = [request.retry_after for request in rig.burst(101)[1:]]
    assert 40 <= min(told) < 45 and 55 < max(told) <= 60


def test_unfinished_runs_count_as_longer_than_this():
    times = RunTimes()
    times.runs.extend([(0.5, True), (1.0, True), (2.0, False), (3.0, True)])
    times.refit([3.5], None)
    # Kaplan-Meier by hand: 3/5 are left after 1 s, and half of those after 3 s.
    assert [times.curve.chance(seconds) for seconds in (0.4, 2.5, 3, 9)] == pytest.approx([0, 0.4, 0.7, 0.7])
