"""`enforce=False`: every request runs at once, while its shadow goes through a second gate that does enforce.

A shadow waits as its request would have, and then holds a slot for as long as the real run took.
"""

from collections import deque
from collections.abc import Callable
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf
from typing import TYPE_CHECKING

from . import native
from .gate_ticket import GateTicket
from .policy.flows import REFUSED, STARTED
from .waking import ThreadAlarm

if TYPE_CHECKING:
    from .engine import Engine

_LINGER = 1.0


class Shadow(GateTicket):
    """It is its own alarm: a ring puts it before the observer's thread."""

    observer: "Observer"
    run: tuple[float, bool] | None = None  # the real run's seconds, and whether it completed
    reported = False
    timer: int | None = None  # the number of its one timer that still counts

    def ring(self) -> None:
        self.observer.look_at(self)


class Observer:
    def __init__(self, engine: "Engine", would_shed: Callable[[GateTicket], None]) -> None:
        self.engine = engine
        self._would_shed = would_shed
        self._order = count()
        self.start_afresh()

    def start_afresh(self) -> None:
        self._rung: deque[Shadow] = deque()
        self._timers: list[tuple[float, int, Shadow]] = []
        self._alarm = ThreadAlarm()
        self._watching = native.new_lock()

    def arrive(self, ticket: GateTicket, now: float) -> None:
        parent = ticket.parent.shadow if isinstance(ticket.parent, GateTicket) else None
        if ticket.parent and not (parent and parent.state == STARTED):
            return  # behind an enforcing gate, this child would not exist yet
        engine = self.engine
        route = engine.route(engine.lane(ticket.route.lane.name), ticket.route.name)
        deadline = min(ticket.deadline, parent.deadline if parent else inf)
        shadow = ticket.shadow = Shadow(route, ticket.tenant, ticket.arrived, deadline)
        for name in ("attempt", "patience", "backlog", "optional", "deadline_source"):
            setattr(shadow, name, getattr(ticket, name))
        shadow.parent, shadow.observer, shadow.alarm = parent, self, shadow
        engine.enter(shadow, now)
        if shadow.state == REFUSED:
            self._report(shadow)
        elif shadow.state != STARTED:
            self.look_at(shadow)

    def finish(self, ticket: GateTicket, complete: bool, now: float) -> None:
        shadow, ticket.shadow = ticket.shadow, None
        if isinstance(shadow, Shadow) and shadow.state != REFUSED:
            shadow.run = now - ticket.started, complete
            if shadow.state == STARTED and shadow.started <= ticket.started:
                self.engine.finish(shadow, complete)
            else:
                self.look_at(shadow)

    def look_at(self, shadow: Shadow) -> None:
        self._rung.append(shadow)
        self._alarm.ring()
        if self._watching.acquire(blocking=False):
            native.start_thread(self._watch)

    def _watch(self) -> None:
        clock = self.engine.clock
        live = 0
        while True:
            while self._timers and self._timers[0][0] <= clock():
                self._rung.append(heappop(self._timers)[-1])
            while self._rung:
                shadow = self._rung.popleft()
                shadow.timer = None
                if (seconds := self._advance(shadow)) is not None:
                    shadow.timer = next(self._order)
                    heappush(self._timers, (clock() + seconds, shadow.timer, shadow))
                # Or a flood would keep every shadow that ever waited until its `max_wait` had passed.
                if len(self._timers) > 2 * live + 16:
                    self._timers = [timer for timer in self._timers if timer[1] == timer[2].timer]
                    heapify(self._timers)
                    live = len(self._timers)
            self._alarm.sleep(self._timers[0][0] - clock() if self._timers else _LINGER)
            if not self._timers and not self._rung:
                self._watching.release()
                if not (self._rung and self._watching.acquire(blocking=False)):
                    return

    def _advance(self, shadow: Shadow) -> float | None:
        """Do what is due, and give the seconds until more may be."""
        engine = self.engine
        if (seconds := engine.next_sleep(shadow)) is not None:
            return seconds
        if shadow.state == REFUSED:
            self._report(shadow)
        elif shadow.state == STARTED and shadow.run:
            took, complete = shadow.run
            if (left := shadow.started + took - engine.clock()) > 0:
                return left
            engine.finish(shadow, complete)
        return None

    def _report(self, shadow: Shadow) -> None:
        if not shadow.reported and not shadow.optional:
            shadow.reported = True
            self._would_shed(shadow)
