"""The request's body, read so that the watchdog can tell a trickle from a slow upload."""

import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from math import inf
from operator import attrgetter
from time import monotonic
from typing import Any
from wsgiref.types import WSGIEnvironment

from .._runtime import native
from .._runtime.waking import ThreadAlarm
from .._wire.routing import DRAIN_BYTES, DRAIN_SECONDS, UPLOAD_RATE
from . import watchdog
from .connection import Connection, cut_off

# The refused bodies that extra threads are reading.
_read_aside: set[ThreadAlarm] = set()
_MOST_ASIDE = 32


class Upload:
    """Stands in for `wsgi.input`."""

    def __init__(self, stream: Any, stall_seconds: float) -> None:
        self._stream = stream
        self._stall_seconds = stall_seconds
        # Servers block until a read is filled, so ask only for what an honest caller sends in good time.
        self._most = stall_seconds * UPLOAD_RATE / 2 + 1
        self._debt = 0.0  # seconds spent waiting that the bytes received have not paid for
        self.cut_off_at = inf
        self.stalled = False

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and 0 <= size <= self._most:
            return self._timed(self._stream.read, size)
        return self._gather(self._stream.read, size, b"")

    def readline(self, size: int | None = -1) -> bytes:
        return self._gather(self._stream.readline, size, b"\n")

    def readlines(self, hint: int | None = -1) -> list[bytes]:
        lines, size = [], 0
        for line in self:
            lines.append(line)
            size += len(line)
            if hint and 0 < hint <= size:
                break
        return lines

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        if line := self.readline():
            return line
        raise StopIteration

    # Some servers' extras. `__getattr__` would slow every other attribute down.
    seek, tell, close, closed, fileno = (
        property(attrgetter(f"_stream.{name}")) for name in ("seek", "tell", "close", "closed", "fileno")
    )

    def _gather(self, read: Callable[[int], bytes], size: int | None, end: bytes) -> bytes:
        left = inf if size is None or size < 0 else size
        pieces = []
        while left and (piece := self._timed(read, int(min(left, self._most)))):
            pieces.append(piece)
            left -= len(piece)
            if end and piece.endswith(end):
                break
        return b"".join(pieces)

    def _timed(self, read: Callable[[int], bytes], size: int) -> bytes:
        began = monotonic()
        self.cut_off_at = began + self._stall_seconds - self._debt
        try:
            piece = read(size)
        finally:
            self.cut_off_at = inf
        if self.stalled:
            # Gunicorn reports a body that was cut off as one that has ended.
            raise TimeoutError("the request's body arrived too slowly")
        debt = self._debt + monotonic() - began - len(piece) / UPLOAD_RATE
        self._debt = debt if debt > 0 else 0.0
        return piece


def has_body(environ: WSGIEnvironment) -> bool:
    """Whether reading the body could block. Waitress has it whole before it calls the app."""
    announced = environ.get("CONTENT_LENGTH", "") not in ("", "0") or "HTTP_TRANSFER_ENCODING" in environ
    return announced and "waitress.client_disconnected" not in environ


class _Draining:
    stalled = False

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.until = monotonic() + DRAIN_SECONDS

    def check_caller(self, now: float) -> None:
        if now >= self.until:
            self.stalled = True
            cut_off(self._connection, socket.SHUT_RD)


def drain(connection: Connection | None, environ: WSGIEnvironment) -> bool:
    """Drop a refused request's body, within bounds, and say whether it had to be cut off."""
    # Gunicorn has already told a caller who expects it to go on.
    if not has_body(environ) or ("HTTP_EXPECT" in environ and "gunicorn.socket" not in environ):
        return False
    if connection is None:
        # Other servers' streams may block at the body's end.
        if environ.get("SERVER_SOFTWARE") == "Granian":
            _drain_aside(environ["wsgi.input"])
        return False
    draining = _Draining(connection)
    watchdog.watch(draining)
    try:
        _discard(environ["wsgi.input"], draining.until)
    finally:
        del watchdog.watched[id(draining)]
    return draining.stalled


def _drain_aside(stream: Any) -> None:
    """Without a socket nothing can end a blocked read, so it must not be one of the server's threads that reads."""

    def read() -> None:
        _discard(stream, monotonic() + DRAIN_SECONDS)
        _read_aside.discard(done)
        done.ring()

    if len(_read_aside) < _MOST_ASIDE:
        _read_aside.add(done := ThreadAlarm())
        native.start_thread(read)
        done.sleep(DRAIN_SECONDS)


def _discard(stream: Any, until: float) -> None:
    # Each server has its own exceptions for a broken body.
    with suppress(Exception):
        left = DRAIN_BYTES
        while left > 0 and monotonic() < until and (piece := stream.read(2**16)):
            left -= len(piece)
