"""Takes each HTTP request through the gate."""

from collections.abc import Awaitable, Iterator, Mapping
from functools import partial
from math import inf
from typing import Any, Unpack

from .._core import current
from .._core.admission import outcome_of
from .._core.gate import Gate
from .._policy.flows import REFUSED, STARTED, Route
from .._policy.tally import UNMATCHED
from .._report.shed_log import logger
from .._runtime import thread_pool, waking
from .._wire import answers, error_pages
from .._wire.headers import BadHeader, Terms
from .._wire.routing import Options, Page, Routing
from .._wire.view import RequestView
from .cancelling import run_cancellable
from .exchange import Exchange, ends_body
from .types import App, Message, Receive, Scope, Send

_DEADLINE = b"x-deadline-ms"


class GateMiddleware:
    """Puts `gate` in front of an ASGI app. FastAPI and Starlette apps use `tidegate.protect`."""

    def __init__(self, app: App, *, gate: Gate, **options: Unpack[Options]) -> None:
        self.app = app
        self._routing = Routing.checked(gate, options)
        self._engine = self._routing.engine
        self._readers = {name.encode(): read for name, read in self._routing.readers.items()}
        self._wanted = frozenset({*self._readers, _DEADLINE})
        self._prepared_for: object = None
        error_pages.listen()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            if scope["type"] == "lifespan":  # a new event loop, and a worker that the others should count
                self._prepared_for = None
                self._engine.open()
            return await self.app(scope, receive, send)
        routing, engine = self._routing, self._engine
        if self._prepared_for is not engine.settings:
            self._prepare()
        method, path, root = scope["method"], scope["path"], scope.get("root_path")
        if root and path.startswith(root) and path[len(root) : len(root) + 1] in ("", "/"):
            path = path[len(root) :]
        route, tenant = routing.match(method, path), None
        if method == "OPTIONS" and any(name == b"access-control-request-method" for name, _ in scope["headers"]):
            route = Page.EXEMPT
        outer = scope.get(current.KEY)
        if outer is not None and type(route) is not Page and routing.has_slot(outer):
            return await self.app(scope, receive, send)
        if routing.has_hooks and not isinstance(route, Page):
            route, tenant = routing.ask_hooks(route, RequestView(method, path or "/", scope, _read_headers))
        if type(route) is not Route:
            return await self._pass_by(route, scope, receive, send)

        exchange = Exchange(routing, scope, receive, send)
        terms, headers, wanted = Terms(), [], self._wanted
        try:
            for header in scope["headers"]:
                if header[0] in wanted:
                    name, value = header
                    if read := self._readers.get(name):
                        read(terms, value.decode("latin-1"))
                    if name == _DEADLINE:
                        continue
                headers.append(header)
        except BadHeader as error:
            if routing.enforce:
                return await exchange.answer(answers.final(400, None, str(error), route.request_class.name))

        now = engine.clock()
        admission = exchange.admission = engine.admit(
            terms.arrival(route, tenant, now), now, None if outer is None else current.first_admission(outer)
        )
        try:
            if admission.state < STARTED:
                await engine.wait(admission, exchange.listen)
                if self._prepared_for is not engine.settings:
                    self._prepare()
            if admission.state == REFUSED:
                return await exchange.answer(answers.for_refusal(admission, routing.status_code))
            if admission.deadline != inf:
                headers.append((_DEADLINE, b"%d" % int((admission.deadline - admission.started) * 1000 + 1e-3)))
            # In place, because outer middleware reads what the router adds to the scope.
            if routing.enforce:
                scope["headers"] = headers
            block = scope[current.KEY] = current.enter_request(outer, admission)
            try:
                if route.request_class.cancellable:
                    await run_cancellable(self.app, scope, exchange, exchange.listen(), admission)
                else:
                    await self.app(scope, exchange.receive, exchange.send)
                outcome = exchange.outcome()
            except BaseException as error:
                outcome = outcome_of(type(error))
                if not (isinstance(error, Exception) and self._handles(error, exchange, route)):
                    raise
            finally:
                block.end_request(exchange.complete)
                engine.release(admission, outcome)
            if exchange.stalled and not exchange.status:
                exchange.replacement = answers.upload_stalled(route.request_class.name)
            if exchange.replacement:
                await exchange.answer(exchange.replacement)
        finally:
            if exchange.listener:
                exchange.listener.close()

    def _handles(self, error: Exception, exchange: Exchange, route: Route) -> bool:
        """Whether the exception ends here, with any answer left in `exchange.replacement`."""
        if exchange.stalled:
            logger.warning("cut off a slow caller: class=%r route=%r", route.request_class.name, route.name)
            return True
        # Starlette wraps an exception that has a handler but comes after the headers.
        cause = error.__cause__ if type(error) is RuntimeError and exchange.status else error
        answer = answers.for_error(cause, self._routing.status_code, route.request_class.name)
        if answer and exchange.status:
            # The server breaks the connection off, so that half an answer cannot pass for a whole one.
            logger.warning("ended a response early: %r class=%r route=%r", cause, route.request_class.name, route.name)
            return exchange.complete
        exchange.replacement = answer
        return answer is not None

    async def _pass_by(self, page: Route | Page | None, scope: Scope, receive: Receive, send: Send) -> None:
        if isinstance(page, Page) and page is not Page.EXEMPT:
            query = scope.get("query_string", b"").decode("latin-1")
            render = partial(
                self._routing.page, page, query, dict(scope["headers"]).get(b"accept", b"").decode("latin-1")
            )
            # Other collectors may wait for anything, and a question about one request for Redis.
            may_block = page is Page.METRICS or (query != "" and self._engine.store.remote)
            answer = await waking.in_thread(render) if may_block else render()
            return await Exchange(self._routing, scope, receive, send).answer(answer)
        if page is None:
            self._engine.count(None, UNMATCHED)
        complete = False

        def watched_send(message: Message) -> Awaitable[None]:
            nonlocal complete
            complete = complete or ends_body(message)
            return send(message)

        # An ungated request gets a block too, so that it sees no other request's ticket and leaks no generator's slot.
        outer = scope.get(current.KEY)
        block = scope[current.KEY] = current.enter_request(outer, None)
        try:
            await self.app(scope, receive, watched_send)
        finally:
            block.end_request(complete)

    def _prepare(self) -> None:
        routing = self._routing
        if routing.settings is not self._engine.settings:
            routing.follow_settings()
        self._prepared_for = routing.settings
        thread_pool.make_room(self._engine, routing.settings.concurrency)


def _read_headers(scope: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    return ((name.decode("latin-1"), value.decode("latin-1")) for name, value in scope["headers"])
