"""The one place that joins policy, store, lock, clock and waiters.

Whoever makes a ticket calls `enter`, waits if the ticket has neither started nor been refused, and then calls
`report` for a refusal or `finish` for a run.
"""

from collections.abc import Callable
from hashlib import blake2b
from math import inf
from random import random
from time import monotonic

from . import native, waking
from .errors import Overloaded, Reason
from .policy import tally as cells
from .policy.flows import OFFERED, QUEUED, REFUSED, Lane, Request, Route
from .policy.scheduler import Scheduler
from .settings import Settings
from .shed_log import Shed, ShedLog
from .snapshot import CHECKPOINT_EVERY, History, Snapshot, class_snapshot
from .stores.memory import MemoryStore
from .ticket import Ticket

_LONGEST_TENANT = 200
_LOOK_FOR_HANG_UP_EVERY = 0.1


class GateTicket(Request, Ticket):
    """The policy's request and the handler's ticket, in one object because each costs time."""

    alarm: waking.Alarm | None = None
    deadline_source: str | None = None

    @property
    def waited(self) -> float:
        return self.started - self.arrived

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
    return f"{text[:32]}...{blake2b(text.encode(errors='replace'), digest_size=16).hexdigest()}"


class Engine:
    def __init__(self, name: str, settings: Settings, on_shed: Callable[[Shed], object] | None) -> None:
        self.name = name
        self.settings, rules = settings.checked()
        self.clock: Callable[[], float] = monotonic
        self.scheduler = Scheduler(rules, random)
        self.log = ShedLog(name, on_shed)
        self._lock = native.new_lock()
        self._store = MemoryStore(self._lock, lambda: self.clock())
        self._turn = self._store.turn
        self._history = History()
        self._checkpoint_at = -inf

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
        with self._turn:
            if now >= self._checkpoint_at:
                self._checkpoint(now)
            if self.settings.rates:
                self._arrive_at_rate(ticket, now)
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
                accepting, wait = scheduler.outlook(lane, now)
                classes[lane.name] = class_snapshot(
                    total,
                    self._history.recent(lane.name, total, now),
                    now=now,
                    concurrency=lane.cap,
                    accepting=accepting,
                    estimated_wait=wait,
                    usual_service=max(route.run_times.curve.mean for route in lane.routes.values()),
                )
        return Snapshot(
            name=self.name,
            scope=self._store.scope,
            concurrency=scheduler.pool.limit,
            running=sum(figures.running for figures in classes.values()),
            waiting=sum(figures.waiting for figures in classes.values()),
            unmatched=unmatched,
            classes=classes,
        )

    def _arrive_at_rate(self, ticket: GateTicket, now: float) -> None:
        lane = ticket.route.lane
        rates = self.settings.rates.get(lane.name, ())
        key = (lane.name, repr(ticket.tenant))
        quota = self._store.quota
        if blocked_for := quota.blocked_for(rates, *key):
            self.scheduler.refuse(ticket, Reason.RATE_LIMITED, now, retry_after=blocked_for)
            return
        self.scheduler.arrive(ticket, now)
        if ticket.state != REFUSED:
            quota.charge(rates, *key)

    def _next_sleep(self, ticket: GateTicket) -> float | None:
        """How long the waiter may sleep, or None if its fate is decided."""
        now = self.clock()
        if ticket.state == OFFERED or (ticket.state == QUEUED and now >= ticket.start_by):
            with self._turn:
                self.scheduler.resume(ticket, now)
            self._wake()
        return ticket.start_by - now if ticket.state in (QUEUED, OFFERED) else None

    def _give_up(self, ticket: GateTicket) -> None:
        self.abandon(ticket)
        if ticket.state == REFUSED:
            self.report(ticket)
        else:
            self.finish(ticket, False)

    def _wake(self) -> None:
        if self.scheduler.outbox:
            with self._lock:
                decided, self.scheduler.outbox = self.scheduler.outbox, []
            for ticket in decided:
                # A waiter without an alarm yet will see its state before it sleeps.
                if isinstance(ticket, GateTicket) and ticket.alarm:
                    ticket.alarm.ring()

    def _checkpoint(self, now: float) -> None:
        self._checkpoint_at = now + CHECKPOINT_EVERY
        self._history.add({lane.name: self._store.totals(lane) for lane in self.scheduler.pool.lanes}, now)
