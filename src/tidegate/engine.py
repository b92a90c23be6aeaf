"""The one place that joins policy, store, lock, clock and waiters.

Whoever makes a ticket calls `enter`, waits if the ticket has neither started nor been refused, and then calls
`report` for a refusal or `finish` for a run.
"""

import os
from _thread import LockType
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from math import inf
from random import random
from time import monotonic
from weakref import finalize, proxy, ref

from . import forks, native, waking
from .errors import Reason
from .gate_ticket import GateTicket
from .observer import Observer
from .policy import tally as cells
from .policy.flows import NEW, OFFERED, QUEUED, REFUSED, STARTED, Route
from .policy.lanes import Lane
from .policy.scheduler import Scheduler
from .settings import Settings
from .shed_log import Shed, ShedLog
from .snapshot import CHECKPOINT_EVERY, History, Snapshot, class_snapshot
from .stores.choice import Choice, open_store
from .stores.memory import MemoryStore, Worker
from .stores.servers import is_preloading

_LOOK_FOR_HANG_UP_EVERY = 0.1


class Engine:
    store: MemoryStore
    turn: AbstractContextManager[object]

    def __init__(self, name: str, settings: Settings, choice: Choice, on_shed: Callable[[Shed], object] | None) -> None:
        self.name = name
        self.settings, rules = settings.checked()
        self.clock: Callable[[], float] = monotonic
        self.scheduler = Scheduler(rules, random)
        self.log = ShedLog(name, on_shed)
        self.lock = native.new_lock()
        self.wake = partial(_wake_outbox, self.scheduler, self.lock)
        self.draining = self.closed = False
        self.hooks: tuple[Callable[[GateTicket], None], ...] = ()  # tests change tickets at the door
        self.upkeep: Callable[[], None] = lambda: None  # a shared store's keeper calls this often
        self._choice = choice
        self._observer: Observer | None = None
        self._worker = Worker(name, self.scheduler, self.lock, self.wake, partial(_upkeep, ref(self)))
        self._close_store: Callable[[], object] | None = None
        self._start_unopened()
        self._follow_modes()
        forks.watched.add(self)

    def open(self) -> None:
        """Join the other workers. First use does so too."""
        if self._close_store is None and not is_preloading():
            with self.lock:
                if self._close_store is None:
                    if self._pid != os.getpid():  # uwsgi forks without telling Python
                        self.scheduler.start_afresh()
                    weak = proxy(self)
                    self.store = open_store(self._choice, self._worker, lambda: weak.clock())
                    self._close_store = finalize(self, _close, self.store, os.getpid())
                    self.turn = self.store.turn
            self.store.write_log()

    def configure(self, settings: Settings) -> None:
        settings, rules = settings.checked()
        with self.turn:
            self.scheduler.configure(rules, self.clock())
            self.store.follow_settings()
            self.settings = settings
        self._follow_modes()
        self.wake()

    def drain(self) -> None:
        """Safe in a signal handler."""
        self.draining = self.closed = self._unusual = True
        self.from_anywhere(self._answer_waiters)

    def set_hooks(self, hooks: tuple[Callable[[GateTicket], None], ...]) -> None:
        self.hooks = hooks
        self._follow_modes()

    def is_idle(self) -> bool:
        """Whether this worker has no run and no waiter."""
        pool, peers = self.scheduler.pool, self.scheduler.peers
        with self.lock:
            return pool.held == peers.held and pool.waiting == peers.waiting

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
        with self.lock:
            return lane.route(name)

    def enter(self, ticket: GateTicket, now: float) -> None:
        scheduler = self.scheduler
        ticket.engine = self
        if self._unusual and not self.settings.enforce and self._observer:
            self._observer.arrive(ticket, now)
        with self.turn:
            if now >= self._checkpoint_at:
                self._checkpoint(now)
            if self._unusual:
                self._arrive_unusually(ticket, now)
            else:
                scheduler.arrive(ticket, now)
        if scheduler.outbox:
            self.wake()

    def finish(self, ticket: GateTicket, complete: bool) -> None:
        """End a run. Calling it again does nothing."""
        scheduler = self.scheduler
        complete = complete and not ticket._cut
        with self.turn:
            scheduler.finish(ticket, complete, self.clock())
        if scheduler.outbox:
            self.wake()
        if self._observer is not None:
            self._observer.finish(ticket, complete, self.clock())

    def degrade(self, ticket: GateTicket) -> bool:
        with self.turn:
            cheap = ticket.cheap or (self.settings.enforce and self.scheduler.degrade(ticket, self.clock()))
        self.wake()
        return cheap

    def report_overload(self, ticket: GateTicket) -> None:
        if self._observer and ticket.shadow:
            self._observer.engine.report_overload(ticket.shadow)
        elif adaptive := self.scheduler.adaptive:
            with self.turn:
                adaptive.refused(ticket)
            self.wake()

    def abandon(self, ticket: GateTicket) -> None:
        """Withdraw a ticket whose caller has gone, unless its fate is decided."""
        with self.turn:
            self.scheduler.leave(ticket, Reason.ABANDONED, self.clock())
            self.scheduler.outbox.append(ticket)
        self.wake()

    def turn_away(self, ticket: GateTicket, reason: Reason) -> None:
        """Count a ticket as shed in place of entering it."""
        with self.turn:
            self.scheduler.refuse(ticket, reason, self.clock(), retry_after=0.0)
        self.wake()

    async def wait(self, ticket: GateTicket, on_queued: Callable[[], object] | None = None) -> None:
        """Return when the ticket has started or been refused. One that only waits for the store is not queued."""
        try:
            alarm = ticket.alarm = waking.async_alarm()
            while (seconds := self.next_sleep(ticket)) is not None:
                if on_queued and ticket.state == QUEUED:
                    on_queued()
                await alarm.sleep(seconds)
        except BaseException:
            self._give_up(ticket)
            raise

    def block(self, ticket: GateTicket, caller_left: Callable[[], bool] | None = None) -> None:
        """`wait` for threads and greenlets, which have to ask whether their caller has left."""
        try:
            alarm = ticket.alarm = waking.blocking_alarm()
            while (seconds := self.next_sleep(ticket)) is not None:
                alarm.sleep(min(seconds, _LOOK_FOR_HANG_UP_EVERY) if caller_left else seconds)
                if caller_left and caller_left():
                    self.abandon(ticket)
        except BaseException:
            self._give_up(ticket)
            raise

    def report(self, ticket: GateTicket, *, enforced: bool = True) -> None:
        """Record a refusal, outside the lock because the user's hook may be slow or use the gate."""
        log, route = self.log, ticket.route
        line = log.wants_line(route.lane.name, ticket.reason)
        if line or log.hook:
            shed = Shed(
                *(ticket.reason, self.name, route.lane.name, route.name, ticket.tenant, ticket.attempt),
                *(self.clock() - ticket.arrived, ticket.deadline_source, ticket.retry_after, ticket.estimated_wait),
                enforced,
            )
            log.write(shed, line=line)

    def keep_history(self) -> None:
        """A worker that gets no requests must still be able to tell the server's last minute."""
        if (now := self.clock()) >= self._checkpoint_at:
            with self.lock:
                self._checkpoint(now)

    def count_unmatched(self) -> None:
        self.open()
        with self.lock:
            self.scheduler.pool.lanes[0].tally[cells.UNMATCHED] += 1.0

    def from_anywhere(self, action: Callable[[], object]) -> None:
        """Call `action` from a finalizer or a signal handler, which may have interrupted the lock's holder."""
        if self.lock.locked():
            native.start_thread(action)
        else:
            action()

    def snapshot(self) -> Snapshot:
        scheduler = self.scheduler
        enforce = self.settings.enforce
        classes = {}
        unmatched = 0
        with self.turn:
            now = self.clock()
            for lane in scheduler.pool.lanes:
                total = self.store.totals(lane)
                unmatched += int(total[cells.UNMATCHED])
                accepting, wait = scheduler.triage.outlook(lane, now)
                classes[lane.name] = class_snapshot(
                    total,
                    self._history.recent(lane.name, total, now),
                    now=now,
                    concurrency=lane.cap,
                    accepting=not self.closed and (accepting or not enforce),
                    estimated_wait=wait if enforce else 0.0,
                    usual_service=max(route.distribution(cheap=False).mean for route in lane.routes.values()),
                )
        self.wake()
        return Snapshot(
            name=self.name,
            scope=self.store.scope,
            enforce=enforce,
            draining=self.draining,
            store_up=self.store.up,
            concurrency=scheduler.pool.limit,
            running=sum(figures.running for figures in classes.values()),
            waiting=sum(figures.waiting for figures in classes.values()),
            unmatched=unmatched,
            classes=classes,
        )

    def next_sleep(self, ticket: GateTicket) -> float | None:
        """How long the waiter may sleep, or None if its fate is decided."""
        now = self.clock()
        if ticket.state == OFFERED or now >= ticket.wake_at() or not self.scheduler.responsive:
            with self.turn:
                self.scheduler.resume(ticket, self.clock())
            self.wake()
        state = ticket.state
        if state >= STARTED:
            return None
        # The keeper decides a claim within its time-outs, and then rings.
        return ticket.wake_at() - now if state == QUEUED else 0.0 if state == OFFERED else 1.0

    def start_afresh_in_child(self) -> None:
        """A forked child keeps what was learned. Its parent's requests, counts and seat are not its own."""
        self.store.disown()
        self.scheduler.start_afresh()
        self.log.start_afresh()
        if self._observer:
            self._observer.start_afresh()
        self._start_unopened()

    def _arrive_unusually(self, ticket: GateTicket, now: float) -> None:
        scheduler, lane, parent = self.scheduler, ticket.route.lane, ticket.parent
        for hook in self.hooks:
            hook(ticket)
        if ticket.state != NEW:
            return
        if not self.settings.enforce:
            ticket.deadline = inf
            scheduler.let_in(ticket, now)
        elif self.draining and not (parent and parent.state == STARTED):
            scheduler.refuse(ticket, Reason.DRAINING, now, _elsewhere_soon())
        elif (rates := self.settings.rates.get(lane.name)) and not (parent and parent.route.lane is lane):
            # A run's children in its own class are part of the request that was charged.
            self.store.arrive_at_rate(ticket, rates, now)
        else:
            scheduler.arrive(ticket, now)

    def _follow_modes(self) -> None:
        settings = self.settings
        if not settings.enforce:
            enforcing = replace(settings, enforce=True)
            if self._observer:
                self._observer.engine.configure(enforcing)
            else:
                shadows = Engine(f"{self.name} (observed)", enforcing, self._choice, None)
                self._observer = Observer(shadows, partial(_would_shed, ref(self)))
        self._unusual = bool(settings.rates or self.hooks or self.draining or not settings.enforce)

    def _answer_waiters(self) -> None:
        scheduler = self.scheduler
        with self.turn:
            # A run that is left to finish needs its children.
            for waiter in [each for lane in scheduler.pool.lanes for each in lane.waiters if not each.parent]:
                scheduler.leave(waiter, Reason.DRAINING, self.clock(), _elsewhere_soon())
                scheduler.outbox.append(waiter)
        self.wake()

    def _give_up(self, ticket: GateTicket) -> None:
        self.abandon(ticket)
        if ticket.state != REFUSED:
            self.finish(ticket, False)
        elif not ticket.optional:
            self.report(ticket)

    def _start_unopened(self) -> None:
        self.store = MemoryStore(self._worker)
        self.turn = _FirstTurn(self)
        self._pid = os.getpid()
        self._close_store = None
        self._history = History()
        self._checkpoint_at = -inf

    def _checkpoint(self, now: float) -> None:
        self._checkpoint_at = now + CHECKPOINT_EVERY
        self._history.add({lane.name: self.store.totals(lane) for lane in self.scheduler.pool.lanes}, now)


class _FirstTurn:
    """Stands in for the store's turn until the store is open."""

    def __init__(self, engine: Engine) -> None:
        self._engine = proxy(engine)

    def __enter__(self) -> None:
        self._engine.open()
        self._engine.store.turn.__enter__()

    def __exit__(self, *error: object) -> None:
        self._engine.store.turn.__exit__(*error)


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


def _upkeep(engine: "ref[Engine]") -> None:
    if alive := engine():
        alive.keep_history()
        alive.upkeep()


def _would_shed(engine: "ref[Engine]", shadow: GateTicket) -> None:
    if alive := engine():
        alive.open()
        with alive.lock:
            alive.lane(shadow.route.lane.name).tally[cells.WOULD_SHED[shadow.reason]] += 1.0
        alive.report(shadow, enforced=False)


def _elsewhere_soon() -> float:
    """Another worker can take the request at once. The spread keeps a whole queue from landing on it together."""
    return 0.5 + random() / 2
