"""One thread's way to Redis. All that it asks is a script, which is one round trip on a server and a cluster alike."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from hashlib import sha1
from time import monotonic
from typing import Any

from redis.exceptions import NoPermissionError, NoScriptError

from .redis_address import Address


class Unreachable(Exception):
    """Its text never holds a password."""


class Denied(Unreachable):
    """The user lacks a permission."""


class Connection:
    """Threads do not share one, because gevent's locks and sockets belong to one thread."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._client: Any = None
        self._round_trips = deque[float](maxlen=8)
        self.closings = 0

    @property
    def round_trip(self) -> float:
        """The least of the last few, as the rest also hold waits for the interpreter and for a new connection."""
        return min(self._round_trips, default=0.0)

    def run(self, script: str, keys: Sequence[str | bytes], arguments: Sequence[object] = ()) -> Any:
        """`keys` are all that the script touches, and lie in one hash slot."""
        with self.reaching() as client:
            began = monotonic()
            try:
                result = client.evalsha(_name_of(script), len(keys), *keys, *arguments)
            except NoScriptError:
                began = monotonic()
                result = client.eval(script, len(keys), *keys, *arguments)
            self._round_trips.append(monotonic() - began)
            return result

    @contextmanager
    def reaching(self) -> Iterator[Any]:
        """Gives the client. After any failure the next one is new, as the address may by then lead elsewhere."""
        try:
            client = self._client = self._client or self._address.connect()
            yield client
        except Exception as error:  # not all of a cluster client's errors are RedisErrors
            self.close()
            # A cluster's client wraps what its first node said.
            cause = error.__cause__ if isinstance(error.__cause__, NoPermissionError) else error
            text = self._address.without_passwords(f"{type(cause).__name__}: {cause}")[:200]
            if not self._address.kind and (type(error).__name__ == "MovedError" or "MOVED " in text):
                text += ', so this is a cluster: write "redis+cluster://"'
            raise (Denied if isinstance(cause, NoPermissionError) else Unreachable)(text) from None

    def close(self) -> None:
        client, self._client = self._client, None
        self.closings += 1
        if client is not None:
            with suppress(Exception):
                if self._address.kind == "cluster":
                    client.disconnect_connection_pools()
                else:
                    client.connection_pool.disconnect()


@cache
def _name_of(script: str) -> str:
    return sha1(script.encode(), usedforsecurity=False).hexdigest()
