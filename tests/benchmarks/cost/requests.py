"""The request that is timed: a POST with a dozen headers, a parameterised route, a deadline and a small body."""

import io
from time import perf_counter

BODY = b'{"task": "Summarise the quarter."}'
HEADERS = {
    "host": "agents.internal",
    "user-agent": "OpenAI/Python",
    "accept": "application/json",
    "accept-encoding": "gzip, deflate",
    "connection": "keep-alive",
    "content-type": "application/json",
    "content-length": str(len(BODY)),
    "authorization": "Bearer " + "x" * 40,
    "x-request-id": "6f1c0c1e-8a55-4c0b-9d0e-3f1f8f6f2a11",
    "x-forwarded-for": "127.0.0.1",
    "x-stainless-retry-count": "0",
    "x-deadline-ms": "600000",
}
ROUTE = "POST /agents/{id}/runs"


def scope(number, headers=HEADERS, **more):
    return {
        "type": "http",
        "http_version": "1.1",
        "method": "POST",
        "path": f"/agents/{number}/runs",
        "root_path": "",
        "query_string": b"",
        "client": ("127.0.0.1", 1),
        "headers": [(name.encode(), value.encode()) for name, value in headers.items()],
        **more,
    }


def environ(number, **more):
    headers = {"HTTP_" + name.upper().replace("-", "_"): value for name, value in HEADERS.items()}
    return {
        "REQUEST_METHOD": "POST",
        "PATH_INFO": f"/agents/{number}/runs",
        "SERVER_NAME": "agents.internal",
        "SERVER_PORT": "80",
        "REMOTE_ADDR": "127.0.0.1",
        "CONTENT_TYPE": headers.pop("HTTP_CONTENT_TYPE"),
        "CONTENT_LENGTH": headers.pop("HTTP_CONTENT_LENGTH"),
        "wsgi.input": io.BytesIO(BODY),
        "wsgi.url_scheme": "http",
        "wsgi.multithread": True,
        **headers,
        **more,
    }


async def asgi_app(scope, receive, send):
    await receive()
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": b"ok"})


def wsgi_app(environ, start_response):
    environ["wsgi.input"].read(len(BODY))
    start_response("200 OK", [])
    return [b"ok"]


async def receive():
    return {"type": "http.request", "body": BODY}


async def time_asgi(app, count, status=200, **more):
    """Seconds a request. Every request must get `status`, so that no contender wins by doing something else."""
    scopes, statuses = [scope(number, **more) for number in range(count)], set()

    async def send(message):
        statuses.add(message.get("status", status))

    began = perf_counter()
    while scopes:  # each is dropped after use, as by a server
        await app(scopes.pop(), receive, send)
    seconds = (perf_counter() - began) / count
    assert statuses == {status}, statuses
    return seconds


def time_wsgi(app, count, status="200 OK", before=None, **more):
    environs, statuses = [environ(number, **more) for number in range(count)], set()
    if before:
        before()
    began = perf_counter()
    while environs:
        body = app(environs.pop(), lambda status, headers: statuses.add(status))
        for _ in body:
            pass
        if hasattr(body, "close"):
            body.close()
    seconds = (perf_counter() - began) / count
    assert statuses == {status}, statuses
    return seconds
