"""Slots inside slots, and `gate.map`."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from time import sleep

import anyio
import pytest

from tidegate import DeadlineExceeded, Gate, Overloaded, RequestClass, current_ticket

from .apps import admitted
from .test_slots import assert_clean, backends, hold, until_waiting, use


class Leaves:
    """Counts the work in progress."""

    def __init__(self):
        self.inside, self.peak = set(), 0

    @contextmanager
    def working(self):
        self.inside.add(ticket := current_ticket())
        self.peak = max(self.peak, len(self.inside))
        try:
            yield
        finally:
            self.inside.remove(ticket)

    async def double(self, item):
        with self.working():
            await anyio.sleep(0.001 * (item % 3))
        return 2 * item

    def double_sync(self, item):
        with self.working():
            sleep(0.001 * (1 + item % 3))
        return 2 * item


def test_a_nested_slot_inherits_and_borrows():
    gate = Gate(1, classes=[RequestClass("high"), RequestClass("low", rate="1/hour")])
    with gate.slot("low", deadline=50, tenant="t"), gate.slot(deadline=500), gate.slot() as inner:
        assert (admitted(gate), inner._admission.tenant, gate.snapshot().running) == ({"low": 3}, "t", 1)
        assert inner.remaining() <= 50
    assert_clean(gate)


def test_a_slot_of_another_gate_inherits_the_deadline_but_takes_its_own_slot():
    outer, other = Gate(1), Gate(1)
    with outer.slot(deadline=50), other.slot() as ticket, outer.slot(wait=False):
        assert ticket.remaining() <= 50
        assert (outer.snapshot().running, other.snapshot().running) == (1, 1)


def test_a_borrowed_slot_does_not_let_a_class_pass_its_cap():
    gate = Gate(3, classes=[RequestClass("a"), RequestClass("capped", concurrency=1)])
    free = hold(gate, "capped")
    with gate.slot("a"), pytest.raises(Overloaded), gate.slot("capped", wait=False):
        pass
    free()


def test_waiting_children_take_the_parents_slot_in_turn_whatever_the_estimate():
    gate, leaves = Gate(1, classes=[RequestClass("a", service_time=1000)]), Leaves()

    async def child(item):
        async with gate.slot():
            return await leaves.double(item)

    async def main():
        async with gate.slot():
            return await asyncio.gather(*map(child, range(20)))

    assert (asyncio.run(main()), leaves.peak) == ([2 * item for item in range(20)], 1)
    assert_clean(gate)


def test_a_child_that_outlives_its_parent_keeps_the_slot():
    gate = Gate(1)

    async def main():
        inside, leave = asyncio.Event(), asyncio.Event()

        async def child():
            async with gate.slot():
                inside.set()
                await leave.wait()

        async with gate.slot():
            task = asyncio.create_task(child())
            await inside.wait()
        following = asyncio.create_task(use(gate))
        await until_waiting(gate, 1)
        leave.set()
        await asyncio.gather(task, following)

    asyncio.run(main())
    assert_clean(gate)


@backends
def test_orchestrators_that_fill_every_slot_fan_out_three_deep(backend):
    gate, leaves, totals = Gate(4), Leaves(), []

    async def tree(depth):
        mapped = await (gate.map(tree, [depth - 1] * 3) if depth > 1 else gate.map(leaves.double, [1] * 3))
        return sum(mapped.results)

    async def orchestrator():
        async with gate.slot():
            await anyio.sleep(0)
            totals.append(await tree(3))

    async def main():
        async with anyio.create_task_group() as tasks:
            for _ in range(8):
                tasks.start_soon(orchestrator)

    anyio.run(main, backend=backend)
    assert (totals, leaves.peak) == ([54] * 8, 4)
    assert_clean(gate)


def test_threads_that_fill_every_slot_fan_out_three_deep():
    gate, leaves, all_inside = Gate(4), Leaves(), threading.Barrier(4)

    def tree(depth):
        mapped = gate.map_sync(tree, [depth - 1] * 3) if depth > 1 else gate.map_sync(leaves.double_sync, [1] * 3)
        return sum(mapped.results)

    def orchestrator(_):
        with gate.slot():
            all_inside.wait()
            return tree(3)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(orchestrator, range(4))) == [54] * 4
    assert 1 < leaves.peak <= 4
    assert_clean(gate)


@pytest.mark.parametrize(("taken", "max_width", "width"), [(0, None, 8), (5, None, 3), (0, 2, 2)])
def test_a_map_is_as_wide_as_the_spare_slots_and_keeps_no_more_tasks(taken, max_width, width):
    gate, tasks = Gate(8), []
    frees = [hold(gate) for _ in range(taken)]

    async def work(item):
        tasks.append(len(asyncio.all_tasks()) - 1)
        await asyncio.sleep(0)
        return item

    mapped = asyncio.run(gate.map(work, iter(range(10_000)), max_width=max_width))
    assert (mapped.results, mapped.shed, max(tasks)) == (list(range(10_000)), [], width)
    assert not any(gate.estimate().shed.values())
    for free in frees:
        free()


def test_shed_children_are_reported():
    records = []
    gate = Gate(1, on_shed=records.append)

    async def work(item):
        if item == "refused":
            raise Overloaded
        if item == "last":
            parent._admission.call_off()
        return item.upper()

    async def main():
        nonlocal parent
        async with gate.slot() as parent:
            return await gate.map(work, ["first", "refused", "last", "late"])

    parent = None
    mapped = asyncio.run(main())
    assert (mapped.results, mapped.done) == (["FIRST", "LAST"], ["first", "last"])
    assert [(each.index, each.item, each.error.reason) for each in mapped.shed] == [
        (1, "refused", "queue_full"),
        (3, "late", "expired"),
    ]
    assert [record.reason for record in records] == ["expired"]


@backends
@pytest.mark.parametrize("end", ["a child fails", "the parent is cancelled", "the items fail"])
def test_a_map_that_ends_early_leaves_no_child_running(backend, end):
    gate, leaves = Gate(4), Leaves()

    def items():
        yield from range(3)
        if end == "the items fail":
            raise KeyError
        yield from range(3, 100)

    async def main():
        async def work(item):
            with leaves.working():
                if item == 3:
                    scope.cancel() if end == "the parent is cancelled" else {}[item]
                await anyio.sleep_forever()

        with anyio.CancelScope() as scope:
            await gate.map(work, items())
        raise KeyError

    with pytest.raises(KeyError):
        anyio.run(main, backend=backend)
    assert not leaves.inside
    assert_clean(gate)


def test_a_failed_thread_ends_the_others_time_and_waits_for_them():
    gate, leaves, all_inside = Gate(3), Leaves(), threading.Barrier(3)

    def work(item):
        with leaves.working():
            all_inside.wait()
            if item == 2:
                raise KeyError
            while current_ticket().remaining() != 0:
                sleep(0.001)

    with pytest.raises(KeyError):
        gate.map_sync(work, range(3))
    assert not leaves.inside
    assert_clean(gate)


@backends
def test_a_cancellable_slot_ends_at_its_deadline(backend):
    gate = Gate(1, classes=[RequestClass("a", cancellable=True)])

    async def main():
        async with gate.slot(deadline=0.05):
            await anyio.sleep_forever()

    with pytest.raises(DeadlineExceeded):
        anyio.run(main, backend=backend)
    assert_clean(gate)
