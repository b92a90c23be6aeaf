import time
from http import HTTPStatus
from urllib.parse import parse_qsl

from .common import block_until_released, fork, gate, intercept
from .setup import is_released, note

# isort: split
# Only now, when the clocks have been set.
from tidegate.wsgi import GateMiddleware


def handler(environ, start_response):
    query = _query(environ)
    name = query.get("name")
    if name:
        note("start", name)
        try:
            if "fork" in query:
                fork(query["fork"])
            if "blocking" in query:
                block_until_released(name)
            while "held" in query and not is_released(name):
                time.sleep(0.01)
            time.sleep(float(query.get("seconds", 0)))
        finally:
            note("end", name)
    return _answer(start_response, 200, b"")


gated = GateMiddleware(handler, gate=gate, metrics_path="/metrics")


def app(environ, start_response):
    if answer := intercept(environ["PATH_INFO"], _query(environ)):
        return _answer(start_response, *answer)
    return gated(environ, start_response)


def _query(environ):
    return dict(parse_qsl(environ.get("QUERY_STRING", "")))


def _answer(start_response, status, body):
    start_response(f"{status} {HTTPStatus(status).phrase}", [("Content-Length", str(len(body)))])
    return [body]
