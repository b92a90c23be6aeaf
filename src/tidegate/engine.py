"""The one place that joins policy, store, lock, clock and waiters.

Whoever makes a ticket calls `enter`, waits if the ticket has neither started nor been refused, and then calls
`report` for a refusal or `finish` for a run.
"""

import os
from _thread import LockType, get_ident
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from functools import partial
from math import inf
from random import random
from time import monotonic
from weakref import WeakSet, finalize, proxy

from . import native, waking
from .errors import Overloaded, Reason
from .policy import tally as cells
from .policy.flows import OFFERED, QUEUED, REFUSED, STARTED, Lane, Request, Route
from .policy.scheduler import Scheduler
from .settings import Settings
from .shed_log import Shed, ShedLog
from .snapshot import CHECKPOINT_EVERY, History, Snapshot, class_snapshot
from .stores.choice import check_store, open_store
from .stores.memory import MemoryStore, Worker
from .stores.servers import is_preloading
from .ticket import Ticket

_LONGEST_TENANT = 200
_LOOK_FOR_HANG_UP_EVERY = 0.1


class GateTicket(Request, Ticket):
    """The policy's request and the handler's ticket, in one object because each costs time."""

    engine: "Engine"
    alarm: waking.Alarm | None = None
    deadline_source: str | None = None
    outer: "GateTicket | None" = None  # the ticket that it was made under, of any gate
    _degraded: bool | None = None

    @property
    def degraded(self) -> bool:
        # Decided when first asked, so that a handler which never asks is never counted as cheap.
        if self._degraded is None:
            self._degraded = self.engine.degrade(self)
        return self._degraded

    @property
    def waited(self) -> float:
        return self.started - self.arrived

    def report_overload(self) -> None:
        self.engine.report_overload(self)

    def call_off(self) -> None:
        """Nobody wants the result any more. Work that watches its deadline will stop."""
        self._cut = True
        self.deadline = min(self.deadline, self._clock())

    def ceiling_if_cancellable(self) -> AbstractAsyncContextManager[None]:
        return self.ceiling() if self.route.lane.cancellable else nullcontext()

    def overloaded(self) -> Overloaded:
        return Overloaded(
            self.reason, self.retry_after, class_name=self.route.lane.name, estimated_wait=self.estimated_wait
        )


def tenant_key(tenant: object) -> str | None:
    """A tenant as text of bounded length."""
    if tenant is None:
        return None
    text = str(tenant)
    if len(text) <= _LONGEST_TENANT:
        return text
    from hashlib import blake2b

    return f"{text[:32]}...{blake2b(text.encode(errors='replace'), digest_size=16).hexdigest()}"


