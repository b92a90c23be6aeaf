"""`gate.map`: one child for each item, as many at once as there are slots to spare."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Generic, NamedTuple, TypeVar

from . import waking
from .engine import Engine
from .errors import DeadlineExceeded, Overloaded
from .gate_ticket import GateTicket
from .policy.flows import REFUSED, STARTED
from .policy.lanes import Lane
from .slot import child_ticket
from .ticket import CURRENT

Item = TypeVar("Item")
Result = TypeVar("Result")

# Nothing tells a map that others have freed a slot, so it looks this often.
_WIDEN_EVERY = 0.05


class ShedChild(NamedTuple, Generic[Item]):
    index: int  # type: ignore[assignment]
    item: Item
    error: Overloaded | DeadlineExceeded


@dataclass(frozen=True)
class Mapped(Generic[Item, Result]):
    """Every item is in `done` or in `shed`. All three lists are in the items' order."""

    results: list[Result]
    done: list[Item]  # the items of `results`
    shed: list[ShedChild[Item]]  # refused, or ended by `Overloaded` or `DeadlineExceeded`


class _Fanout(Generic[Item, Result]):
    """The books of one map. The first child waits for a slot if it must, and others start only on spare ones."""

    def __init__(self, engine: Engine, lane: Lane | None, max_width: int | None, alarm: waking.Alarm) -> None:
        self._engine = engine
        self._lane = lane
        self._max_width = max_width or engine.settings.concurrency
        self._alarm = alarm
        self._done: dict[int, tuple[Item, Result]] = {}
        self._shed: list[ShedChild[Item]] = []
        self.running: set[GateTicket] = set()

    def ask(self) -> GateTicket | None:
        """A ticket that has entered the gate, or None if the map is as wide as it may be."""
        if len(self.running) >= self._max_width:
            return None
        ticket = child_ticket(self._engine, self._lane, inf, None)
        ticket.optional = bool(self.running)
        self._engine.enter(ticket, ticket.arrived)
        return ticket

    def settles(self, ticket: GateTicket | None, index: int, item: Item) -> bool:
        """Whether the ticket decides the item: it has started, or has been shed."""
        if ticket is None or (ticket.state == REFUSED and ticket.optional):
            return False
        if ticket.state == STARTED:
            self.running.add(ticket)
        else:
            self._engine.report(ticket)
            self._shed.append(ShedChild(index, item, ticket.overloaded()))
        return True

    @contextmanager
    def child(self, ticket: GateTicket, index: int, item: Item) -> Iterator[Callable[[Result], None]]:
        CURRENT.set(ticket)
        try:
            yield lambda result: self._done.__setitem__(index, (item, result))
        except (Overloaded, DeadlineExceeded) as error:
            self._shed.append(ShedChild(index, item, error))
        finally:
            self._engine.finish(ticket, index in self._done)
            self.running.discard(ticket)
            self._alarm.ring()

    def close(self) -> Mapped[Item, Result]:
        # A task that is cancelled before its first step never runs its own clean-up.
        for ticket in list(self.running):
            self._engine.finish(ticket, False)
        done = [self._done[index] for index in sorted(self._done)]
        shed = sorted(self._shed, key=lambda child: child.index)
        return Mapped([result for _, result in done], [item for item, _ in done], shed)


async def map_async(
    engine: Engine,
    work: Callable[[Item], Awaitable[Result]],
    items: Iterable[Item],
    lane: Lane | None,
    max_width: int | None,
) -> Mapped[Item, Result]:
    alarm = waking.async_alarm()
    fanout = _Fanout[Item, Result](engine, lane, max_width, alarm)

    async def run(ticket: GateTicket, index: int, item: Item) -> None:
        with fanout.child(ticket, index, item) as keep:
            async with ticket.ceiling_if_cancellable():
                keep(await work(item))

    try:
        async with waking.task_group() as start:
            for index, item in enumerate(items):
                while True:
                    if (ticket := fanout.ask()) and ticket.state < STARTED:
                        await engine.wait(ticket)
                    if fanout.settles(ticket, index, item):
                        break
                    await alarm.sleep(_WIDEN_EVERY)
                if ticket and ticket.state == STARTED:
                    start(partial(run, ticket, index, item))
    finally:
        mapped = fanout.close()
    return mapped


def map_threads(
    engine: Engine, work: Callable[[Item], Result], items: Iterable[Item], lane: Lane | None, max_width: int | None
) -> Mapped[Item, Result]:
    from concurrent.futures import ThreadPoolExecutor

    alarm = waking.blocking_alarm()
    fanout = _Fanout[Item, Result](engine, lane, max_width, alarm)
    failures: list[BaseException] = []

    def run(ticket: GateTicket, index: int, item: Item) -> None:
        with fanout.child(ticket, index, item) as keep:
            try:
                keep(work(item))
            except (Overloaded, DeadlineExceeded):
                raise
            except BaseException as error:
                failures.append(error)

    threads = ThreadPoolExecutor(max_width or engine.settings.concurrency, "tidegate-map")
    try:
        for index, item in enumerate(items):
            while not failures:
                if (ticket := fanout.ask()) and ticket.state < STARTED:
                    engine.block(ticket)
                if fanout.settles(ticket, index, item):
                    break
                alarm.sleep(_WIDEN_EVERY)
            if failures:
                break
            if ticket and ticket.state == STARTED:
                threads.submit(copy_context().run, run, ticket, index, item)
        while fanout.running and not failures:
            alarm.sleep(60)
    finally:
        # A thread cannot be cancelled. Its time is up, for it to see, and we wait for it.
        for ticket in list(fanout.running):
            ticket.call_off()
        threads.shutdown()
        mapped = fanout.close()
    if failures:
        raise failures[0]
    return mapped
