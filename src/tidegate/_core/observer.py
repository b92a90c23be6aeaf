"""`enforce=False`: every request runs at once, while its shadow goes through a second gate that does enforce.

A shadow waits as its request would have, and then holds a slot for as long as the real run took.
"""

from collections import deque
from contextlib import suppress
from dataclasses import replace
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf
from weakref import proxy

from .._policy import tally as cells
from .._policy.flows import REFUSED, STARTED, Request
from .._report.shed_log import ShedLog
from .._runtime.on_demand import OnDemandThread
from .._runtime.waking import ThreadAlarm
from .admission import Admission, Outcome
from .engine import Engine, Listener
from .reporting import ShedRecorder

_LINGER = 1.0


class Shadow:
    """A request in the second gate. It is its admission's alarm, which puts it before the observer's thread."""

    run: tuple[float, Outcome] | None = None  # the real run's seconds, and how it ended
    timer: int | None = None  # the number of its one timer that still counts

    def __init__(self, admission: Admission, observer: "Observer") -> None:
        self.admission = admission
        self._observer = observer

    def ring(self) -> None:
        self._observer.look_at(self)


class _WouldShed(ShedRecorder):
    def __init__(self, real: Engine, log: ShedLog) -> None:
        super().__init__(log, enforced=False)
        self._real = real

    def shed(self, admission: Admission) -> None:
        with suppress(ReferenceError):  # the gate is gone
            self._real.count(admission.route.request_class.name, cells.WOULD_SHED[admission.reason])
            super().shed(admission)


class Observer(Listener):
    """It does nothing until its gate first stops enforcing."""

    engine: Engine

    def __init__(self, real: Engine, log: ShedLog) -> None:
        self._real: Engine = proxy(real)
        self._log = log
        self._order = count()
        self._has_engine = False
        self.forked()
        self.configured()

    def configured(self) -> None:
        real = self._real
        if not real.settings.enforce:
            enforcing = replace(real.settings, enforce=True)
            if self._has_engine:
                self.engine.configure(enforcing)
            else:
                self.engine = Engine(f"{real.name} (observed)", enforcing, real.choice, sees_tokens=real.sees_tokens)
                self._has_engine = True
                self.engine.listen(_WouldShed(real, self._log))
                real.listen(self, every_request=True)

    def forked(self) -> None:
        self._shadows: dict[Request | None, Shadow] = {}  # by real request, while that runs
        self._rung: deque[Shadow] = deque()
        self._timers: list[tuple[float, int, Shadow]] = []
        self._live_timers = 0  # when they were last counted
        self._alarm = ThreadAlarm()
        self._thread = OnDemandThread()

    def arrived(self, admission: Admission, now: float) -> None:
        engine, arrival = self.engine, admission.arrival
        request_class = engine.scheduler.pool.classes_by_name.get(arrival.route.request_class.name)
        if self._real.settings.enforce or arrival.refusal or request_class is None:
            return
        parent = self._shadows[arrival.parent].admission if arrival.parent in self._shadows else None
        if arrival.parent and not (parent and parent.state == STARTED):
            return  # behind an enforcing gate, this child would not exist yet
        arrival = arrival._replace(
            route=engine.route(request_class, arrival.route.name),
            deadline=min(admission.deadline, parent.deadline if parent else inf),
            on_last_thread=False,
            parent=parent,
        )
        shadow = self._shadows[admission] = Shadow(engine.admit(arrival, now), self)
        if shadow.admission.state < STARTED:
            shadow.admission.alarm = shadow
            self.look_at(shadow)

    def released(self, admission: Admission) -> None:
        shadow = self._shadows.pop(admission, None)
        if shadow and admission.outcome and shadow.admission.state != REFUSED:
            shadow.run = self._real.clock() - admission.started, admission.outcome
            if shadow.admission.state == STARTED and shadow.admission.started <= admission.started:
                self.engine.release(shadow.admission, admission.outcome)
            else:
                self.look_at(shadow)

    def shed(self, admission: Admission) -> None:
        """The gate began to enforce just as this request came."""
        if shadow := self._shadows.pop(admission, None):
            self.engine.release(shadow.admission, Outcome.ABANDONED)

    def reported_overload(self, admission: Admission) -> None:
        if shadow := self._shadows.get(admission):
            self.engine.report_overload(shadow.admission)

    def look_at(self, shadow: Shadow) -> None:
        self._rung.append(shadow)
        self._alarm.ring()
        self._thread.ensure_running(self._watch, self._has_work)

    def _has_work(self) -> bool:
        return bool(self._timers or self._rung)

    def _watch(self) -> None:
        clock = self.engine.clock
        while self._timers and self._timers[0][0] <= clock():
            self._rung.append(heappop(self._timers)[-1])
        while self._rung:
            shadow = self._rung.popleft()
            shadow.timer = None
            if (seconds := self._advance(shadow)) is not None:
                shadow.timer = next(self._order)
                heappush(self._timers, (clock() + seconds, shadow.timer, shadow))
            # Or a flood would keep every shadow that ever waited until its `max_wait` had passed.
            if len(self._timers) > 2 * self._live_timers + 16:
                self._timers = [timer for timer in self._timers if timer[1] == timer[2].timer]
                heapify(self._timers)
                self._live_timers = len(self._timers)
        self._alarm.sleep(self._timers[0][0] - clock() if self._timers else _LINGER)

    def _advance(self, shadow: Shadow) -> float | None:
        """Do what is due, and give the seconds until more may be."""
        engine, admission = self.engine, shadow.admission
        if (seconds := engine.next_sleep(admission)) is not None:
            return seconds
        admission.alarm = None
        if admission.state == STARTED and shadow.run:
            took, outcome = shadow.run
            if (left := admission.started + took - engine.clock()) > 0:
                return left
            engine.release(admission, outcome)
        return None
