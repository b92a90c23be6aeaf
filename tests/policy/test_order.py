"""Who gets the next slot, and who gives way."""

from tidegate import RequestClass
from tidegate.policy.flows import QUEUED, REFUSED, STARTED

from .rig import Rig, queued, reasons

TWO = [RequestClass("high"), RequestClass("low")]


def test_first_attempts_then_retries_then_the_lower_class():
    rig = Rig(1, classes=TWO)
    rig.arrive("high")
    low, retry, first = rig.arrive("low"), rig.arrive("high", attempt=2), rig.arrive("high")
    assert rig.serve_all() == [first, retry, low]


def test_retries_keep_their_place_when_asked():
    rig = Rig(1, retries_last=False)
    rig.arrive()
    retry, first = rig.arrive(attempt=2), rig.arrive()
    assert rig.serve_all() == [retry, first]


def test_reserved_slots_stay_free_under_a_flood():
    rig = Rig(3, classes=[RequestClass("high", reserved=1), RequestClass("low")])
    flood = rig.burst(50, "low")
    rig.finish(flood[0])
    assert len(rig.having(STARTED)) == 2
    assert rig.arrive("high").state == STARTED


def test_a_low_class_with_a_reserve_does_not_starve():
    rig = Rig(2, classes=[RequestClass("high"), RequestClass("low", reserved=1)])
    rig.burst(10, "high")
    first, second = rig.burst(2, "low")
    rig.finish(first)
    assert second.state == STARTED


def test_a_capped_class_leaves_the_other_slots_to_lower_ones():
    rig = Rig(3, classes=[RequestClass("high", concurrency=1), RequestClass("low")])
    assert queued(rig.burst(3, "high")) == 2
    assert [request.state for request in rig.burst(3, "low")] == [STARTED, STARTED, QUEUED]


def test_the_flow_that_holds_fewest_slots_goes_next():
    rig = Rig(2)
    rig.burst(10, tenant="noisy")
    quiet = rig.arrive(tenant="quiet")
    assert rig.serve_all()[0] is quiet


def test_flows_take_turns_at_a_single_slot():
    rig = Rig(1)
    rig.burst(6, tenant="a")
    rig.now += 1e-3
    rig.burst(3, tenant="b")
    assert "".join(request.tenant for request in rig.serve_all()) == "abababaa"


def test_a_full_queue_gives_up_the_last_waiter_of_the_lowest_class():
    rig = Rig(1, classes=TWO, max_waiting=3)
    _, *low = rig.burst(5, "low")
    assert reasons(low) == ["queue_full"]
    assert rig.arrive("high").state == QUEUED
    assert [request.state for request in low[:3]] == [QUEUED, QUEUED, REFUSED]
    assert low[2].reason == "displaced"


def test_a_full_queue_is_shared_evenly_between_tenants():
    rig = Rig(1, max_waiting=6)
    noisy, other = rig.burst(20, tenant="noisy"), rig.burst(20, tenant="other")
    assert (queued(noisy), queued(other)) == (3, 3)


def test_a_first_attempt_takes_a_retrys_place_in_a_full_queue():
    rig = Rig(1, max_waiting=1)
    rig.arrive()
    retry, first = rig.arrive(attempt=2), rig.arrive()
    assert (retry.reason, first.state) == ("displaced", QUEUED)


def test_higher_work_displaces_at_once_the_waiters_that_it_makes_hopeless():
    rig = Rig(1, classes=TWO, max_wait=10)
    rig.learn(1, "high")
    rig.learn(1, "low")
    low = rig.burst(10, "low")
    assert queued(low) == 9
    rig.burst(5, "high")
    assert set(reasons(low)) == {"displaced"}
    assert [request.state for request in low[1:5] + low[6:]] == [QUEUED] * 4 + [REFUSED] * 4


def test_flows_stay_bounded_however_many_tenants_come():
    rig = Rig(4, max_waiting=50)
    for tenant in range(20_000):
        rig.arrive(tenant=str(tenant))
    assert len(rig.pool.lanes[0].any_route.flows) < 1200
    assert len(rig.having(QUEUED)) == 50
