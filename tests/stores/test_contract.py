"""What holds on every store, whichever worker a request reaches."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from time import sleep

import pytest

from tests.support.servers import until
from tidegate import RequestClass

TWO = [RequestClass("high"), RequestClass("low")]


def test_any_worker_can_use_every_slot_and_none_can_use_more(workers):
    a, b = workers.start(2, 3)
    runs = [workers.visit(a).runs() for _ in range(3)]
    assert workers.visit(b, wait=False).refused().reason == "queue_full"
    waiter = workers.queue(b)
    runs[0].leave()
    waiter.runs()


def test_a_freed_slot_goes_to_the_highest_class_anywhere(workers):
    a, b = workers.start(2, 1, classes=TWO)
    holder = workers.visit(a, "low").runs()
    low, high = workers.queue(a, "low"), workers.queue(b, "high")
    holder.leave()
    high.runs()
    assert low.ticket is None
    high.leave()
    low.runs()


def test_waiters_start_oldest_first_across_workers(workers):
    gates = workers.start(3, 1)
    visits = [workers.visit(gates[0]).runs()]
    for index in (1, 0, 2, 2, 0, 1):
        visits.append(workers.queue(gates[index]))
        sleep(0.02)  # ages cross the store to within its latency
    for index, visit in enumerate(visits):
        visit.runs()
        assert not any(later.ticket for later in visits[index + 1 :])
        visit.leave()


def test_a_quiet_tenant_overtakes_a_noisy_one_in_another_worker(workers):
    a, b = workers.start(2, 2)
    holders = [workers.visit(a, tenant="noisy").runs() for _ in range(2)]
    noisy, quiet = workers.queue(a, tenant="noisy"), workers.queue(b, tenant="quiet")
    holders[0].leave()
    quiet.runs()
    assert noisy.ticket is None


def test_reserves_and_class_caps_are_shared(workers):
    classes = [RequestClass("high", reserved=1), RequestClass("capped", concurrency=1), RequestClass("low")]
    a, b = workers.start(2, 3, classes=classes)
    workers.visit(a, "capped").runs()
    workers.visit(b, "capped", wait=False).refused()
    workers.visit(a, "low").runs()
    workers.visit(b, "low", wait=False).refused()
    workers.visit(b, "high").runs()


def test_max_waiting_is_shared_and_a_high_arrival_displaces_elsewhere(workers):
    a, b = workers.start(2, 1, classes=TWO, max_waiting=2)
    workers.visit(a, "low").runs()
    first, last = workers.queue(a, "low"), workers.queue(a, "low")
    assert workers.visit(b, "low").refused().reason == "queue_full"
    high = workers.visit(b, "high")
    assert last.refused().reason == "displaced"
    workers.agree_on(waiting=2)
    assert (first.refusal, high.refusal) == (None, None)


def test_an_arrival_displaces_the_waiters_that_it_makes_hopeless_anywhere(workers):
    classes = [RequestClass(name, service_time=100, max_wait=250) for name in ("high", "low")]
    a, b = workers.start(2, 1, classes=classes)
    workers.visit(a, "low").runs()
    first, last = workers.queue(a, "low"), workers.queue(a, "low")
    workers.visit(b, "high")
    assert (last.refused().reason, first.refusal) == ("displaced", None)


def test_a_waiter_that_nobody_overtakes_is_not_displaced(workers):
    a, b = workers.start(2, 1, max_wait=1.5)
    workers.visit(a).runs()
    assert workers.queue(b).refused().reason == "wait_too_long"


def test_the_predicted_wait_counts_every_workers_queue(workers):
    a, b = workers.start(2, 1, classes=[RequestClass("a", service_time=100, max_wait=350)])
    workers.visit(a).runs()
    for gate in (a, b, a):
        workers.queue(gate)
    refusal = workers.visit(b).refused()
    assert (refusal.reason, refusal.estimated_wait) == ("wait_too_long", pytest.approx(400, rel=0.25))


def test_a_new_worker_knows_how_long_runs_take(workers):
    [old] = workers.start(1, 1)
    for _ in range(3):
        with old.slot():
            sleep(0.02)
    [new] = workers.start(1, 1)
    runs = new._engine.request_class(None).any_route.run_times.runs
    until(lambda: len(runs) == 3)
    assert min(seconds for seconds, _ in runs) >= 0.02


def test_a_rate_is_shared(workers):
    a, b = workers.start(2, 5, classes=[RequestClass("a", rate="3/hour")])
    for gate in (a, b, a):
        workers.visit(gate, tenant="t").runs().leave()
    for _ in range(2):
        refusal = workers.visit(b, tenant="t").refused()
        assert refusal.reason == "rate_limited" and 3500 < refusal.retry_after <= 3601
    workers.visit(b, tenant="other").runs()


def test_more_flows_than_a_row_names_are_still_counted(workers):
    a, b = workers.start(2, 50, max_waiting=50)
    for tenant in range(50):
        workers.visit(a, tenant=f"{tenant:0200}").runs()
    waiters = [workers.visit(a, tenant=tenant) for tenant in range(50)]
    workers.agree_on(waiting=50)
    assert workers.counts(b) == (50, 50)
    assert workers.visit(b, tenant="late").refused().reason == "queue_full"
    assert not any(each.refusal for each in waiters)


def test_racing_workers_never_pass_the_limit_and_end_clean(workers):
    gates, inside, peaks = workers.start(4, 3, max_wait=100), set(), []

    def work(index):
        for _ in range(40):
            with gates[index % 4].slot(tenant=index % 3):
                inside.add(index)
                sleep(0.001)
                peaks.append(len(inside))
                inside.remove(index)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
    assert (len(peaks), max(peaks)) == (320, 3)
    for _ in range(3):
        workers.visit(gates[0]).runs()


def test_a_burst_of_quick_work_on_a_slow_route_is_served_by_every_worker(workers):
    gates = workers.start(3, 2, classes=[RequestClass("a", service_time=4, max_wait=10)])
    together = Barrier(30)

    def work(index):
        together.wait()
        with gates[index % 3].slot() as ticket:
            sleep(0.002)
            return ticket.waited

    with ThreadPoolExecutor(30) as threads:
        assert max(threads.map(work, range(30))) < 10
