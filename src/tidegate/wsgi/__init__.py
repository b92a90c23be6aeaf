"""The gate as WSGI middleware, for sync workers, threads and gevent."""

from .middleware import GateMiddleware

__all__ = ["GateMiddleware"]
