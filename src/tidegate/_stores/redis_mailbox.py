"""The mailbox of a fleet."""

from collections.abc import Callable
from contextlib import suppress
from math import inf
from time import monotonic

from .mailbox import SETTINGS_LEASE
from .redis_link import LEASE, Link, Unreachable, connect

_KEEP_QUEUES = 3600
_READ_EVERY = 0.1
_POST = """
local time = redis.call('TIME')
redis.call('HSET', KEYS[1], ARGV[1], string.format('%.6f ', time[1] + time[2] / 1e6 - ARGV[2]) .. ARGV[3])
redis.call('EXPIRE', KEYS[1], ARGV[4])
"""


class RedisMailbox:
    def __init__(self, link: Link, is_up: Callable[[], bool], is_alive: Callable[[bytes], bool]) -> None:
        self._link = link
        self._is_up = is_up
        self._is_alive = is_alive
        self._queues = f"{link.prefix}:queues"
        self._post = link.redis.register_script(_POST)
        # Requests read through a client of their own, because gevent's sockets belong to one thread.
        self._reader = connect(link.url)
        self._listings: list[tuple[bytes, float]] = []
        self._read_at = -inf

    def post_queue(self, listing: bytes, made_at: float) -> bool:
        with suppress(Unreachable), self._link.reaching():
            if self._is_up():
                self._post([self._queues], [self._link.worker, monotonic() - made_at, listing, _KEEP_QUEUES])
                return True
        return False

    def read_queues(self) -> list[tuple[bytes, float]]:
        if monotonic() >= self._read_at:
            listings: list[tuple[bytes, float]] = []
            with suppress(Unreachable, ValueError), self._link.reaching():
                listings = self._read() if self._is_up() else []
            self._listings, self._read_at = listings, monotonic() + _READ_EVERY
        return self._listings

    def share_settings(self, topic: str, ours: str | None, overwrite: bool) -> str | None:
        key = f"{self._link.prefix}:settings:{topic}"
        with suppress(Unreachable), self._link.reaching(), self._link.redis.pipeline(transaction=False) as commands:
            if self._is_up():
                if ours:
                    commands.set(key, ours, nx=not overwrite)
                commands.expire(key, SETTINGS_LEASE)
                commands.get(key)
                posted = commands.execute()[-1]
                return str(posted.decode()) if posted else None
        return None

    def _read(self) -> list[tuple[bytes, float]]:
        with self._reader.pipeline(transaction=False) as commands:
            commands.time()
            commands.hgetall(self._queues)
            (seconds, microseconds), posted = commands.execute()
        now, listings = monotonic(), []
        for worker, text in posted.items():
            made_at, _, listing = text.partition(b" ")
            age = seconds + microseconds / 1e6 - float(made_at)
            if worker == self._link.worker:
                continue
            if age < LEASE or self._is_alive(worker):
                listings.append((listing, now - age))
            else:
                self._reader.hdel(self._queues, worker)
        return listings
