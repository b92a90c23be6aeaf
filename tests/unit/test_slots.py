"""`gate.slot()` and its ticket, across threads and event loops."""

import asyncio
import contextvars
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from prometheus_client import REGISTRY

from tidegate import DeadlineExceeded, Gate, Overloaded, RequestClass, current_ticket

backends = pytest.mark.parametrize("backend", ["asyncio", "trio"])


async def until_waiting(gate, count):
    while gate.snapshot().waiting != count:
        await anyio.sleep(0)


async def use(gate, *args, **options):
    async with gate.slot(*args, **options) as ticket:
        return ticket


def assert_clean(gate):
    snapshot = gate.snapshot()
    assert (snapshot.running, snapshot.waiting, gate._engine.scheduler.pool.held) == (0, 0, 0)


def hold(gate, *args, **options):
    """A slot that is held outside the caller's context, and the function that frees it."""
    context, slot = contextvars.Context(), gate.slot(*args, **options)
    context.run(slot.__enter__)
    return lambda: context.run(slot.__exit__, None, None, None)


def test_outside_a_slot_the_ticket_has_no_deadline():
    ticket = current_ticket()
    with ticket.ceiling():
        assert (ticket.remaining(), ticket.headers(), ticket.degraded, ticket.waited) == (None, {}, False, 0)


def test_the_shorter_of_the_classs_and_the_callers_deadline_counts():
    gate = Gate(1, deadline=100)
    for asked, most in ((None, 100), (500, 100), (50, 50)):
        with gate.slot(deadline=asked) as ticket:
            assert current_ticket() is ticket
            assert most - 10 < ticket.remaining() <= most
            assert (most - 10) * 1000 < int(ticket.headers()["X-Deadline-Ms"]) <= most * 1000
    assert current_ticket().remaining() is None


def test_expired_work_is_not_run():
    with pytest.raises(Overloaded, match="expired"), Gate(1).slot(deadline=-0.5):
        pass


@backends
def test_a_ceiling_cancels_its_block(backend):
    gate = Gate(1)

    async def main():
        async with gate.slot(deadline=60.05) as ticket, ticket.ceiling(margin=60):
            await anyio.sleep_forever()

    with pytest.raises(DeadlineExceeded):
        anyio.run(main, backend=backend)
    assert_clean(gate)


@backends
def test_a_ceiling_leaves_other_timeouts_alone(backend):
    async def main():
        async with Gate(1).slot(deadline=60) as ticket, ticket.ceiling():
            raise TimeoutError

    with pytest.raises(TimeoutError):
        anyio.run(main, backend=backend)


def test_a_plain_ceiling_checks_on_entry():
    with Gate(1).slot(deadline=5) as ticket, pytest.raises(DeadlineExceeded), ticket.ceiling(margin=6):
        pass


@pytest.mark.parametrize("form", ["thread", "asyncio", "trio"])
def test_a_waiter_leaves_on_time_without_further_traffic(form):
    gate = Gate(1, classes=[RequestClass("holder"), RequestClass("waiter", max_wait=0.05)])
    free = hold(gate, "holder")
    with pytest.raises(Overloaded, match="wait_too_long"):
        gate.slot("waiter").__enter__() if form == "thread" else anyio.run(use, gate, "waiter", backend=form)
    free()
    assert_clean(gate)


@pytest.mark.parametrize("cancel_first", [True, False])
def test_cancelling_the_next_owner_of_a_freed_slot_loses_no_wake_up(cancel_first):
    gate = Gate(1)

    async def main():
        free = hold(gate)
        second, third = asyncio.create_task(use(gate)), asyncio.create_task(use(gate))
        await until_waiting(gate, 2)
        for step in (second.cancel, free) if cancel_first else (free, second.cancel):
            step()
        await third

    asyncio.run(main())
    assert gate.snapshot().classes["default"].shed["abandoned"] == 1
    assert_clean(gate)


def test_one_gate_serves_loops_one_after_another():
    gate = Gate(1)

    async def main():
        free = hold(gate)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(use, gate)
            await until_waiting(gate, 1)
            free()

    for backend in ("asyncio", "trio", "asyncio"):
        anyio.run(main, backend=backend)
    assert gate.snapshot().classes["default"].admitted == 6


def test_threads_and_loops_racing_never_pass_the_limit():
    gate, inside, peaks = Gate(3, max_wait=100), set(), []

    def visit():
        inside.add(threading.get_ident())
        threading.Event().wait(0.0002)
        peaks.append(len(inside))
        inside.remove(threading.get_ident())

    async def visit_async():
        for _ in range(30):
            async with gate.slot():
                visit()

    def work(index):
        if index % 3:
            return anyio.run(visit_async, backend=("asyncio", "trio")[index % 2])
        for _ in range(30):
            with gate.slot():
                visit()

    with ThreadPoolExecutor(50) as threads:
        list(threads.map(work, range(50)))
    assert (len(peaks), max(peaks)) == (1500, 3)
    assert_clean(gate)


def test_a_plain_with_never_blocks_an_event_loop():
    gate = Gate(1, max_wait=1000)

    async def main():
        with pytest.raises(Overloaded, match="queue_full"), gate.slot():
            pass

    free = hold(gate)
    asyncio.run(main())
    free()


def test_a_rate_is_per_tenant_and_not_charged_for_refusals():
    gate = Gate(1, classes=[RequestClass("a", rate="2/hour")])
    free = hold(gate, tenant="other")
    for _ in range(200):
        with pytest.raises(Overloaded, match="queue_full"), gate.slot(tenant="t", wait=False):
            pass
    free()
    hold(gate, tenant="t")()
    hold(gate, tenant="t")()
    with pytest.raises(Overloaded, match="rate_limited") as refusal:
        hold(gate, tenant="t")
    assert 3500 < refusal.value.retry_after <= 3600
    hold(gate, tenant="other")()


def test_every_shed_reaches_the_hook_and_the_log_sums_up_a_flood(caplog):
    records = []
    gate = Gate(1, on_shed=records.append, name="flooded")
    free = hold(gate)
    for _ in range(100):
        with pytest.raises(Overloaded), gate.slot(tenant="a\nb", wait=False):
            pass
    free()
    gate._log.sum_up()
    lines = [line for line in caplog.messages if "flooded" in line]
    assert [(record.reason, record.tenant) for record in records] == [("queue_full", "a\nb")] * 100
    assert len(lines) == 21 and lines[-1].startswith("80 more not logged")
    assert "tenant='a\\nb'" in lines[0]


def test_a_hook_that_raises_costs_no_slot(caplog):
    gate = Gate(1, on_shed=lambda shed: 1 / 0)
    free = hold(gate)
    with pytest.raises(Overloaded), gate.slot(wait=False):
        pass
    free()
    assert ("tidegate", logging.ERROR, "on_shed failed") in caplog.record_tuples
    assert_clean(gate)


def test_a_newer_gate_of_the_same_name_has_the_plain_label():
    gates = [Gate(3, name="twice"), Gate(5, name="twice")]
    hold(gates[0])()
    labels = {"gate": "twice", "class": "default"}
    assert REGISTRY.get_sample_value("tidegate_concurrency", labels) == 5
    assert REGISTRY.get_sample_value("tidegate_admitted_total", labels) == 0
