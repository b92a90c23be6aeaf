"""ASGI and WSGI middleware that tells the truth about a service's capacity."""

from .errors import DeadlineExceeded, Overloaded, Reason
from .fanout import Mapped
from .frameworks import protect
from .gate import Gate
from .settings import RequestClass
from .shed_log import Shed
from .snapshot import Estimate, Snapshot
from .ticket import Ticket, current_ticket
from .wire.headers import DEADLINE_HEADERS
from .wire.router import HEALTH_PATHS
from .wire.view import RequestView

__all__ = [
    "DEADLINE_HEADERS",
    "HEALTH_PATHS",
    "DeadlineExceeded",
    "Estimate",
    "Gate",
    "Mapped",
    "Overloaded",
    "Reason",
    "RequestClass",
    "RequestView",
    "Shed",
    "Snapshot",
    "Ticket",
    "current_ticket",
    "protect",
]
