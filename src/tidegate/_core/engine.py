"""The one way in and the one way out. The engine runs the policy inside the store's transactions.

Whoever has work calls `admit`, then `wait` or `block` unless that has decided it, and `release` if it started.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from math import inf
from random import random
from time import monotonic, time
from weakref import finalize, proxy, ref

from .._config.errors import Overloaded, Reason
from .._config.rules import Rules
from .._config.settings import Settings
from .._policy.flows import ENDED, OFFERED, QUEUED, REFUSED, STARTED, Arrival, ClassState, Route
from .._policy.scheduler import Scheduler
from .._report.shed_log import logger
from .._report.snapshot import CHECKPOINT_EVERY, History
from .._report.traffic_log import TrafficLog
from .._runtime import forks, native, thread_pool, waking
from .._stores.choice import Choice, open_store
from .._stores.memory import MemoryStore
from .._stores.protocol import Store, StoreLog, Worker
from .._stores.servers import is_preloading
from . import rates
from .admission import FINISHED, Admission, Outcome

LOOK_FOR_HANG_UP_EVERY = 0.1
_LOOK_AT_QUOTA_EVERY = 0.02


class Listener:
    """Hears of what an engine does. It is never called with the lock held, except in `forked`."""

    def arrived(self, admission: Admission, now: float) -> None:
        """This and `released` are only for a listener that asked to hear of every request."""

    def released(self, admission: Admission) -> None: ...

    def waited(self, admission: Admission) -> None:
        """It has started after a time in the queue."""

    def shed(self, admission: Admission) -> None: ...

    def reported_overload(self, admission: Admission) -> None: ...

    def configured(self) -> None: ...

    def forked(self) -> None: ...

    def upkeep(self) -> None:
        """A shared store's thread calls this often."""


