"""Who gets the next slot, and who gives way."""

import pytest

from tidegate import RequestClass
from tidegate._policy.flows import QUEUED, REFUSED, STARTED
from tidegate._policy.pending import review
from tidegate._policy.rows import write_row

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


@pytest.mark.parametrize(("waiters", "waited", "first"), [(5, 10, "new"), (5, 20, "old"), (14, 20, "new")])
def test_a_tenant_that_asks_for_more_only_by_chance_is_not_left_to_time_out(waiters, waited, first):
    rig = Rig(2, max_wait=30)
    rig.learn(0.1, times=100)
    rig.burst(2 + waiters, tenant="old")
    rig.now += waited
    rig.burst(3, tenant="new", wake=False)
    assert rig.serve_all()[0].tenant == first


def test_flows_take_turns_at_a_single_slot():
    rig = Rig(1)
    rig.burst(9, tenant="a")
    rig.now += 1e-3
    rig.burst(6, tenant="b")
    assert "".join(request.tenant for request in rig.serve_all()).startswith("abababab")


def test_tenants_with_little_here_keep_their_order_of_arrival():
    rig = Rig(4)
    rig.burst(3, tenant="other")
    rig.arrive(tenant="a")
    first, second = rig.arrive(tenant="a"), rig.arrive(tenant="b")
    rig.finish(rig.requests[0])
    assert (first.state, second.state) == (STARTED, QUEUED)


def two_routes(concurrency, slow_seconds=10):
    rig = Rig(concurrency, max_wait=1000)
    rig.learn(1, route="quick")
    rig.learn(slow_seconds, route="slow")
    return rig


def arrive_in_turn(rig, *routes):
    """A request on each route, from a tenant of its own."""
    requests = []
    for route in routes:
        rig.now += 1e-3
        requests.append(rig.arrive(route=route, tenant=str(rig.now)))
    return requests


@pytest.mark.parametrize(
    ("slow_seconds", "holders", "next_route"),
    [
        (10, "slow slow", "quick"),
        (10, "slow slow quick", "quick"),
        (10, "slow slow quick quick", "slow"),
        (10, "slow", "slow"),
        (0.9, "slow slow", "quick"),
        (0.5, "slow slow", "slow"),
    ],
    ids=["it-holds-more", "as-many", "fewer", "none", "about-as-quick", "the-other-is-slower"],
)
def test_among_equal_flows_a_slow_route_gives_way_while_it_holds_its_share(slow_seconds, holders, next_route):
    rig = two_routes(len(holders.split()), slow_seconds)
    arrive_in_turn(rig, *holders.split(), "slow", "quick")
    assert rig.serve_all()[0].route.name == next_route


def test_a_quick_route_is_not_told_to_wait_for_those_who_give_way():
    rig = two_routes(4)
    arrive_in_turn(rig, *["slow"] * 20)
    (quick,) = arrive_in_turn(rig, "quick")
    assert quick.estimated_wait <= 10


def test_a_slow_route_does_not_give_way_to_a_tenant_who_holds_more():
    rig = two_routes(3)
    arrive_in_turn(rig, "slow", "slow")
    rig.burst(5, route="quick", tenant="noisy")
    (quiet,) = arrive_in_turn(rig, "slow")
    assert rig.serve_all()[0] is quiet


def test_workers_agree_that_a_slow_route_gives_way():
    first, second = two_routes(2), two_routes(2)

    def exchange_rows():
        for reader, writer in ((first, second), (second, first)):
            reader.scheduler.peers.absorb("other", write_row(writer.pool, True, 32, 0.0), 0.0)
            review(reader.scheduler, reader.now)
            reader.wake()

    holder, _, slow = arrive_in_turn(first, "slow", "slow", "slow")
    exchange_rows()
    second.now = first.now
    (quick,) = arrive_in_turn(second, "quick")
    exchange_rows()
    first.now = second.now
    first.finish(holder)
    exchange_rows()
    assert (slow.state, quick.state) == (QUEUED, STARTED)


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
    noisy += rig.burst(20, tenant="noisy")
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
    rig.advance(0.1)
    assert queued(low) == 9
    rig.burst(5, "high")
    assert set(reasons(low)) == {"displaced"}
    assert [request.state for request in low[1:5] + low[6:]] == [QUEUED] * 4 + [REFUSED] * 4


def test_flows_stay_bounded_however_many_tenants_come():
    rig = Rig(4, max_waiting=50)
    for tenant in range(20_000):
        rig.arrive(tenant=str(tenant))
    assert len(rig.pool.classes[0].any_route.flows) < 1200
    assert len(rig.having(QUEUED)) == 50
