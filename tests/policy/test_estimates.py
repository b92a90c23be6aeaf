"""The queue sized in time, and the estimates behind it."""

from random import Random

import pytest

from tidegate import RequestClass
from tidegate._policy.flows import QUEUED, REFUSED, STARTED
from tidegate._policy.rows import write_row
from tidegate._policy.run_times import WINDOW, Distribution

from .rig import Rig, queued, reasons


def learned(concurrency=2, seconds=0.2, max_wait=2):
    rig = Rig(concurrency, max_wait=max_wait)
    rig.learn(seconds)
    return rig


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
@pytest.mark.parametrize("concurrency", [2, 16])
def test_the_queue_holds_what_can_start_in_time_at_any_time_scale(concurrency, scale):
    burst = learned(concurrency, seconds=0.2 * scale, max_wait=2.02 * scale).settled_burst(20 * concurrency)
    assert 9.9 * concurrency <= queued(burst) <= 10 * concurrency
    assert set(reasons(burst)) == {"wait_too_long"}


@pytest.mark.parametrize("runs", [1, 7, 100])
def test_two_slots_and_a_wait_of_two_and_a_half_runs_make_four_places(runs):
    rig = Rig(2, max_wait=5, deadline=120)
    rig.learn(2, times=runs)
    burst = rig.settled_burst(10, deadline=120)
    assert (queued(burst), reasons(burst)) == (4, ["wait_too_long"] * 4)


def test_the_more_run_times_vary_the_more_requests_get_their_chance():
    varied = Rig(2, max_wait=2)
    for _ in range(50):
        varied.learn(0.05, times=1)
        varied.learn(0.35, times=1)
    assert queued(varied.settled_burst(100)) > queued(learned().settled_burst(100)) + 5


@pytest.mark.parametrize("busy_slots", [0, 1])
def test_a_burst_of_quick_answers_on_a_slow_route_is_answered(busy_slots):
    rig = learned(seconds=2, max_wait=5)
    slow = rig.burst(busy_slots)
    burst = rig.burst(200)
    while running := [request for request in rig.having(STARTED) if request not in slow]:
        rig.advance(0.01)
        for request in running:
            rig.finish(request, complete=False)
    assert reasons(burst) == []


def test_once_the_slots_have_stayed_taken_for_a_moment_refusals_come_at_once():
    rig = learned(seconds=20, max_wait=30)
    rig.burst(10)
    rig.advance(0.25)
    assert rig.arrive().reason == "wait_too_long"


def test_an_idle_gate_does_not_judge_by_long_runs_that_have_ended():
    rig = learned()
    long_runs = rig.burst(2)
    rig.advance(600)
    assert REFUSED in {request.state for request in rig.burst(5)}
    for request in long_runs:
        rig.finish(request)
    rig.serve_all()
    rig.advance(5)
    assert reasons(rig.settled_burst(12)) == []


def test_service_time_is_a_guess_that_measurements_replace():
    def waiters_after(runs):
        rig = Rig(1, classes=[RequestClass("a", service_time=15, max_wait=301)])
        rig.learn(30, times=runs)
        return queued(rig.settled_burst(50))

    assert (waiters_after(0), waiters_after(5)) == (20, 10)


def test_without_evidence_only_the_cap_and_the_timers_apply():
    rig = Rig(1, max_wait=2, max_waiting=40)
    burst = rig.burst(50)
    assert reasons(burst) == ["queue_full"] * 9
    rig.advance(2)
    assert reasons(burst[1:41]) == ["wait_too_long"] * 40


def test_a_deadline_that_the_wait_would_eat_is_refused_on_arrival():
    rig = learned(1, seconds=1, max_wait=30)
    rig.burst(3)
    rig.advance(0.1)
    assert rig.arrive(deadline=2.5).reason == "deadline_too_close"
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


def test_an_overload_that_eats_deadlines_shortens_the_queue_until_it_has_passed():
    rig = learned(1, seconds=1, max_wait=30.5)
    assert overload(rig, 3, deadline=60) >= 29
    assert overload(rig, 500, deadline=60) <= 2
    drain(rig)
    assert queued(rig.settled_burst(40, deadline=60)) >= 30


def test_without_deadlines_a_long_queue_wastes_nothing_and_stays_long():
    assert overload(learned(1, seconds=1, max_wait=30.5), 300) >= 29


def test_a_tenant_who_returns_after_an_overload_is_soon_not_degraded():
    rig = learned(1, seconds=1, max_wait=3)
    overload(rig, 20, tenant="noisy")
    drain(rig)
    assert not rig.scheduler.degrade(rig.arrive(tenant="noisy"), rig.now)


def test_spare_slots_that_a_class_may_not_use_do_not_hide_its_overload():
    rig = Rig(8, classes=[RequestClass("a", concurrency=1)], max_wait=30.5)
    rig.learn(1)
    assert overload(rig, 500, deadline=60) <= 2


def test_a_queue_that_is_fed_in_batches_lasts_from_one_to_the_next():
    rig = learned(1, seconds=1, max_wait=30.5)
    for turn in range(1500):
        if turn % 12 == 0:
            rig.burst(100)
        assert rig.having(STARTED)
        overload(rig, 1, arrivals=0)


