"""The gate as ASGI middleware, for asyncio and trio."""

from .middleware import GateMiddleware

__all__ = ["GateMiddleware"]
