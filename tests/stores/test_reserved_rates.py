"""A reservation does not wait for the store, and still keeps to its tenant's rate."""

import pytest

from tidegate import Overloaded, RequestClass


def start(workers, count, rate="3/hour"):
    return workers.start(count, 10, classes=[RequestClass("jobs", rate=rate)])


def run_a_job(gate, tenant="ada"):
    with gate.reserve(tenant=tenant):
        pass


def assert_spent(gate):
    with pytest.raises(Overloaded) as refusal:
        gate.reserve(tenant="ada")
    assert (refusal.value.reason, refusal.value.retry_after) == ("rate_limited", pytest.approx(3600, abs=60))


@pytest.mark.parametrize("rate", ["3/hour", "100/day;3/hour"])
def test_a_burst_of_reservations_stops_at_the_rate(workers, rate):
    (gate,) = start(workers, 1, rate)
    places = [gate.reserve(tenant="ada") for _ in range(3)]
    assert_spent(gate)
    for place in places:
        with place:
            assert_spent(gate)
    run_a_job(gate, "cy")


def test_a_worker_counts_the_jobs_that_others_have_accepted(workers):
    a, b = start(workers, 2)
    for gate in (a, a, b):
        run_a_job(gate)
    assert_spent(b)


def test_requests_that_have_spent_the_rate_leave_none_for_a_reservation(workers):
    (gate,) = start(workers, 1)
    for _ in range(3):
        workers.visit(gate, tenant="ada").runs().leave()
    assert_spent(gate)
