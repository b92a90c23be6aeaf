"""`protect`: the middleware and the error handlers, installed where each framework needs them."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Unpack

from .._config.errors import DeadlineExceeded, Overloaded
from .._core.gate import Gate

if TYPE_CHECKING:
    from wsgiref.types import StartResponse, WSGIEnvironment

    from flask import Flask
    from starlette.applications import Starlette

    from .._wire.answers import Answer
    from .._wire.routing import Options


def protect(app: "Starlette | Flask", gate: Gate, *, threads: int | None = None, **options: "Unpack[Options]") -> None:
    """Put `gate` in front of a FastAPI, Starlette or Flask app's handlers, behind its CORS and authentication."""
    if _is_a(app, "flask", "Flask"):
        _protect_flask(app, gate, threads, options)
    elif not _is_a(app, "starlette.applications", "Starlette"):
        raise TypeError(
            f"protect() takes a FastAPI, Starlette or Flask app, not {type(app).__name__}: "
            "wrap any other in tidegate.asgi.GateMiddleware or tidegate.wsgi.GateMiddleware"
        )
    elif threads is not None:
        raise TypeError("threads= is for WSGI servers: leave it out for an ASGI app")
    else:
        _protect_starlette(app, gate, options)


def _is_a(app: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(app, getattr(sys.modules[module], name))


def _protect_starlette(app: Any, gate: Gate, options: "Options") -> None:
    from starlette.middleware import Middleware
    from starlette.responses import Response

    from .._wire import answers
    from .._wire.routing import Routing
    from ..asgi import GateMiddleware

    # Starlette builds its middleware at the first request, which is too late to hear of a bad option.
    routing = Routing.checked(gate, options)
    if app.middleware_stack is not None:
        raise RuntimeError("the app has started already: call protect() where you create it")
    if any(each.cls is GateMiddleware and each.kwargs["gate"] is gate for each in app.user_middleware):
        raise ValueError(_TWICE)
    options = {**options, "exempt": routing.exempt, "deadline_headers": routing.deadline_headers}
    # `add_middleware` would put the gate outermost.
    app.user_middleware.append(Middleware(GateMiddleware, gate=gate, **options))

    async def respond(request: object, error: Exception) -> Response:
        answer = answers.for_error(error, routing.status_code)
        assert answer is not None
        return Response(answer.body, answer.status, dict(answer.text_headers()))

    for kind in (Overloaded, DeadlineExceeded):
        app.exception_handlers.setdefault(kind, respond)


def _protect_flask(app: Any, gate: Gate, threads: int | None, options: "Options") -> None:
    """Admit at dispatch: `before_request` hooks have run by then, and `after_request` hooks see refusals."""
    from flask import request, request_finished

    from .._wire import answers
    from ..wsgi import GateMiddleware
    from ..wsgi.run import Run

    middleware = GateMiddleware(app.wsgi_app, gate=gate, threads=threads, **options)
    routing, dispatch, key = middleware._routing, app.dispatch_request, f"tidegate.run.{id(gate)}"
    if key in app.extensions:
        raise ValueError(_TWICE)

    def wsgi_app(environ: "WSGIEnvironment", start_response: "StartResponse") -> Iterable[bytes]:
        run = environ[key] = Run(routing, environ, start_response)
        try:
            return run.call(middleware.app)
        finally:
            del environ[key]

    def dispatch_request(*args: Any) -> Any:
        environ = request.environ
        run = environ.get(key)
        if run is not None:
            if answer := middleware._admit(run, environ):
                return respond(answer)
            if run.admission is not None:
                run.make_current()
        try:
            return dispatch(*args)
        except Exception as error:
            # Flask finds no handler for these by their type.
            if run and (run.stalled or isinstance(error, ExceptionGroup)) and (answer := run.answer_to(error)):
                return respond(answer)
            raise

    def respond(answer: "Answer | None") -> Any:
        assert answer is not None
        if run := request.environ.get(key):
            run.drain()
        return app.response_class(answer.body, answer.status, answer.text_headers())

    def note_if_computed(sender: object, response: Any, **extra: object) -> None:
        # Freeing the slot now spares it a slow reader, and a test client that never calls `close()`.
        if run := request.environ.get(key):
            is_error_page = response.status_code >= 400 and response.content_length is not None
            run.computed = (response.is_sequence or is_error_page) and not getattr(response, "_on_close", True)

    app.wsgi_app, app.dispatch_request = wsgi_app, dispatch_request
    app.extensions[key] = note_if_computed  # signals hold their receivers weakly
    request_finished.connect(note_if_computed, app)
    for kind in (Overloaded, DeadlineExceeded):
        if kind not in app.error_handler_spec[None][None]:
            app.register_error_handler(kind, lambda error: respond(answers.for_error(error, routing.status_code)))


_TWICE = "this gate protects the app already: call protect() once for each gate"
