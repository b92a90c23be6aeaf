"""A slot for work that does not come through the middleware."""

from . import native, waking
from .engine import Engine, GateTicket
from .policy.flows import ENDED, REFUSED, STARTED, Lane
from .ticket import CURRENT, Ticket


class Slot:
    """Holds a slot for one `with` or `async with` block, or raises `Overloaded`."""

    _ticket: GateTicket | None = None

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
        return self._start(ticket)

    async def __aexit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def _arrive(self, wait: bool) -> GateTicket:
        if self._ticket is not None:
            raise RuntimeError("this slot is in use: call gate.slot() again for each block")
        engine = self._engine
        lane = self._lane or engine.lane(None)
        outer = self._outer = CURRENT.get()
        now = engine.clock()
        deadline = now + min(self._deadline, lane.deadline)
        if not (isinstance(outer, GateTicket) and outer.state == ENDED):
            deadline = min(deadline, outer.deadline)
        ticket = self._ticket = GateTicket(lane.any_route, self._tenant, now, deadline)
        if not wait:
            ticket.patience = 0.0
        engine.enter(ticket, now)
        return ticket

    def _start(self, ticket: GateTicket) -> Ticket:
        if ticket.state == REFUSED:
            self._ticket = None
            self._engine.report(ticket)
            raise ticket.overloaded()
        CURRENT.set(ticket)
        return ticket
