"""`gate.admit`: the middleware's own admission, made once the app knows the caller and the body."""

from collections.abc import Iterator
from typing import Protocol

from .._policy.flows import REFUSED, STARTED, Arrival, ClassState
from .._runtime import waking
from . import current
from .admission import Admission
from .engine import Engine
from .names import identify
from .ticket import GateTicket, Ticket

_LOOK_EVERY = 0.01


class Driver(Protocol):
    """A request, as the ASGI or the WSGI driver keeps it."""

    admission: Admission | None  # the driver releases it when the response has ended
    engine: Engine
    is_gated: bool  # a class has taken it, or the app has called `admit` or `reserve`
    failure: BaseException | None  # what the app's framework may make an error page of
    is_cut: bool  # middleware further in has told the caller that the response will be broken off

    @property
    def is_responding(self) -> bool: ...


class LateDriver(Driver, Protocol):
    """One that no class has taken."""

    def arrival(self, request_class: ClassState, tenant: object) -> Arrival:
        """The request in this class. From now on the driver watches it as a gated one."""

    async def wait(self, admission: Admission) -> None:
        """The engine's `wait`, which also sees the caller hang up."""

    def block(self, admission: Admission) -> None: ...

    def decided(self, admission: Admission) -> None:
        """It has started or has been refused."""

    def writes_to_nobody(self) -> bool:
        """Whether the caller has left a response, and the server will learn that only from a write that fails."""


def find_request(engine: Engine | None, block: current.Block | None = None) -> tuple[current.Block, LateDriver] | None:
    """From `block` outwards, the running code's request as the middleware of that gate, or of any, keeps it."""
    block = block or current.INNERMOST.get()
    request = block.request
    while request is not None and block.request is request:
        if not block.ended and block.driver and (driver := block.driver()) and engine in (driver.engine, None):
            return block, driver
        block = block.previous
    return None


def drivers(block: current.Block | None = None) -> Iterator[LateDriver]:
    """From `block` outwards, the running code's request as each middleware keeps it."""
    while found := find_request(None, block):
        yield found[1]
        block = found[0].previous


async def admit(engine: Engine, class_name: str | None, tenant: object) -> Ticket:
    block, driver, admission, is_new = _arrive(engine, class_name, tenant, may_wait=True)
    if is_new and admission.state < STARTED:
        await driver.wait(admission)
    while admission.state < STARTED:  # another task of this request is waiting for it
        await waking.async_alarm().sleep(_LOOK_EVERY)
    return _ticket(block, driver, admission)


def admit_sync(engine: Engine, class_name: str | None, tenant: object) -> Ticket:
    # A blocked event loop could never free the slot that it waits for.
    may_wait = not waking.would_block_a_loop()
    block, driver, admission, is_new = _arrive(engine, class_name, tenant, may_wait)
    if is_new and admission.state < STARTED:
        driver.block(admission)
    while admission.state < STARTED:
        if not may_wait:
            raise RuntimeError("admit_sync() would block the event loop: use `await gate.admit()` here")
        waking.blocking_alarm().sleep(_LOOK_EVERY)
    return _ticket(block, driver, admission)


def _arrive(
    engine: Engine, class_name: str | None, tenant: object, may_wait: bool
) -> tuple[current.Block, LateDriver, Admission, bool]:
    request_class = engine.request_class(class_name)
    if (found := find_request(engine)) is None:
        raise RuntimeError(
            f"admit() is for a request that gate {engine.name!r} protects: call protect(app, gate) first, "
            "or use `with gate.slot():` for other work"
        )
    block, driver = found
    if driver.admission and (block.admission or driver.admission.state <= STARTED):
        held = driver.admission
        is_other_tenant = identify(tenant)[0] not in (None, held.tenant)
        if is_other_tenant or (class_name and held.route.request_class is not request_class):
            engine.warn_once(
                "admit() named another class or tenant for a request that already has a slot, and keeps that slot: "
                "if a pattern in routes= took the request, remove the pattern"
            )
        return block, driver, held, False
    outer = None
    if current.enclosing(current.INNERMOST.get()) is not current.NOWHERE:
        for each in current.admissions(current.INNERMOST.get(), block.request):
            if each.engine is engine:
                return block, driver, each, False
        outer = current.first_admission(block)
    arrival = driver.arrival(request_class, tenant)
    if not may_wait:
        engine.warn_once("admit_sync() cannot wait on an event loop, so it never queues: use `await gate.admit()`")
        arrival = arrival._replace(max_wait=0.0)
    admission = driver.admission = engine.admit(arrival, engine.clock(), outer)
    return block, driver, admission, True


def _ticket(block: current.Block, driver: LateDriver, admission: Admission) -> Ticket:
    if admission is driver.admission and admission is not block.admission:
        driver.decided(admission)
        if admission.state == STARTED:
            block.admission = admission
    if admission.state == REFUSED:
        # Not the raised error, whose traceback would keep the request's frames alive.
        driver.failure = admission.overloaded(whole_request=True)
        raise admission.overloaded(whole_request=True)
    if admission is not block.admission:
        return GateTicket(admission)
    ticket = block.ticket = block.ticket or GateTicket(admission)
    return ticket