class Engine:
    _store: MemoryStore
    _turn: AbstractContextManager[object]

    def __init__(self, name: str, settings: Settings, store: object, on_shed: Callable[[Shed], object] | None) -> None:
        self.name = name
        self.settings, rules = settings.checked()
        self.clock: Callable[[], float] = monotonic
        self.scheduler = Scheduler(rules, random)
        self.log = ShedLog(name, on_shed)
        self._choice = check_store(store)
        self._lock = native.new_lock()
        self._wake = partial(_wake_outbox, self.scheduler, self._lock)
        self._worker = Worker(name, self.scheduler, self._lock, self._wake)
        self._close_store: Callable[[], object] | None = None
        self._start_unopened()
        _engines.add(self)

    def open(self) -> None:
        """Join the other workers. First use does so too."""
        if self._close_store is None and not is_preloading():
            with self._lock:
                if self._close_store is None:
                    if self._pid != os.getpid():  # uwsgi forks without telling Python
                        self.scheduler.start_afresh()
                    self._store = open_store(self._choice, self._worker, self.clock)
                    self._close_store = finalize(self, _close, self._store, os.getpid())
                    self._turn = self._store.turn
            self._store.write_log()

    def lane(self, class_name: str | None) -> Lane:
        """The class of that name. Without a name, `default` if there is one, else the highest."""
        lanes = self.scheduler.pool.lanes
        wanted = "default" if class_name is None else class_name
        for lane in lanes:
            if lane.name == wanted:
                return lane
        if class_name is None:
            return lanes[0]
        for lane in lanes:
            if lane.name.casefold() == str(class_name).strip().casefold():
                return lane
        known = ", ".join(repr(lane.name) for lane in lanes)
        raise ValueError(f"gate {self.name!r} has no class {class_name!r}: use one of {known}")

    def route(self, lane: Lane, name: str) -> Route:
        if name in lane.routes:
            return lane.routes[name]
        with self._lock:
            return lane.route(name)

    def enter(self, ticket: GateTicket, now: float) -> None:
        scheduler = self.scheduler
        ticket.engine = self
        with self._turn:
            if now >= self._checkpoint_at:
                self._checkpoint(now)
            # A run's children in its own class are part of the request that was charged.
            if self.settings.rates and not (ticket.parent and ticket.parent.route.lane is ticket.route.lane):
                self._store.arrive_at_rate(ticket, self.settings.rates.get(ticket.route.lane.name, ()), now)
            else:
                scheduler.arrive(ticket, now)
        if scheduler.outbox:
            self._wake()

    def finish(self, ticket: GateTicket, complete: bool) -> None:
        """End a run. Calling it again does nothing."""
        scheduler = self.scheduler
        with self._turn:
            scheduler.finish(ticket, complete and not ticket._cut, self.clock())
        if scheduler.outbox:
            self._wake()

    def degrade(self, ticket: GateTicket) -> bool:
        with self._turn:
            cheap = ticket.cheap or self.scheduler.degrade(ticket, self.clock())
        self._wake()
        return cheap

    def report_overload(self, ticket: GateTicket) -> None:
        if adaptive := self.scheduler.adaptive:
            with self._turn:
                adaptive.refused(ticket)
            self._wake()

    def abandon(self, ticket: GateTicket) -> None:
        """Withdraw a ticket whose caller has gone, unless its fate is decided."""
        with self._turn:
            self.scheduler.leave(ticket, Reason.ABANDONED, self.clock())
            self.scheduler.outbox.append(ticket)
        self._wake()

    def turn_away(self, ticket: GateTicket, reason: Reason) -> None:
        """Count a ticket as shed in place of entering it."""
        with self._turn:
            self.scheduler.refuse(ticket, reason, self.clock(), retry_after=0.0)
        self._wake()

    async def wait(self, ticket: GateTicket) -> None:
        """Return when the ticket has started or been refused."""
        try:
            alarm = ticket.alarm = waking.async_alarm()
            while (seconds := self._next_sleep(ticket)) is not None:
                await alarm.sleep(seconds)
        except BaseException:
            self._give_up(ticket)
            raise

    def block(self, ticket: GateTicket, caller_left: Callable[[], bool] | None = None) -> None:
        """`wait` for threads and greenlets, which have to ask whether their caller has left."""
        try:
            alarm = ticket.alarm = waking.blocking_alarm()
            while (seconds := self._next_sleep(ticket)) is not None:
                alarm.sleep(min(seconds, _LOOK_FOR_HANG_UP_EVERY) if caller_left else seconds)
                if caller_left and caller_left():
                    self.abandon(ticket)
        except BaseException:
            self._give_up(ticket)
            raise

    def report(self, ticket: GateTicket) -> None:
        """Record a refusal, outside the lock because the user's hook may be slow or use the gate."""
        log, route = self.log, ticket.route
        line = log.wants_line(route.lane.name, ticket.reason)
        if line or log.hook:
            shed = Shed(
                *(ticket.reason, self.name, route.lane.name, route.name, ticket.tenant, ticket.attempt),
                *(self.clock() - ticket.arrived, ticket.deadline_source, ticket.retry_after, ticket.estimated_wait),
            )
            log.write(shed, line=line)

    def count_unmatched(self) -> None:
        self.open()
        with self._lock:
            self.scheduler.pool.lanes[0].tally[cells.UNMATCHED] += 1.0

    def from_anywhere(self, action: Callable[[], object]) -> None:
        """Call `action` from a finalizer or a signal handler, which may have interrupted the lock's holder."""
        if self._lock.locked():
            native.start_thread(action)
        else:
            action()

    def snapshot(self) -> Snapshot:
        scheduler = self.scheduler
        classes = {}
        unmatched = 0
        with self._turn:
            now = self.clock()
            for lane in scheduler.pool.lanes:
                total = self._store.totals(lane)
                unmatched += int(total[cells.UNMATCHED])
                accepting, wait = scheduler.triage.outlook(lane, now)
                classes[lane.name] = class_snapshot(
                    total,
                    self._history.recent(lane.name, total, now),
                    now=now,
                    concurrency=lane.cap,
                    accepting=accepting,
                    estimated_wait=wait,
                    usual_service=max(route.run_times.curve.mean for route in lane.routes.values()),
                )
        self._wake()
        return Snapshot(
            name=self.name,
            scope=self._store.scope,
            store_up=self._store.up,
            concurrency=scheduler.pool.limit,
            running=sum(figures.running for figures in classes.values()),
            waiting=sum(figures.waiting for figures in classes.values()),
            unmatched=unmatched,
            classes=classes,
        )

    def _next_sleep(self, ticket: GateTicket) -> float | None:
        """How long the waiter may sleep, or None if its fate is decided."""
        now = self.clock()
        if ticket.state == OFFERED or now >= ticket.start_by or not self.scheduler.responsive:
            with self._turn:
                self.scheduler.resume(ticket, self.clock())
            self._wake()
        state = ticket.state
        if state >= STARTED:
            return None
        # The keeper decides a claim within its time-outs, and then rings.
        return ticket.start_by - now if state == QUEUED else 0.0 if state == OFFERED else 1.0

    def _give_up(self, ticket: GateTicket) -> None:
        self.abandon(ticket)
        if ticket.state != REFUSED:
            self.finish(ticket, False)
        elif not ticket.optional:
            self.report(ticket)

    def _start_unopened(self) -> None:
        self._store = MemoryStore(self._worker)
        self._turn = _FirstTurn(self)
        self._pid = os.getpid()
        self._close_store = None
        self._history = History()
        self._checkpoint_at = -inf

    def _start_afresh_in_child(self) -> None:
        """A forked child keeps what was learned. Its parent's requests, counts and seat are not its own."""
        self._store.disown()
        self.scheduler.start_afresh()
        self.log.start_afresh()
        self._start_unopened()

    def _checkpoint(self, now: float) -> None:
        self._checkpoint_at = now + CHECKPOINT_EVERY
        self._history.add({lane.name: self._store.totals(lane) for lane in self.scheduler.pool.lanes}, now)


