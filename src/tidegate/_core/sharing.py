"""What workers tell each other besides their rows: changed settings, and the requests that callers may ask about."""

import json
from dataclasses import fields, replace
from datetime import timedelta
from math import inf
from time import monotonic, thread_time
from typing import Any
from weakref import proxy

from .._config.settings import Changes, RequestClass, Settings
from .._runtime import native
from .._stores.mailbox import Mailbox
from . import positions
from .engine import Engine, Listener
from .names import digest

_LIST_EVERY = 0.1
# A long queue is listed less often, so that listing never takes more than this share of a core.
_LIST_SHARE = 0.01
_SHARE_EVERY = 0.5


class Sharing(Listener):
    lists_requests = False

    def __init__(self, engine: Engine) -> None:
        self._engine: Engine = proxy(engine)
        self._lock = native.new_lock()
        self._known = _to_text(engine.settings)
        # Workers that started with other settings are another release, which a live change must not override.
        self._original = self._known
        self._changed = self._unposted = False
        self._share_at = -inf
        self._listed, self._list_at = -1, -inf

    def configure(self, changes: Changes) -> None:
        if unknown := sorted(changes.keys() - Changes.__optional_keys__):
            known = ", ".join(sorted(Changes.__optional_keys__))
            raise TypeError(f"configure() cannot change {unknown[0]}=: it takes {known}")
        engine = self._engine
        # Either way of giving the classes replaces the other.
        others: dict[str, Any] = {"routes": None, "classes": None} if changes.keys() & {"routes", "classes"} else {}
        with self._lock:
            engine.configure(replace(engine.settings, **{**others, **changes}))
            self._known = _to_text(engine.settings)
            self._changed = self._unposted = True

    def upkeep(self) -> None:
        now, mailbox = monotonic(), self._engine.store.mailbox
        if mailbox and self.lists_requests and now >= self._list_at:
            self._post_listing(mailbox, now)
        if mailbox and (self._unposted or now >= self._share_at):
            self._share_settings(mailbox, now)

    def _post_listing(self, mailbox: Mailbox, now: float) -> None:
        changes = self._engine.scheduler.pool.changes
        if changes != self._listed:
            began = thread_time()
            listing = positions.list_requests(self._engine, now)
            self._list_at = now + max(_LIST_EVERY, (thread_time() - began) / _LIST_SHARE)
            if mailbox.post_queue(listing, now):
                self._listed = changes

    def _share_settings(self, mailbox: Mailbox, now: float) -> None:
        self._share_at = now + _SHARE_EVERY
        known, overwrite = self._known, self._unposted
        posted = mailbox.share_settings(digest(self._original), known if self._changed else None, overwrite)
        with self._lock:
            if posted is None or known is not self._known:
                return
            self._changed, self._unposted = True, False
            if posted != known:
                self._known = posted
                self._engine.configure(_from_text(posted))


def _to_text(settings: Settings) -> str:
    def plain(value: object) -> object:
        if isinstance(value, timedelta):
            return value.total_seconds()
        assert isinstance(value, Settings | RequestClass)
        given = ((field.name, getattr(value, field.name)) for field in fields(value) if field.compare)
        return {name: each for name, each in given if each is not ...}

    return json.dumps(settings, default=plain)


def _from_text(text: str) -> Settings:
    given = json.loads(text)
    return Settings(**{**given, "classes": given["classes"] and [RequestClass(**each) for each in given["classes"]]})
