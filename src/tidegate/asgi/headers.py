"""Reads an ASGI request's headers."""

from collections.abc import Iterator, Mapping
from math import inf
from typing import Any

from .._core.admission import Admission
from .._wire.headers import BadHeader, Terms
from .._wire.routing import Routing
from .._wire.view import RequestView
from .types import Scope

_DEADLINE = b"x-deadline-ms"


class HeaderReader:
    def __init__(self, routing: Routing) -> None:
        self._routing = routing
        self._readers = {name.encode(): read for name, read in routing.readers.items()}

    def read(self, scope: Scope) -> Terms:
        """It raises `BadHeader` if the gate enforces."""
        terms, readers = Terms(), self._readers
        try:
            for name, value in scope["headers"]:
                if name in readers:
                    readers[name](terms, value.decode("latin-1"))
        except BadHeader:
            if self._routing.enforce:
                raise
        return terms


def with_deadline(scope: Scope, admission: Admission) -> list[tuple[bytes, bytes]]:
    """The request's headers, with the time that is left in place of the caller's deadline."""
    headers = [header for header in scope["headers"] if header[0] != _DEADLINE]
    if admission.deadline != inf:
        headers.append((_DEADLINE, b"%d" % admission.milliseconds_at_start()))
    return headers


def view_of(scope: Scope, path: str) -> RequestView:
    return RequestView(scope["method"], path or "/", scope, _as_text)


def _as_text(scope: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    return ((name.decode("latin-1"), value.decode("latin-1")) for name, value in scope["headers"])
