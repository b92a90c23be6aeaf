"""A request that no class took, which the app may still admit."""

from collections.abc import Callable

from .._core.admission import Admission
from .._policy.flows import STARTED, Arrival, ClassState
from .._runtime import waking
from .._wire.routing import Routing
from .exchange import Exchange
from .headers import HeaderReader, view_of, with_deadline
from .types import Receive, Scope, Send


class LateExchange(Exchange):
    on_start: Callable[[], object] | None = None
    is_over = False
    has_arrived = False  # at the gate, through `admit` or `reserve`

    def __init__(
        self, routing: Routing, scope: Scope, receive: Receive, send: Send, reader: HeaderReader, path: str
    ) -> None:
        Exchange.__init__(self, routing, scope, receive, send)
        self._reader, self._path = reader, path
        self._arrived = routing.engine.clock()
        self._on_loop = waking.caller_for_this_loop()

    def arrival(self, request_class: ClassState, tenant: object) -> Arrival:
        routing, scope = self._routing, self._scope
        self.is_gated = self.has_arrived = True
        if tenant is None and routing.tenant:
            tenant = routing.tenant(view_of(scope, self._path))
        terms = self._reader.read(scope)
        route = routing.late_route(request_class, scope["method"], getattr(scope.get("route"), "path", None))
        return terms.arrival(route, tenant, self._arrived)

    async def wait(self, admission: Admission) -> None:
        await self.engine.wait(admission, self.listen)

    def block(self, admission: Admission) -> None:
        self._soon(self.listen)
        self.engine.block(admission)

    def decided(self, admission: Admission) -> None:
        if admission.state != STARTED:
            return
        if self._routing.enforce and isinstance(headers := self._scope["headers"], list):
            # In place, because the framework's request has this very list.
            headers[:] = with_deadline(self._scope, admission)
        if self.on_start and admission.route.request_class.cancellable:
            self._soon(self.on_start)

    def writes_to_nobody(self) -> bool:
        return False  # an ASGI server tells the app of a hang-up

    def _soon(self, action: Callable[[], object]) -> None:
        self._on_loop(lambda: self.is_over or action())
