"""Other limiters, each set up to admit every request."""

import threading
from time import monotonic

import bulklink
import flask
import flask_limiter
import slowapi
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from slowapi.middleware import SlowAPIASGIMiddleware
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

ENDLESS = "1000000000/hour"


def bulkhead():
    return bulklink.AsyncBulkhead(label="bench", parallelism=8, waiting_room=100)


def metered_semaphore(app):
    """What people write by hand: a semaphore and five meters. It reads no header and matches no route."""
    registry, slots = CollectorRegistry(), threading.BoundedSemaphore(8)
    running, waiting = (Gauge(name, name, registry=registry) for name in ("running", "waiting"))
    waits, services = (Histogram(name, name, registry=registry) for name in ("waits", "services"))
    admitted = Counter("admitted", "admitted", registry=registry)

    def middleware(environ, start_response):
        arrived = monotonic()
        waiting.inc()
        slots.acquire(timeout=30)
        waiting.dec()
        started = monotonic()
        waits.observe(started - arrived)
        admitted.inc()
        running.inc()
        try:
            return app(environ, start_response)
        finally:
            running.dec()
            services.observe(monotonic() - started)
            slots.release()

    return middleware


def starlette_app():
    async def run(request):
        await request.body()
        return Response(b"ok")

    return Starlette(routes=[Route("/agents/{id}/runs", run, methods=["POST"])])


def with_slowapi(app):
    app.state.limiter = slowapi.Limiter(lambda request: "caller", default_limits=[ENDLESS], key_style="endpoint")
    app.add_middleware(SlowAPIASGIMiddleware)
    return app


def flask_app():
    app = flask.Flask("bench")
    app.post("/agents/<id>/runs")(lambda id: flask.request.get_data() and "ok")
    return app


def with_flask_limiter(app):
    app.limiter = flask_limiter.Limiter(lambda: "caller", app=app, default_limits=[ENDLESS], storage_uri="memory://")
    return app
