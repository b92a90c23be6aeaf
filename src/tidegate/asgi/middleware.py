"""Takes each HTTP request through the gate."""

from collections.abc import Iterator, Mapping
from functools import partial
from math import inf
from typing import Any, Unpack

from .. import waking
from ..gate import Gate
from ..gate_ticket import GateTicket
from ..policy.flows import REFUSED, STARTED, Route
from ..shed_log import logger
from ..ticket import CURRENT
from ..wire import answers, error_pages
from ..wire.door import Door, Options, Page
from ..wire.headers import BadHeader
from ..wire.view import RequestView
from .cancelling import run_cancellable
from .exchange import Exchange
from .threads import make_room
from .types import App, Receive, Scope, Send

_DEADLINE = b"x-deadline-ms"


class GateMiddleware:
    """Puts `gate` in front of an ASGI app. FastAPI and Starlette apps use `tidegate.protect`."""

    def __init__(self, app: App, *, gate: Gate, **options: Unpack[Options]) -> None:
        self.app = app
        self._door = Door.checked(gate, options)
        self._engine = self._door.engine
        self._readers = {name.encode(): read for name, read in self._door.readers.items()}
        self._wanted = frozenset({*self._readers, _DEADLINE})
        self._prepared_for: object = None
        error_pages.listen()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            if scope["type"] == "lifespan":  # a new event loop, and a worker that the others should count
                self._prepared_for = None
                self._engine.open()
            return await self.app(scope, receive, send)
        door, engine = self._door, self._engine
        if self._prepared_for is not engine.settings:
            self._prepare()
        method, path, root = scope["method"], scope["path"], scope.get("root_path")
        if root and path.startswith(root) and path[len(root) : len(root) + 1] in ("", "/"):
            path = path[len(root) :]
        route, tenant = door.match(method, path), None
        if method == "OPTIONS" and any(name == b"access-control-request-method" for name, _ in scope["headers"]):
            route = Page.EXEMPT
        if door.has_hooks and not isinstance(route, Page):
            route, tenant = door.ask_hooks(route, RequestView(method, path or "/", scope, _read_headers))
        if type(route) is not Route:
            return await self._pass_by(route, scope, receive, send)

        exchange = Exchange(door, scope, receive, send)
        now = engine.clock()
        ticket = exchange.ticket = GateTicket(route, tenant, now, now + route.lane.deadline)
        headers = []
        wanted = self._wanted
        try:
            for header in scope["headers"]:
                if header[0] in wanted:
                    name, value = header
                    if read := self._readers.get(name):
                        read(ticket, value.decode("latin-1"))
                    if name == _DEADLINE:
                        continue
                headers.append(header)
        except BadHeader as error:
            if door.enforce:
                return await exchange.answer(answers.final(400, None, str(error), route.lane.name))

        engine.enter(ticket, now)
        try:
            if ticket.state != STARTED:
                if ticket.state != REFUSED:
                    await engine.wait(ticket, exchange.listen)
                    if self._prepared_for is not engine.settings:
                        self._prepare()
                if ticket.state == REFUSED:
                    engine.report(ticket)
                    return await exchange.answer(answers.for_ticket(ticket, door.status_code))
            if ticket.deadline != inf:
                headers.append((_DEADLINE, b"%d" % ((ticket.deadline - ticket.started) * 1000 + 1e-3)))
            # In place, because outer middleware reads what the router adds to the scope.
            if door.enforce:
                scope["headers"] = headers
            outer = CURRENT.set(ticket)
            try:
                if route.lane.cancellable:
                    await run_cancellable(self.app, scope, exchange, exchange.listen(), ticket)
                else:
                    await self.app(scope, exchange.receive, exchange.send)
            except Exception as error:
                if not self._handles(error, exchange, route):
                    raise
            finally:
                engine.finish(ticket, exchange.complete and exchange.status < 400)
                CURRENT.reset(outer)
            if exchange.stalled and not exchange.status:
                exchange.replacement = answers.upload_stalled(route.lane.name)
            if exchange.replacement:
                await exchange.answer(exchange.replacement)
        finally:
            if exchange.listener:
                exchange.listener.close()

    def _handles(self, error: Exception, exchange: Exchange, route: Route) -> bool:
        """Whether the exception ends here, with any answer left in `exchange.replacement`."""
        if exchange.stalled:
            logger.warning("cut off a slow caller: class=%r route=%r", route.lane.name, route.name)
            return True
        # Starlette wraps an exception that has a handler but comes after the headers.
        cause = error.__cause__ if type(error) is RuntimeError and exchange.status else error
        answer = answers.for_error(cause, self._door.status_code, route.lane.name)
        if answer and exchange.status:
            # The server breaks the connection off, so that half an answer cannot pass for a whole one.
            logger.warning("ended a response early: %r class=%r route=%r", cause, route.lane.name, route.name)
            return exchange.complete
        exchange.replacement = answer
        return answer is not None

    async def _pass_by(self, page: Route | Page | None, scope: Scope, receive: Receive, send: Send) -> None:
        if isinstance(page, Page) and page is not Page.EXEMPT:
            query = scope.get("query_string", b"").decode("latin-1")
            render = partial(self._door.page, page, query, dict(scope["headers"]).get(b"accept", b"").decode("latin-1"))
            # Other collectors may wait for anything, and a question about one request for Redis.
            may_block = page is Page.METRICS or (query != "" and self._engine.store.remote)
            answer = await waking.in_thread(render) if may_block else render()
            return await Exchange(self._door, scope, receive, send).answer(answer)
        if page is None:
            self._engine.count_unmatched()
        await self.app(scope, receive, send)

    def _prepare(self) -> None:
        door = self._door
        if door.settings is not self._engine.settings:
            door.follow_settings()
        self._prepared_for = door.settings
        make_room(self._engine)


def _read_headers(scope: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    return ((name.decode("latin-1"), value.decode("latin-1")) for name, value in scope["headers"])
