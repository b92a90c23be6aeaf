"""From the `store` setting to a store: checked at start-up, and opened at first use, after any fork."""

import re
import sys
from collections.abc import Callable
from logging import INFO, WARNING
from typing import TYPE_CHECKING, NamedTuple

from . import servers
from .memory import MemoryStore
from .origins import Origin
from .protocol import Store, Worker

if TYPE_CHECKING:
    from .redis_address import Address

_FORMS = 'use None, "memory://", "host://NAME", "redis://HOST:PORT/DB" ("rediss://" for TLS) or a client of redis-py'


class Choice(NamedTuple):
    kind: str  # "server" if the setting leaves it open, else "memory", "host" or "redis"
    scope: str  # safe to show
    address: "Address | None" = None
    origin: Origin | None = None  # for "server" and "memory", whose scope does not tell gates apart

    def place(self, name: str) -> str:
        """Two gates of this name share a limit if they have the same place."""
        is_found_by_name = (
            self.kind == "server" and name != "default" and not servers.is_preloading() and servers.master_pid()
        )
        return self.scope if self.origin is None or is_found_by_name else str(self.origin)

    def __repr__(self) -> str:
        return self.scope


def check_store(store: object) -> Choice:
    """No message repeats the setting, as it may hold a password."""
    if store is None:
        return Choice("server", "server", origin=Origin())
    if any(each.__module__.partition(".")[0] == "redis" for each in type(store).__mro__):
        from .redis_address import from_client

        return _redis_at(from_client(store))
    if not isinstance(store, str):
        raise TypeError(f"store= must be text, not {type(store).__name__}: {_FORMS}")
    scheme, separator, rest = store.strip().partition("://")
    scheme = scheme.lower().replace("valkey", "redis")
    if separator and scheme == "memory" and not rest.strip("/"):
        return Choice("memory", "memory", origin=Origin())
    if scheme == "host" and re.fullmatch(r"[\w.-]{1,100}/*", rest):
        return Choice("host", f"host://{rest.rstrip('/').lower()}")
    if separator and re.fullmatch(r"unix|rediss?(\+sentinel|\+cluster)?", scheme):
        return _check_redis(scheme, rest)
    raise ValueError(f"store= is not recognised: {_FORMS}")


def open_store(choice: Choice, worker: Worker, clock: Callable[[], float]) -> Store:
    master = None if choice.kind == "memory" else servers.master_pid()
    store: Store = MemoryStore(worker, clock)
    concurrency = worker.scheduler.pool.rules.concurrency
    if choice.kind in ("host", "redis") or master is not None:
        try:
            store = _open_shared(choice, worker, master)
        except OSError as error:
            worker.log.add(
                WARNING,
                f"cannot share its slots ({error}), so concurrency={concurrency} applies to each worker by itself. "
                "Set TIDEGATE_DIR to a directory that can be written, or use a Redis store.",
            )
    worker.log.add(INFO, f"has concurrency={concurrency}, scope={store.scope}")
    return store


def _open_shared(choice: Choice, worker: Worker, master: int | None) -> Store:
    from .files import digest, server_label

    can_share_files = sys.platform in ("linux", "darwin")
    if address := choice.address:
        from .redis import RedisStore

        if master is not None and can_share_files:
            try:
                return RedisStore(worker, f"{server_label(master)}-redis", address, choice.scope)
            except OSError as error:
                worker.log.add(WARNING, f"cannot add up its workers' metrics ({error}): set TIDEGATE_DIR")
        return RedisStore(worker, None, address, choice.scope)
    if not can_share_files:
        raise OSError(f"the host store needs Linux or macOS, not {sys.platform}")

    from .host import HostStore

    if choice.kind == "host":
        return HostStore(worker, f"named-{digest(choice.scope)}", choice.scope)
    assert master is not None
    if choice.origin is None or worker.name != "default":
        return HostStore(worker, server_label(master), "host")
    return HostStore(worker._replace(name=choice.origin.use()), server_label(master), "host")


def _check_redis(scheme: str, rest: str) -> Choice:
    try:
        from .redis_address import from_url
    except ImportError:
        raise ImportError("store= names Redis, which needs tidegate's `redis` extra: pip install redis") from None
    return _redis_at(from_url(scheme, rest))


def _redis_at(address: "Address") -> Choice:
    return Choice("redis", repr(address), address)
