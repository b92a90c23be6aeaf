"""`gate.reserve`: a refusal now, or a promised place for work that starts later."""

import os
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from functools import partial
from math import inf
from weakref import proxy

from .._config.durations import Duration
from .._config.errors import Reason
from .._config.settings import seconds
from .._policy.flows import ENDED, OFFERED, QUEUED, REFUSED, STARTED, Arrival
from .._runtime import native, thread_pool, waking
from .._runtime.on_demand import OnDemandThread
from . import current, late, positions
from .admission import Admission, Outcome
from .engine import LOOK_FOR_HANG_UP_EVERY, Engine, Listener
from .names import digest, identify
from .slot import Slot

# How long a slot is kept for a reservation that nobody has entered.
LAPSE_AFTER = 5.0
# The same for its place, once someone has stopped iterating `waiting()`. That usually means a hang-up.
_LAPSE_AFTER_LEAVING = 1.0
_SWEEP_EVERY = 0.25


class Unentered(Listener):
    """A gate's reservations that have no `with` block yet, and so nobody to end them."""

    def __init__(self, engine: Engine) -> None:
        self._engine: Engine = proxy(engine)
        self.forked()

    def forked(self) -> None:
        self.lapses_at: dict[Admission, float] = {}
        self._thread = OnDemandThread()

    def add(self, admission: Admission) -> None:
        self.lapses_at[admission] = inf
        self._thread.ensure_running(self._sweep_all, self._has_any)

    def take(self, admission: Admission) -> bool:
        """Only one caller gets True, which settles a race between its owner and its lapse."""
        return self.lapses_at.pop(admission, None) is not None

    def _has_any(self) -> bool:
        return bool(self.lapses_at)

    def _sweep_all(self) -> None:
        native.original("time", "sleep")(_SWEEP_EVERY)
        for admission, lapses_at in list(self.lapses_at.items()):
            if admission.alarm is None:
                self._sweep(admission, lapses_at)

    def _sweep(self, admission: Admission, lapses_at: float) -> None:
        now = admission.engine.clock()
        if admission.state >= OFFERED:
            lapses_at = min(lapses_at, admission.started + LAPSE_AFTER)
        if admission.state == QUEUED and now >= admission.start_by:
            self._engine.next_sleep(admission)
        if (now >= lapses_at or admission.state >= ENDED) and self.take(admission):
            self._engine.give_up(admission)


class Reservation(Slot):
    """A place in the queue. `with` or `async with` waits for a slot and gives a `Ticket`, or raises `Overloaded`.

    It is cancelled if nobody has entered it five seconds after it was given a slot.
    """

    _entered = False
    _id: str | None = None

    def __init__(self, engine: Engine, unentered: Unentered, admission: Admission, maker: object) -> None:
        self._engine, self._unentered, self._admission = engine, unentered, admission
        self._wait = True
        self._maker = maker
        self._judged_at_change = engine.scheduler.pool.changes
        unentered.add(admission)

    @property
    def id(self) -> str:
        """The id by which any worker can be asked for its position."""
        admission, pool = self._admission, self._engine.scheduler.pool
        with self._engine.lock:
            if self._id is None:
                self._id = os.urandom(16).hex()
                admission.arrival = admission.arrival._replace(wait_id=digest(self._id))
                # This has the worker list its requests anew for the others, and moves nobody in the queue.
                pool.changes += 1
                self._judged_at_change += 1
            return self._id

    @property
    def position(self) -> int:
        """Its position in the queue, starting at 1. It is 0 if the reservation is not waiting."""
        return self._find().position or 0

    @property
    def estimated_wait(self) -> float:
        """The estimated seconds until it gets a slot."""
        return self._find().estimated_wait or 0.0

    def waiting(self, every: Duration = 5) -> "Waiting":
        """Yield the position now and then every `every` seconds, until the wait ends. Use `for` or `async for`."""
        return Waiting(self, seconds("every", every, zero=False))

    def cancel(self) -> None:
        """Give the place up. If the work has started, its deadline ends instead."""
        admission = self._admission
        if self._unentered.take(admission):
            self._engine.give_up(admission)
        elif self._entered:
            self._engine.release(admission, Outcome.ABANDONED, unless_started=True)
            if admission.state == STARTED:
                admission.call_off()

    def __del__(self) -> None:
        # The sweep reports it, because a finalizer must not call the user's hook.
        if not self._entered and self._admission.state < ENDED:
            self._engine.from_anywhere(partial(self._engine.release, self._admission, Outcome.ABANDONED))

    def _admit(self, wait: bool) -> Admission:
        admission = self._admission
        if self._entered:
            raise RuntimeError("this reservation has been used: call gate.reserve() again for each block")
        self._make_way()
        if not wait and admission.state == QUEUED:
            raise RuntimeError("a plain `with` would block the event loop: enter the reservation with `async with`")
        self._entered = True
        if not self._unentered.take(admission):
            self._engine.give_up(admission)
            if admission.state == ENDED:
                admission.reason = Reason.ABANDONED
        elif admission.state != QUEUED:
            self._engine.next_sleep(admission)
        return admission

    def _make_way(self) -> None:
        """Code that holds one of this gate's slots must not wait for ever for another."""
        engine, admission = self._engine, self._admission
        if admission.state != QUEUED or admission.parent or (holder := current.holder(engine)) is None:
            return
        found = late.find_request(engine)
        if found and found[0].admission is holder and found[1].is_responding:
            # This is the stream or the background task of a gated request, whose handler has returned.
            engine.release(holder, Outcome.FINISHED)
        elif self._maker == waking.current_task():
            engine.lend(holder, admission)

    def _find(self) -> positions.Position:
        admission, engine = self._admission, self._engine
        if admission.state != QUEUED:
            return positions.Position("running")
        if engine.scheduler.pool.changes == self._judged_at_change and admission.place:
            wait = admission.arrived + admission.estimated_wait - engine.clock()
            return positions.Position("waiting", round(admission.place), max(wait, 0.0))
        return positions.find_own(engine, admission)


