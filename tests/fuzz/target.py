"""What must hold for any request, and for any text given as a route."""

import asyncio
import io

from tidegate import DEADLINE_HEADERS, Gate, RequestClass, asgi, wsgi
from tidegate._config.patterns import parse_pattern
from tidegate._wire.headers import readers
from tidegate._wire.router import Router

METHODS = ("POST", "GET", "HEAD", "OPTIONS", "BREW")
PREFIXES = ("/agent", "/status", "", "/", "/runs/", "/files/", "/v1/", "/health")
HEADERS = (*sorted(readers(DEADLINE_HEADERS)), "x-wait-id", "x-request-start", "accept", "x-tenant", "content-length")
ROUTES = (
    "POST /agent",
    "/runs/{id:int}",
    "/runs/<float:id>/steps",
    "/runs/{id:uuid}",
    "GET /files/{rest:path}/edit",
    "/files/{a:path}/x/{b:path}/y/{c:path}.json",
    "/v1/{model}-{size}-{day}:run",
)


class Target:
    def __init__(self):
        self.gate = Gate(2, classes=[RequestClass("fuzzed", routes=ROUTES)], deadline=3600, name="fuzzed")
        options = {"gate": self.gate, "status_path": "/status", "tenant": lambda view: view.headers.get("x-tenant")}
        self._asgi = asgi.GateMiddleware(_asgi_app, **options)
        self._wsgi = wsgi.GateMiddleware(_wsgi_app, threads=8, **options)
        self._loop = asyncio.new_event_loop()

    def close(self):
        self._loop.close()

    def check(self, method, path, query, headers):
        """The statuses under ASGI and WSGI. Path, query and header values are bytes, as a server reads them."""
        statuses = self.through_asgi(method, path, query, headers), self.through_wsgi(method, path, query, headers)
        # A deadline of a few microseconds may be met or missed, and WSGI joins repeated headers, so the two can differ.
        assert {200, 400, 408, 429}.issuperset(statuses), statuses
        assert self.gate._engine.is_idle()
        return statuses

    def through_asgi(self, method, path, query, headers):
        scope = {"type": "http", "method": method, "path": path.decode(errors="replace"), "query_string": query}
        scope["headers"] = [(name.encode(), value) for name, value in headers]
        sent = []

        async def send(message):
            sent.append(message)

        self._loop.run_until_complete(self._asgi(scope, _receive, send))
        start, _ = sent
        return start["status"]

    def through_wsgi(self, method, path, query, headers):
        values = {}
        for name, value in headers:
            key = "CONTENT_LENGTH" if name == "content-length" else "HTTP_" + name.upper().replace("-", "_")
            values.setdefault(key, []).append(value)
        environ = {key: b",".join(each).decode("latin-1") for key, each in values.items()}
        environ |= {"PATH_INFO": path.decode("latin-1"), "QUERY_STRING": query.decode("latin-1")}
        environ |= {"REQUEST_METHOD": method, "wsgi.input": io.BytesIO()}
        started = []
        body = self._wsgi(environ, lambda status, headers, error=None: started.append(status))
        b"".join(body)
        if hasattr(body, "close"):
            body.close()
        (status,) = started
        return int(status[:3])


def check_route(route, path):
    """Whether `route` matches `path`, or None if it is refused with a message that names the setting."""
    try:
        pattern = parse_pattern(route)
    except ValueError as error:
        assert str(error).startswith("routes: ")
        return None
    return Router([], [(pattern, route)]).match("GET", path) == route


async def _receive():
    return {"type": "http.request"}


async def _asgi_app(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": b"ok"})


def _wsgi_app(environ, start_response):
    start_response("200 OK", [])
    return [b"ok"]
