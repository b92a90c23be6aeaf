"""What a request's socket can tell that WSGI cannot: how long it sat in the backlog, and whether anyone is there."""

import select
import socket
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from wsgiref.types import WSGIEnvironment

from .._runtime import native

_LAST_DATA_RECEIVED = struct.Struct("52xI")  # tcpi_last_data_recv in Linux's tcp_info, in ms
_TCP_INFO = getattr(socket, "TCP_INFO", None) if sys.platform == "linux" else None
_TCP = socket.IPPROTO_TCP
_HUNG_UP = getattr(select, "POLLRDHUP", 0)

Connection = socket.socket | int


def find_socket(environ: WSGIEnvironment) -> Connection | None:
    """The request's socket or its descriptor, where the server lets us have one."""
    found: Connection | None = environ.get("gunicorn.socket")
    if found is not None:
        return found
    if "uwsgi.version" in environ:
        return int(sys.modules["uwsgi"].connection_fd())
    channel = getattr(environ.get("waitress.client_disconnected"), "__self__", None)
    return getattr(channel, "socket", None)


def backlog_age(connection: Connection) -> float | None:
    """Seconds since the request's last byte came, or None if the socket cannot say."""
    if _TCP_INFO is None:
        return None
    try:
        if isinstance(connection, int):
            with _borrowed(connection) as borrowed:
                return backlog_age(borrowed)
        info = connection.getsockopt(_TCP, _TCP_INFO, _LAST_DATA_RECEIVED.size)
        milliseconds: int = _LAST_DATA_RECEIVED.unpack(info)[0]
        return milliseconds / 1000
    except (OSError, struct.error):
        return None


def proxy_age(request_start: str) -> float | None:
    """Seconds since a proxy stamped `X-Request-Start`, in seconds, milliseconds or microseconds."""
    try:
        stamp = float(request_start[:40].split(",")[0].strip().removeprefix("t="))
    except ValueError:
        return None
    for per_second in (1, 1e3, 1e6):
        if 1e9 < stamp / per_second < 1e11:
            return max(0.0, time.time() - stamp / per_second)
    return None


def caller_left(connection: Connection) -> bool:
    if not _HUNG_UP:
        return False
    # gevent's poll drops the flag.
    poll = native.original("select", "poll")()
    try:
        poll.register(connection, _HUNG_UP)
    except (OSError, ValueError):  # the server has closed it
        return True
    return bool(poll.poll(0))


def cut_off(connection: Connection, how: int = socket.SHUT_RDWR) -> None:
    """End any read or write that is blocked on the caller."""
    with suppress(OSError, ValueError), _borrowed(connection) as borrowed:
        borrowed.shutdown(how)


def reset_on_close(connection: Connection) -> None:
    """Where only the connection's end marks the response's, this is the one way to say that it is incomplete."""
    with suppress(OSError, ValueError), _borrowed(connection) as borrowed:
        borrowed.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


@contextmanager
def _borrowed(connection: Connection) -> Iterator[socket.socket]:
    descriptor = connection if isinstance(connection, int) else connection.fileno()
    borrowed = native.original("_socket", "socket")(socket.AF_INET, socket.SOCK_STREAM, 0, descriptor)
    try:
        yield borrowed
    finally:
        borrowed.detach()
