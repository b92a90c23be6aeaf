"""A bound on any job queue. `integrations.rq` and `integrations.celery` are built on the same parts."""

from .generic import Backlog

__all__ = ["Backlog"]
