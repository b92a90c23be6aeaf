"""Takes each HTTP request through the gate."""

from functools import partial
from typing import Unpack

from .._core import current
from .._core.admission import Admission, outcome_of
from .._core.gate import Gate
from .._policy.flows import REFUSED, STARTED, Route
from .._report.shed_log import logger
from .._runtime import thread_pool, waking
from .._wire import answers, error_pages, route_check
from .._wire.headers import BadHeader
from .._wire.routing import Options, Page, Routing
from . import paths
from .cancelling import run_cancellable
from .exchange import Exchange
from .headers import HeaderReader, view_of, with_deadline
from .late import LateExchange
from .types import App, Receive, Scope, Send


class GateMiddleware:
    """Puts `gate` in front of an ASGI app. FastAPI and Starlette apps use `tidegate.protect`."""

    def __init__(self, app: App, *, gate: Gate, **options: Unpack[Options]) -> None:
        self.app = app
        self._routing = Routing.checked(gate, options)
        self._engine = self._routing.engine
        self._reader = HeaderReader(self._routing)
        self._read_path = paths.reader_for(app)
        self._prepared_for: object = None
        error_pages.listen()
        route_check.of(self._engine).add_app(self)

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
        if self._read_path:
            path = self._read_path(scope)
        elif root and path.startswith(root) and path[len(root) : len(root) + 1] in ("", "/"):
            path = path[len(root) :]
        route, tenant = routing.match(method, path), None
        if method == "OPTIONS" and any(name == b"access-control-request-method" for name, _ in scope["headers"]):
            route = Page.EXEMPT
        outer = scope.get(current.KEY)
        if outer is not None and type(route) is not Page and routing.has_slot(outer):
            return await self.app(scope, receive, send)
        if routing.has_hooks and not isinstance(route, Page):
            route, tenant = routing.ask_hooks(route, view_of(scope, path))
        if type(route) is not Route:
            return await self._pass_by(route, scope, receive, send, path)

        exchange = Exchange(routing, scope, receive, send)
        exchange.is_gated = True
        try:
            terms = self._reader.read(scope)
        except BadHeader as error:
            self._label(scope)
            return await exchange.answer(answers.final(400, None, str(error), route.request_class.name))
        now = engine.clock()
        admission = exchange.admission = engine.admit(
            terms.arrival(route, tenant, now), now, None if outer is None else current.first_admission(outer)
        )
        if admission.state != STARTED and not await self._waits_and_starts(scope, exchange, admission):
            return
        if admission.deadline != admission.started + terms.time_in_header and routing.enforce:
            # In place, because outer middleware reads what the router adds to the scope.
            scope["headers"] = with_deadline(scope, admission)
        await self._run(scope, exchange, route.request_class.cancellable)

    async def _waits_and_starts(self, scope: Scope, exchange: Exchange, admission: Admission) -> bool:
        try:
            if admission.state < STARTED:
                await self._engine.wait(admission, exchange.listen)
                if self._prepared_for is not self._engine.settings:
                    self._prepare()
            if admission.state == REFUSED:
                self._label(scope)
                await exchange.answer(answers.for_refusal(admission, self._routing.refusals))
        finally:
            if admission.state != STARTED and exchange.listener:
                exchange.listener.close()
        return admission.state == STARTED

    async def _run(self, scope: Scope, exchange: Exchange, may_be_cancelled: bool) -> None:
        # An ungated request gets a block too, so that it sees no other request's ticket and leaks no generator's slot.
        block = scope[current.KEY] = current.enter_request(scope.get(current.KEY), exchange.admission, exchange)
        try:
            try:
                if may_be_cancelled:
                    await run_cancellable(self.app, scope, exchange)
                else:
                    await self.app(scope, exchange.receive, exchange.send)
                outcome = exchange.outcome()
            except BaseException as error:
                outcome = outcome_of(type(error))
                if not (isinstance(error, Exception) and await self._handles(error, exchange)):
                    raise
            finally:
                block.end_request(exchange.complete)
                if exchange.admission:
                    self._engine.release(exchange.admission, outcome)
            if exchange.stalled and not exchange.status:
                exchange.replacement = answers.upload_stalled(exchange.class_name())
            if exchange.replacement:
                await exchange.answer(exchange.replacement)
        finally:
            if exchange.listener:
                exchange.listener.close()

    def _label(self, scope: Scope) -> None:
        """For `protect`, which knows the routes: the app's router will never see this request."""

    async def _handles(self, error: Exception, exchange: Exchange) -> bool:
        """Whether the exception ends here, with any answer left in `exchange.replacement`."""
        if exchange.is_cut or (exchange.complete and not exchange.is_gated):
            return False
        class_name, route = exchange.class_name(), exchange.admission and exchange.admission.route.name
        if exchange.stalled:
            logger.warning("cut off a slow caller: class=%r route=%r", class_name, route)
            return True
        # Starlette wraps an exception that has a handler but comes after the headers.
        cause = error.__cause__ if type(error) is RuntimeError and exchange.status else error
        answer = answers.for_error(cause, answers.Refusals() if exchange.status else self._routing.refusals, class_name)
        if answer and exchange.status:
            # The server breaks the connection off, so that half an answer cannot pass for a whole one.
            event = "work after a response did not finish" if exchange.complete else "ended a response early"
            logger.warning("%s: %r class=%r route=%r", event, cause, class_name, route)
            await exchange.tell_of_cut(answer)
            return exchange.complete
        exchange.replacement = answer
        return answer is not None

    async def _pass_by(self, page: Route | Page | None, scope: Scope, receive: Receive, send: Send, path: str) -> None:
        routing = self._routing
        if isinstance(page, Page) and page is not Page.EXEMPT:
            query = scope.get("query_string", b"").decode("latin-1")
            render = partial(routing.page, page, query, dict(scope["headers"]).get(b"accept", b"").decode("latin-1"))
            # Other collectors may wait for anything, and a question about one request for Redis.
            may_block = page is Page.METRICS or (query != "" and self._engine.store.remote)
            answer = await waking.in_thread(render) if may_block else render()
            return await Exchange(routing, scope, receive, send).answer(answer)
        exchange = LateExchange(routing, scope, receive, send, self._reader, path)
        try:
            await self._run(scope, exchange, routing.has_cancellable)
        finally:
            exchange.is_over = True
            if page is None and not exchange.has_arrived:
                routing.count_unmatched()

    def _prepare(self) -> None:
        routing = self._routing
        if routing.settings is not self._engine.settings:
            routing.follow_settings()
        self._prepared_for = routing.settings
        thread_pool.make_room(self._engine, routing.settings.concurrency)
