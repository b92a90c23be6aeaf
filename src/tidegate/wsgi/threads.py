"""How many requests the server can have inside this process at once."""

import sys
from math import inf
from wsgiref.types import WSGIEnvironment

from .._runtime import native


def count_threads(environ: WSGIEnvironment) -> float:
    """The worker's threads: 1 for a sync worker, and infinite under gevent or where the server does not say."""
    if "uwsgi.version" in environ:
        return inf if "gevent" in sys.modules["uwsgi"].opt else int(sys.modules["uwsgi"].cores)
    if native.under_gevent():
        return inf
    if not environ.get("wsgi.multithread"):
        return 1
    channel = getattr(environ.get("waitress.client_disconnected"), "__self__", None)
    return getattr(getattr(channel, "adj", None), "threads", None) or getattr(_gunicorn_config(), "threads", inf)


def count_workers() -> float:
    """The server's processes, or infinite where it does not say."""
    if "uwsgi" in sys.modules:
        return int(sys.modules["uwsgi"].numproc)
    return getattr(_gunicorn_config(), "workers", 1 if "waitress.server" in sys.modules else inf)


def _gunicorn_config() -> object:
    # Gunicorn gives the app no way to ask, but its worker is up the stack.
    frame = sys._getframe().f_back
    while frame and not frame.f_globals.get("__name__", "").startswith("gunicorn.workers."):
        frame = frame.f_back
    return getattr(frame.f_locals.get("self"), "cfg", None) if frame else None
