"""The same apps with a status path, and with /configure?changes=JSON."""

import json

from . import asgi, wsgi
from .common import gate, intercept

_OPTIONS = {"metrics_path": "/metrics", "status_path": "/status", "tenant": lambda view: view.headers.get("x-tenant")}
_asgi = asgi.GateMiddleware(asgi.handler, gate=gate, **_OPTIONS)
_wsgi = wsgi.GateMiddleware(wsgi.handler, gate=gate, **_OPTIONS)


def _intercept(path, query):
    answer = intercept(path, query)
    if answer is None and path == "/configure":
        gate.configure(**json.loads(query["changes"]))
        return 200, b""
    return answer


async def asgi_app(scope, receive, send):
    if scope["type"] == "lifespan":
        await asgi.app(scope, receive, send)
    elif answer := _intercept(scope["path"], asgi._query(scope)):
        await asgi._answer(send, *answer)
    else:
        await _asgi(scope, receive, send)


def wsgi_app(environ, start_response):
    if answer := _intercept(environ["PATH_INFO"], wsgi._query(environ)):
        return wsgi._answer(start_response, *answer)
    return _wsgi(environ, start_response)
