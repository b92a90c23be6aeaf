"""Observing, changing and draining a gate."""

import asyncio
import json

import pytest
from werkzeug.test import Client

from tests.support.servers import until
from tests.support.slots import Visit
from tidegate import Gate, RequestClass, current_ticket, wsgi

from .test_slots import assert_clean


def waiting(gate, count):
    until(lambda: gate.snapshot().waiting == count)


def would_shed(gate):
    return {reason: count for reason, count in gate.estimate().would_shed.items() if count}


def hello(environ, start_response):
    start_response("200 OK", [])
    ticket = current_ticket()
    return [json.dumps([ticket.remaining(), ticket.degraded, environ.get("HTTP_X_DEADLINE_MS")]).encode()]


def test_an_observing_gate_runs_everything_and_says_what_it_would_have_shed(caplog):
    records = []
    gate = Gate(2, max_waiting=3, enforce=False, on_shed=records.append)
    visits = [Visit(gate).runs() for _ in range(8)]
    figures = gate.estimate()
    assert (figures.running, figures.waiting, figures.admitted, figures.accepting) == (8, 0, 8, True)
    assert (would_shed(gate), sum(figures.shed.values()), figures.rejection_rate) == ({"queue_full": 3}, 0, 3 / 8)
    assert [record.enforced for record in records] == [False] * 3 and "would shed: reason=queue_full" in caplog.text
    for visit in visits:
        visit.leave()
    assert_clean(gate)
    until(gate._observer.engine.is_idle)


def test_an_observing_gate_sees_a_wait_run_out_without_further_traffic():
    gate = Gate(1, classes=[RequestClass("holder"), RequestClass("default", max_wait=0.05)], enforce=False)
    holder = Visit(gate, "holder").runs()
    Visit(gate).runs().leave()
    until(lambda: would_shed(gate) == {"wait_too_long": 1})
    holder.leave()


@pytest.mark.parametrize("header", ["0", "1", "junk"])
def test_an_observing_gate_cuts_nothing_short(header):
    classes = [RequestClass("a", routes=["*"], deadline=1e-9, cancellable=True, service_time=100, rate="1/hour")]
    client = Client(wsgi.GateMiddleware(hello, gate=Gate(1, classes=classes, enforce=False)))
    for _ in range(2):
        assert json.loads(client.get("/", headers={"X-Deadline-Ms": header}).text) == [None, False, header]


def test_enforcing_can_be_switched_on_under_load():
    gate = Gate(1, enforce=False)
    first, second = Visit(gate).runs(), Visit(gate).runs()
    gate.configure(enforce=True)
    waiter = Visit(gate)
    waiting(gate, 1)
    first.leave()
    assert waiter.ticket is None
    second.leave()
    waiter.runs().leave()
    assert_clean(gate)


def test_raising_the_limit_starts_waiters_and_lowering_it_loses_none():
    gate = Gate(1)
    visits = [Visit(gate) for _ in range(5)]
    waiting(gate, 4)
    gate.configure(concurrency=3)
    until(lambda: gate.snapshot().running == 3)
    gate.configure(concurrency=1, max_waiting=0, classes=[RequestClass("new")])
    assert (gate.snapshot().running, gate.snapshot().waiting) == (3, 2)
    assert Visit(gate, "new").refused().reason == "queue_full"
    for visit in visits:
        visit.leave_when_served()
    for visit in visits:
        visit.runs().leave()
    assert_clean(gate)


@pytest.mark.parametrize(("change", "named"), [({"concurrency": 0}, "concurrency"), ({"store": "host://a"}, "store=")])
def test_a_bad_change_changes_nothing(change, named):
    gate = Gate(2)
    with pytest.raises((TypeError, ValueError), match=named):
        gate.configure(max_waiting=0, **change)
    assert gate._engine.scheduler.pool.rules[:2] == (2, 1000)


def test_new_routes_apply_to_the_next_request():
    gate = Gate(1, routes=["/old"], deadline=100)
    client = Client(wsgi.GateMiddleware(hello, gate=gate))
    gate.configure(routes=["/new"])
    assert [json.loads(client.get(path).text)[0] is not None for path in ("/old", "/new")] == [False, True]


def test_draining_answers_waiters_refuses_newcomers_and_lets_runs_finish():
    gate = Gate(1)
    with gate.slot():
        waiter = Visit(gate)
        waiting(gate, 1)
        draining = gate.drain()
        assert waiter.refused().reason == Visit(gate).refused().reason == "draining"
        assert gate.draining and not gate.estimate().accepting and not draining.wait(0)
        assert gate.map_sync(str, [1, 2]).results == ["1", "2"]
    assert draining.wait()


def test_a_drain_can_be_awaited():
    gate = Gate(1)

    async def main():
        holder = Visit(gate).runs()
        asyncio.get_running_loop().call_soon(holder.leave_when_served)
        await gate.drain()

    asyncio.run(main())
    assert_clean(gate)
