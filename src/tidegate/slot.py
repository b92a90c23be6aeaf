"""A slot for work that does not come through the middleware."""

from math import inf
from types import TracebackType

from . import native, waking
from .engine import Engine
from .errors import DeadlineExceeded
from .gate_ticket import GateTicket
from .policy.flows import ENDED, REFUSED, STARTED
from .policy.lanes import Lane
from .ticket import CURRENT, Ceiling, Ticket


class Slot:
    """Holds a slot for one `with` or `async with` block, or raises `Overloaded`."""

    _ticket: GateTicket | None = None
    _ceiling: Ceiling | None

    def __init__(self, engine: Engine, lane: Lane | None, deadline: float, tenant: str | None, wait: bool) -> None:
        self._engine = engine
        self._lane = lane
        self._deadline = deadline
        self._tenant = tenant
        self._wait = wait

    def __enter__(self) -> Ticket:
        # A blocked event loop could never free the slot that it waits for.
        ticket = self._arrive(self._wait and (waking.running_loop() is None or native.under_gevent()))
        if ticket.state != STARTED:
            self._engine.block(ticket)
        return self._start(ticket)

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        ticket, self._ticket = self._ticket, None
        assert ticket is not None
        # Not `reset`: frameworks enter and leave their dependencies in different contexts.
        CURRENT.set(self._outer)
        self._engine.finish(ticket, kind is None)

    async def __aenter__(self) -> Ticket:
        ticket = self._arrive(self._wait)
        if ticket.state != STARTED:
            await self._engine.wait(ticket)
        self._start(ticket)
        self._ceiling = None
        if ticket.route.lane.cancellable:
            try:
                self._ceiling = ticket.ceiling()
                await self._ceiling.__aenter__()
            except DeadlineExceeded:
                self.__exit__(DeadlineExceeded, None, None)
                raise
        return ticket

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if self._ceiling:
                await self._ceiling.__aexit__(kind, error, traceback)
        finally:
            self.__exit__(kind, error, traceback)

    def _arrive(self, wait: bool) -> GateTicket:
        if self._ticket is not None:
            raise RuntimeError("this slot is in use: call gate.slot() again for each block")
        ticket = self._ticket = child_ticket(self._engine, self._lane, self._deadline, self._tenant)
        if not wait:
            ticket.patience = 0.0
        self._engine.enter(ticket, ticket.arrived)
        return ticket

    def _start(self, ticket: GateTicket) -> Ticket:
        if ticket.state == REFUSED:
            self._ticket = None
            self._engine.report(ticket)
            raise ticket.overloaded()
        self._outer = CURRENT.get()
        CURRENT.set(ticket)
        return ticket


def child_ticket(engine: Engine, lane: Lane | None, seconds_left: float, tenant: str | None) -> GateTicket:
    """A ticket that inherits the deadline, class and tenant of the work in progress, where it is given none."""
    current = CURRENT.get()
    deadline = current.deadline
    outer = parent = current if isinstance(current, GateTicket) else None
    if outer is not None:
        if outer.state == ENDED:
            # A task that outlives its request is on its own.
            outer, parent, deadline = None, None, inf
        elif tenant is None:
            tenant = outer.tenant
        while parent is not None and parent.engine is not engine:
            parent = parent.outer
    lane = lane or (parent.route.lane if parent else engine.lane(None))
    now = engine.clock()
    deadline = min(deadline, now + seconds_left, now + lane.deadline)
    ticket = GateTicket(lane.nested_route if parent else lane.any_route, tenant, now, deadline)
    if outer is not None:
        ticket.outer, ticket.parent, ticket.deadline_source = outer, parent, outer.deadline_source
    return ticket