class Engine:
    store: Store
    transaction: AbstractContextManager[object]

    def __init__(self, name: str, settings: Settings, choice: Choice, *, sees_tokens: bool = False) -> None:
        self.name = name
        self.sees_tokens = sees_tokens
        self.settings, rules = self._checked(settings)
        self.choice = choice
        self.clock: waking.Clock = monotonic
        self.timeout: waking.Timeout = waking.timeout
        self.scheduler = Scheduler(rules, random)
        self.lock = native.new_owned_lock()
        self.wake = partial(_wake_outbox, self.scheduler, self.lock)
        self.draining = self.closed = False
        self.rewrites: tuple[Callable[[Arrival], Arrival], ...] = ()  # from the test helpers
        self._listeners: dict[Listener, None] = {}
        self._request_listeners: tuple[Listener, ...] = ()
        self._worker = Worker(name, self.scheduler, self.lock, StoreLog(name), self.wake, partial(_upkeep, ref(self)))
        self._warnings: set[str] = set()
        self._close_store: Callable[[], object] | None = None
        self._start_unopened()
        forks.watched.add(self)

    def admit(self, arrival: Arrival, now: float, outer: Admission | None = None) -> Admission:
        """Start, queue or refuse a request. It is bound by the deadline of `outer`, for as long as that holds."""
        for rewrite in self.rewrites:
            arrival = rewrite(arrival)
        settings, plan = self.settings, arrival.plan
        if plan:
            if plan.rate and not self.sees_tokens:
                rates.reject_tokens(plan.rate)
            self.scheduler.pool.expect(plan)
        admission = Admission(arrival, self, outer)
        for listener in self._request_listeners:
            listener.arrived(admission, now)
        with self.transaction:
            if now >= self._checkpoint_at:
                self._checkpoint(now)
            if settings.enforce and not (settings.rates or self.draining or arrival.refusal or (plan and plan.rate)):
                self.scheduler.arrive(admission, now)
            else:
                self._arrive_unusually(admission, now)
        if self.scheduler.outbox:
            self.wake()
        if admission.state == REFUSED:
            self._report(admission)
        return admission

    def release(self, admission: Admission, outcome: Outcome, *, unless_started: bool = False) -> None:
        """End a run, or withdraw a waiter. Only the first call counts, and a finalizer may make it.

        A store's thread can start a waiter at any moment. So whoever cannot stop the work says `unless_started`.
        """
        if self.lock._is_owned():
            native.start_thread(partial(self.release, admission, outcome, unless_started=unless_started))
            return
        scheduler = self.scheduler
        with self.transaction:
            if admission.state >= (STARTED if unless_started else ENDED):
                return
            admission.outcome = outcome = admission.outcome_on_return if outcome is FINISHED else outcome
            if admission.state == STARTED:
                now = self.clock()
                self.traffic.add(admission, now - admission.started)
                scheduler.finish(admission, outcome is FINISHED, now)
            else:
                scheduler.leave(admission, Reason.ABANDONED, self.clock())
                scheduler.outbox.append(admission)
        if scheduler.outbox:
            self.wake()
        for listener in self._request_listeners:
            listener.released(admission)
        if admission.outer is not None or admission.parent is not None:
            admission.forget_ancestors()

    async def wait(self, admission: Admission, on_queued: Callable[[], object] | None = None) -> None:
        """Return when the request has started or been refused. One that only waits for the store is not queued."""
        try:
            alarm = admission.alarm = waking.async_alarm()
            while (seconds := self.next_sleep(admission)) is not None:
                if on_queued and admission.state == QUEUED:
                    on_queued()
                await alarm.sleep(seconds)
        except BaseException:
            self.give_up(admission)
            raise

    def block(self, admission: Admission, caller_left: Callable[[], bool] | None = None) -> None:
        """`wait` for threads and greenlets, which have to ask whether their caller has left."""
        try:
            alarm = admission.alarm = waking.blocking_alarm()
            with thread_pool.replacing_this_thread():
                while (seconds := self.next_sleep(admission)) is not None:
                    alarm.sleep(min(seconds, LOOK_FOR_HANG_UP_EVERY) if caller_left else seconds)
                    if caller_left and caller_left():
                        self.release(admission, Outcome.ABANDONED, unless_started=True)
        except BaseException:
            self.give_up(admission)
            raise

    def next_sleep(self, admission: Admission) -> float | None:
        """How long the waiter may sleep, or None if it has started or been refused."""
        now = self.clock()
        scheduler = self.scheduler
        if (
            admission.state == OFFERED
            or now >= admission.wake_at()
            or not scheduler.responsive
            or scheduler.pool.demand
        ):
            with self.transaction:
                scheduler.resume(admission, self.clock())
            self.wake()
        state = admission.state
        if state == REFUSED or (state == STARTED and admission.has_queued()):
            self._report(admission)
        if state >= STARTED:
            return None
        if state == QUEUED and (wait := admission.route.request_class.quota_wait):
            # No event says that a quota has refilled. The more requests wait, the less often each of them looks.
            return min(admission.wake_at() - now, max(wait, _LOOK_AT_QUOTA_EVERY * scheduler.pool.waiting))
        # The store decides on a pending request within its time-outs, and then wakes it.
        return admission.wake_at() - now if state == QUEUED else 0.0 if state == OFFERED else 1.0

    def give_up(self, admission: Admission) -> None:
        """Nobody waits for it any more, perhaps because its coroutine is being finalized."""
        if self.lock._is_owned():
            native.start_thread(partial(self.give_up, admission))
            return
        self.release(admission, Outcome.ABANDONED)
        if admission.state == REFUSED:
            self._report(admission)

    def lend(self, holder: Admission, waiter: Admission) -> None:
        """`holder` is about to wait for `waiter`, which may therefore borrow its slot."""
        with self.transaction:
            if waiter.state == QUEUED:
                self.scheduler.adopt(waiter, holder)
        self.wake()

    def degrade(self, admission: Admission) -> bool:
        with self.transaction:
            cheap = admission.cheap or (self.settings.enforce and self.scheduler.degrade(admission, self.clock()))
        self.wake()
        return cheap

    def report_overload(self, admission: Admission) -> None:
        for listener in self._listeners:
            listener.reported_overload(admission)
        if (demand := self.scheduler.pool.demand) and (run := demand.run_of(admission)) and (tell := run.on_overload):
            tell()
        if self.settings.enforce and (adaptive := self.scheduler.adaptive):
            with self.transaction:
                adaptive.refused(admission)
            self.wake()

    def report_refused_run(self, run: Admission, error: Overloaded) -> None:
        """A quota has refused the run's first call. It has been counted as admitted, but the log must show it."""
        run.reason, run.retry_after, run.estimated_wait = error.reason, error.retry_after, error.estimated_wait
        for listener in self._listeners:
            listener.shed(run)

    def warn_once(self, text: str) -> None:
        """For a mistake that would otherwise show only as odd behaviour. `text` is one of a few."""
        if text not in self._warnings:
            self._warnings.add(text)
            logger.warning("gate %r: %s", self.name, text)

    def listen(self, listener: Listener, *, every_request: bool = False) -> None:
        self._listeners = {**self._listeners, listener: None}
        if every_request and listener not in self._request_listeners:
            self._request_listeners += (listener,)

    def open(self) -> None:
        """Join the other workers. First use does so too."""
        if self._close_store is None and not is_preloading():
            with self.lock:
                if self._close_store is None:
                    if self._pid != os.getpid():  # uwsgi forks without telling Python
                        self.scheduler.start_afresh()
                    weak = proxy(self)
                    self.store = open_store(self.choice, self._worker, lambda: weak.clock())
                    self._close_store = finalize(self, _close, self.store, os.getpid())
                    self.transaction = self.store.transaction
            self._worker.log.write()

    def configure(self, settings: Settings) -> None:
        settings, rules = self._checked(settings)
        with self.transaction:
            self.scheduler.configure(rules, self.clock())
            self.store.follow_settings()
            self.settings = settings
        for listener in self._listeners:
            listener.configured()
        self.wake()

    def drain(self) -> None:
        """Safe in a signal handler."""
        self.draining = self.closed = True
        self.from_anywhere(self._answer_waiters)

    def from_anywhere(self, action: Callable[[], object]) -> None:
        """Call `action` from a finalizer or a signal handler, which must not wait for the lock."""
        if self.lock._is_owned() or not self.lock.acquire(blocking=False):
            native.start_thread(action)
        else:
            self.lock.release()
            action()

    def is_idle(self) -> bool:
        """Whether this worker has no run and no waiter."""
        pool, peers = self.scheduler.pool, self.scheduler.peers
        with self.lock:
            return pool.held == peers.held and pool.waiting == peers.waiting

    def request_class(self, name: str | None) -> ClassState:
        """The class of that name. Without a name, `default` if there is one, else the highest."""
        classes = self.scheduler.pool.configured
        if found := classes.get("default" if name is None else name):
            return found
        if name is None:
            return next(iter(classes.values()))
        for each in classes.values():
            if each.name.casefold() == str(name).strip().casefold():
                return each
        raise ValueError(f"gate {self.name!r} has no class {name!r}: use one of {', '.join(map(repr, classes))}")

    def route(self, request_class: ClassState, name: str) -> Route:
        if name in request_class.routes:
            return request_class.routes[name]
        with self.lock:
            return request_class.route(name)

    def count(self, class_name: str | None, cell: int) -> None:
        """Add one to a class's figure that the policy does not keep."""
        self.open()
        pool = self.scheduler.pool
        with self.lock:
            (pool.classes[0] if class_name is None else pool.classes_by_name[class_name]).tally[cell] += 1.0

    def start_afresh_in_child(self) -> None:
        """A forked child keeps what was learned. Its parent's requests, counts and store are not its own."""
        self.store.close(forked=True)
        self.scheduler.start_afresh()
        for listener in self._listeners:
            listener.forked()
        self._start_unopened()

    def _checked(self, settings: Settings) -> tuple[Settings, Rules]:
        settings, rules = settings.checked()
        for each in settings.classes or ():
            if each.rate and not self.sees_tokens:
                rates.reject_tokens(each.rate)
        return settings, rules

    def _arrive_unusually(self, admission: Admission, now: float) -> None:
        scheduler, parent = self.scheduler, admission.parent
        if refusal := admission.arrival.refusal:
            scheduler.refuse(admission, refusal[0], now, retry_after=refusal[1])
        elif not self.settings.enforce:
            admission.deadline = admission.own_deadline = inf
            admission.outer = None
            scheduler.let_in(admission, now)
        elif self.draining and not (parent and parent.state == STARTED):
            scheduler.refuse(admission, Reason.DRAINING, now, _elsewhere_soon())
        else:
            rates.arrive(scheduler, self.store, self.settings, admission, now)

    def _report(self, admission: Admission) -> None:
        """In the request's own task or thread, because the user's hook may be slow or use the gate."""
        if not (admission.is_reported or admission.arrival.optional):
            admission.is_reported = True
            if admission.state == REFUSED:
                with self.lock:
                    self.traffic.add_refusal(admission)
            for listener in self._listeners:
                (listener.shed if admission.state == REFUSED else listener.waited)(admission)

    def _answer_waiters(self) -> None:
        scheduler = self.scheduler
        with self.transaction:
            waiters = [each for request_class in scheduler.pool.classes for each in request_class.waiters]
            # A run that is left to finish needs its children.
            for waiter in [each for each in waiters if not each.parent]:
                scheduler.leave(waiter, Reason.DRAINING, self.clock(), _elsewhere_soon())
                scheduler.outbox.append(waiter)
        self.wake()

    def _start_unopened(self) -> None:
        self.store = MemoryStore(self._worker)
        self.transaction = _FirstTransaction(self)
        self._pid = os.getpid()
        self._close_store = None
        self.history = History()
        self.traffic = TrafficLog(time() - self.clock())
        self._checkpoint_at = -inf

    def _checkpoint(self, now: float) -> None:
        self._checkpoint_at = now + CHECKPOINT_EVERY
        self.history.add({each.name: self.store.tally(each) for each in self.scheduler.pool.classes}, now)