class Waiting:
    def __init__(self, reservation: Reservation, every: float) -> None:
        self._reservation = reservation
        self._engine, self._admission = reservation._engine, reservation._admission
        self._every = every
        self._tell_at = -inf

    def __iter__(self) -> Iterator[int]:
        if waking.would_block_a_loop():
            raise RuntimeError("a plain `for` would block the event loop: use `async for`")
        found = late.find_request(self._engine)
        with self._attending():
            while (pause := self._next_sleep(alarm := waking.blocking_alarm())) is not None:
                if pause > 0:
                    with thread_pool.replacing_this_thread():
                        alarm.sleep(min(pause, LOOK_FOR_HANG_UP_EVERY) if found else pause)
                    if found and found[1].writes_to_nobody():
                        self._tell_at = -inf  # the write fails, and the server closes the stream
                elif position := self._tell():
                    yield position

    async def __aiter__(self) -> AsyncIterator[int]:
        with self._attending():
            while (pause := self._next_sleep(alarm := waking.async_alarm())) is not None:
                if pause > 0:
                    await alarm.sleep(pause)
                elif position := self._tell():
                    yield position

    @contextmanager
    def _attending(self) -> Iterator[None]:
        reservation, admission = self._reservation, self._admission
        lapses_at = reservation._unentered.lapses_at
        if admission in lapses_at:
            lapses_at[admission] = inf
        reservation._make_way()
        try:
            yield
        except BaseException:
            if admission in lapses_at:
                lapses_at[admission] = self._engine.clock() + _LAPSE_AFTER_LEAVING
            raise
        finally:
            if not reservation._entered:
                admission.alarm = None

    def _next_sleep(self, alarm: waking.Alarm) -> float | None:
        self._admission.alarm = alarm
        pause = self._engine.next_sleep(self._admission)
        if pause is None or self._admission.state != QUEUED:
            return pause
        return min(pause, self._tell_at - self._engine.clock())

    def _tell(self) -> int:
        # A consumer may never come back from the `yield`, so it does not count as waiting there.
        self._admission.alarm = None
        self._tell_at = self._engine.clock() + self._every
        return self._reservation.position


def reserve(
    engine: Engine, unentered: Unentered, class_name: str | None, tenant: object, seconds: float
) -> Reservation:
    request_class = engine.request_class(class_name)
    found = late.find_request(engine)
    holder = current.holder(engine) or (found and found[0].admission)
    if holder:
        like = holder.arrival
        # Its runs are not like those of the code that makes it.
        route = engine.route(request_class, f"{like.route.name.removesuffix(' (reserved)')} (reserved)")
    elif found:
        like = found[1].arrival(request_class, tenant)
        route = like.route
    else:
        like = Arrival(route := request_class.any_route, None, 0.0, inf)
    tenant_id, plan = (like.tenant, like.plan) if tenant is None else identify(tenant)
    now = engine.clock()
    deadline, on_last_thread = now + min(seconds, request_class.deadline), like.on_last_thread and not holder
    arrival = Arrival(
        route, tenant_id, now, deadline, None, like.attempt, inf, None, 0.0, on_last_thread, plan, None, True
    )
    admission = engine.admit(arrival, now)
    if admission.state == REFUSED:
        if found:
            found[1].failure = admission.overloaded(whole_request=not holder)
        raise admission.overloaded(whole_request=not holder)
    return Reservation(engine, unentered, admission, holder and waking.current_task())