class _FirstTurn:
    """Stands in for the store's turn until the store is open."""

    def __init__(self, engine: Engine) -> None:
        self._engine = proxy(engine)

    def __enter__(self) -> None:
        self._engine.open()
        self._engine._store.turn.__enter__()

    def __exit__(self, *error: object) -> None:
        self._engine._store.turn.__exit__(*error)


def _wake_outbox(scheduler: Scheduler, lock: LockType) -> None:
    if scheduler.outbox:
        with lock:
            decided, scheduler.outbox = scheduler.outbox, []
        for ticket in decided:
            # A waiter without an alarm yet will see its state before it sleeps.
            if isinstance(ticket, GateTicket) and ticket.alarm:
                ticket.alarm.ring()


def _close(store: MemoryStore, pid: int) -> None:
    if pid == os.getpid():
        store.close()


_engines: WeakSet[Engine] = WeakSet()
# Locked across a fork, so that no child starts from half a decision.
_forking: dict[int, list[Engine]] = {}


def _before_fork() -> None:
    engines = _forking[get_ident()] = sorted(_engines, key=id)
    for engine in engines:
        engine._lock.acquire()


def _after_fork(in_child: bool) -> None:
    for engine in _forking.pop(get_ident(), ()):
        if in_child:
            engine._start_afresh_in_child()
        engine._lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=partial(_after_fork, False), after_in_child=partial(_after_fork, True)
    )