class _FirstTransaction:
    """Stands in for the store's transaction until the store is open."""

    def __init__(self, engine: Engine) -> None:
        self._engine = proxy(engine)

    def __enter__(self) -> None:
        self._engine.open()
        self._engine.store.transaction.__enter__()

    def __exit__(self, *error: object) -> None:
        self._engine.store.transaction.__exit__(*error)


def _wake_outbox(scheduler: Scheduler, lock: native.OwnedLock) -> None:
    if scheduler.outbox:
        with lock:
            decided, scheduler.outbox = scheduler.outbox, []
        for request in decided:
            # A waiter without an alarm yet will see its state before it sleeps.
            if isinstance(request, Admission) and request.alarm:
                request.alarm.ring()


def _close(store: Store, pid: int) -> None:
    if pid == os.getpid():
        store.close()


def _upkeep(reference: "ref[Engine]") -> None:
    if engine := reference():
        # A worker that gets no requests must still be able to tell the server's last minute.
        if (now := engine.clock()) >= engine._checkpoint_at:
            with engine.lock:
                engine._checkpoint(now)
        for listener in engine._listeners:
            listener.upkeep()


def _elsewhere_soon() -> float:
    """Another worker can take the request at once. The spread keeps a whole queue from landing on it together."""
    return 0.5 + random() / 2
