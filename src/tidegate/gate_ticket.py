"""The ticket that a gate makes."""

from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Protocol, cast

from .errors import Overloaded
from .policy.flows import Request, Route
from .ticket import Ticket
from .waking import Alarm

_LONGEST_TENANT = 200


class _Issuer(Protocol):
    def degrade(self, ticket: "GateTicket") -> bool: ...

    def report_overload(self, ticket: "GateTicket") -> None: ...


class GateTicket(Request, Ticket):
    """The policy's request and the handler's ticket, in one object because each costs time."""

    engine: _Issuer
    alarm: Alarm | None = None
    deadline_source: str | None = None
    wait_id: str | None = None  # a digest of the id by which its caller asks about it
    outer: "GateTicket | None" = None  # the ticket that it was made under, of any gate
    shadow: "GateTicket | None" = None  # what an enforcing gate would do with it, if this one only observes
    failure: BaseException | None = None  # what the app's framework has turned into an error page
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


def _show_late_attributes() -> None:
    """CPython stores an attribute compactly only if one of a class's first instances had it, up to about 28.

    A server's first requests rarely wait, so every later waiter would pay for a dictionary.
    """
    ticket = GateTicket(cast(Route, None), None, 0.0, 0.0)
    of_any_run = ("flow", "engine", "deadline_source", "outer", "optional", "_degraded", "_cut")
    of_waiters = ("is_retry", "patience", "start_by", "estimated_wait", "alarm", "reason", "retry_after")
    for name in of_any_run + of_waiters:
        setattr(ticket, name, None)


_show_late_attributes()


def tenant_key(tenant: object) -> str | None:
    """A tenant as text of bounded length."""
    if tenant is None:
        return None
    text = str(tenant)
    return text if len(text) <= _LONGEST_TENANT else f"{text[:32]}...{digest(text)}"


def digest(text: str) -> str:
    # Loading OpenSSL would add a tenth to this package's import.
    from hashlib import blake2b

    return blake2b(text.encode(errors="replace"), digest_size=12).hexdigest()