def test_a_retry_is_refused_early_only_in_a_lasting_overload():
    rig = learned(1, seconds=1, max_wait=30.5)
    rig.settled_burst(40, deadline=60)
    assert (rig.arrive(deadline=60).state, rig.arrive(deadline=60, attempt=2).state) == (REFUSED, QUEUED)
    overload(rig, 100, deadline=60)
    assert rig.burst(40, deadline=60, attempt=2)[-1].state == REFUSED


def test_callers_are_told_to_return_while_their_deadline_still_allows_a_run():
    rig = learned(1, seconds=1, max_wait=5)
    rig.settled_burst(10)
    told = [request.retry_after for request in rig.burst(200, deadline=16)]
    assert (min(told[-100:]), max(told)) == pytest.approx((15 / 1.5, 15), rel=0.03)


def test_slots_that_are_on_their_way_to_other_workers_count_as_capacity():
    first, second = learned(seconds=0.001, max_wait=100), learned(seconds=0.001, max_wait=100)
    holders = first.burst(6)[:2]
    for holder in holders:
        first.pool.release(holder)
    second.scheduler.peers.absorb("first", write_row(first.pool, True, 32, 0.0), 0.0)
    second.now += 1
    assert queued(second.burst(5)) == 5


@pytest.mark.parametrize(
    ("odd_caller", "every"),
    [({"deadline": 0.05}, 1), ({"max_wait": 0}, 1), ({"deadline": 3}, 10)],
    ids=["tiny deadlines", "no patience", "a few tight deadlines"],
)
def test_callers_who_ask_too_much_do_not_get_others_refused(odd_caller, every):
    rig = learned(1, seconds=1, max_wait=30)
    patient = rig.burst(25)
    rig.advance(0.1)
    for turn in range(300):
        if turn % every == 0:
            assert rig.arrive(**odd_caller).state == REFUSED
        rig.advance(1)
        rig.finish(rig.having(STARTED)[0])
        patient.append(rig.arrive())
    assert reasons(patient) == []


def test_in_a_lasting_overload_a_waiter_keeps_more_of_its_deadline():
    def slack(length_of_queue):
        rig, random = Rig(1, max_wait=1000), Random(1)
        for _ in range(200):
            rig.learn(random.lognormvariate(0, 0.5), times=1)
        rig.arrive()
        rig.pool.classes[0].correction.factor = length_of_queue
        return rig.arrive(deadline=30).start_by - rig.now

    assert slack(1) > slack(0.5) + 0.3


def test_a_late_start_is_worth_it_where_short_budgets_give_far_more_answers():
    random = Random(1)
    usual, heavy = (
        Distribution([(random.lognormvariate(0, sigma), True) for _ in range(WINDOW)], 30) for sigma in (0.5, 2)
    )
    assert heavy.needs(30, 0.8) < 1 < min(usual.needs(30, 0.8), heavy.needs(100, 0.8))


def test_refusals_leave_the_estimate_alone():
    rig = learned()
    rig.burst(10)
    before = rig.scheduler.triage.outlook(rig.pool.classes[0], rig.now)
    rig.burst(200, max_wait=0)
    assert rig.scheduler.triage.outlook(rig.pool.classes[0], rig.now) == before


def test_an_hour_long_stream_counts_only_as_long_as_anyone_would_wait():
    rig = learned()
    rig.learn(3600, times=1)
    assert queued(rig.settled_burst(50)) >= 19


def test_quick_failures_count_as_use_of_a_slot_but_not_as_a_chance_to_finish():
    rig = learned(1, seconds=1, max_wait=10)
    rig.learn(0.001, times=80, complete=False)
    assert queued(rig.settled_burst(50)) == 49
    assert rig.arrive(deadline=0.5).reason == "deadline_too_close"


def test_a_stream_that_never_ends_costs_its_own_slot_only():
    rig = Rig(4, max_wait=2)
    rig.arrive()
    rig.learn(0.2)
    rig.advance(3600)
    assert 30 <= queued(rig.settled_burst(100)) <= 40


@pytest.mark.parametrize("warm", [True, False])
def test_stuck_workers_get_new_work_refused_on_arrival(warm):
    rig = learned() if warm else Rig(2, max_wait=2)
    rig.burst(2)
    rig.advance(100)
    burst = rig.burst(10)
    assert queued(burst) <= 2 and set(reasons(burst)) == {"wait_too_long"}


def test_the_estimate_follows_a_recovery_long_before_the_slow_runs_are_forgotten():
    rig = Rig(2, max_wait=2)
    rig.learn(2, times=400)
    rig.learn(0.2, times=60)
    assert queued(rig.settled_burst(50)) >= 14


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
    told = sorted(request.retry_after for request in rig.settled_burst(122) if request.state == REFUSED)
    assert told[0] >= 2
    assert max(sum(start <= each < start + 1 for each in told) for start in told) <= 30


def test_near_the_cap_the_jitter_goes_downward():
    rig = learned(1, seconds=500, max_wait=30)
    told = [request.retry_after for request in rig.settled_burst(101)[2:]]
    assert 40 <= min(told) < 45 and 55 < max(told) <= 60


def test_unfinished_runs_count_as_longer_than_this():
    times = Distribution([(0.5, True), (1.0, True), (2.0, False), (3.0, True), (3.5, False)], 30)
    # Kaplan-Meier by hand: 3/5 are left after 1 s, and half of those after 3 s.
    assert [times.chance(seconds) for seconds in (0.4, 2.5, 3, 9)] == pytest.approx([0, 0.4, 0.7, 0.7])
