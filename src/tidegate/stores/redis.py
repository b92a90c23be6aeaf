"""One limit for a fleet. Workers decide on the rows that they last saw, and Redis checks that those still hold."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from .. import native
from ..errors import Reason
from ..policy import claims
from ..policy.flows import CLAIMING, Request
from ..policy.rows import write_row
from .files import digest
from .memory import Worker
from .redis_link import HEARTBEAT, Link, Stored, Unreachable, Write
from .redis_notices import RedisNotices
from .shared import TICK, SharedStore

if TYPE_CHECKING:
    from limits import RateLimitItem

_MOST_FLOWS = 32
_LESSONS_EVERY = 0.25
_RETRY_EVERY = 0.5
# After Redis has lost the rows, this is how long the other workers need to write theirs again.
_REJOINING = 1.5 * HEARTBEAT

_Charge = tuple[Request, "Sequence[RateLimitItem]", tuple[str, str]]


class RedisStore(SharedStore):
    """All I/O is on the keeper and the listener. A request that needs a slot waits for the keeper's round trip."""

    remote = True

    def __init__(self, worker: Worker, label: str | None, url: str, scope: str) -> None:
        super().__init__(worker, label)
        self.scope = scope
        self.turn = self
        self._link = Link(url, worker.name, os.urandom(8).hex())
        self._seen: dict[bytes, Stored] = {}
        self.notices = RedisNotices(self._link, lambda: self.up, self._seen.__contains__)
        self._charges: list[_Charge] = []
        self._changes_written = -1
        self._watching = self._joined = self._rung = False
        self._write_at = self._lessons_at = self._rejoining_until = -inf
        self._scheduler.certain = False
        self._start_keeper()
        native.start_thread(self._listen)

    def __enter__(self) -> None:
        self._worker.lock.acquire()

    def __exit__(self, *error: object) -> None:
        ring = self.up and not self._rung and self._scheduler.pool.changes != self._changes_written
        self._rung = self._rung or ring
        self._worker.lock.release()
        if ring:
            self._ring_keeper()

    def _charge(self, request: Request, rates: "Sequence[RateLimitItem]", key: tuple[str, str]) -> None:
        if not self.up:
            super()._charge(request, rates, key)
        elif rates:
            self._charges.append((request, rates, key))

    def _step(self, now: float) -> float:
        scheduler = self._scheduler
        with self._worker.lock:
            self._rung = False
            self._keep_to_share(now)
            if scheduler.pool.waiting:
                claims.revoke_untaken(scheduler, now)
                claims.review(scheduler, now)
            scheduler.peers.to_wake.clear()
            changed = scheduler.pool.changes != self._changes_written or self._is_tight() > self._watching
            due = now >= self._write_at or (self.up and changed)
        try:
            if self.up and now >= self._lessons_at and not (self._joined and scheduler.claims):
                self._swap_lessons(now)
            if due:
                self._exchange_rows(now)
        except Unreachable as error:
            with self._worker.lock:
                self._write_at = monotonic() + _RETRY_EVERY
                if self.up:
                    self._seen.clear()
                    self._charges.clear()
                    self._go_down(str(error), monotonic())
        return 0.0 if due and self.up else TICK

    def _exchange_rows(self, now: float) -> None:
        scheduler, pool = self._scheduler, self._scheduler.pool
        with self._worker.lock:
            charges, self._charges = self._charges, []
            if any(pool.room(each.route.lane) < 0 for each in scheduler.claims):
                # We have heard since then that others took these slots.
                claims.retract(scheduler, now)
            claimed = scheduler.claims = [each for each in scheduler.claims if each.state == CLAIMING]
            claimed, changes, watching = list(claimed), pool.changes, self._is_tight()
            held = Counter[str]()
            for flow in pool.holding:
                held[digest(flow.route.lane.name)] += len(flow.holders)
            write = Write(
                payload=json.dumps([now, write_row(pool, scheduler.responsive, _MOST_FLOWS)]),
                held=+held,
                watching=watching,
                others_held=sum((each.held for each in self._seen.values()), Counter()),
                # The claims stand as long as the others have taken no more than the slots that they leave free.
                slack=min((max(0, pool.room(each.route.lane)) for each in claimed), default=None),
                has_row=self._joined,
            )
        blocked = [(charge, self._link.charge(*charge[1:])) for charge in charges]
        granted, had_row, rows = self._link.write(write)
        with self._worker.lock:
            now = monotonic()
            for (request, rates, key), seconds in blocked:
                if seconds:
                    self._quota.block(rates[0], seconds, *key)
                    scheduler.leave(request, Reason.RATE_LIMITED, now, seconds)
                    scheduler.outbox.append(request)
            if not self.up or (self._joined and not had_row):
                self._rejoining_until = now + _REJOINING
            if not self.up:
                self._come_up()
                scheduler.certain = False
            self._joined = granted or had_row
            self._absorb_all(rows, now)
            if granted:
                self._changes_written, self._watching, self._write_at = changes, watching, now + HEARTBEAT
                claims.confirm(scheduler, claimed)
            else:
                claims.retract(scheduler, now)
            claims.review(scheduler, now)

    def _absorb_all(self, rows: list[bytes], now: float) -> None:
        present = {self._absorb(row, now) for row in rows}
        for worker in self._seen.keys() - present:
            del self._seen[worker]
            self._scheduler.peers.forget(worker)
        if now >= self._rejoining_until:
            self._known_workers = self._scheduler.peers.workers
        self._keep_to_share(now)

    def _absorb(self, text: bytes, now: float) -> bytes:
        worker, _, rest = text.partition(b" ")
        known = self._seen.get(worker)
        if worker == self._link.worker:
            return worker
        try:
            stored = Stored.read(rest, newer_than=known)
            if stored:
                # Redis counts its holdings even if we cannot read the rest, so we must expect them.
                self._seen[worker] = stored
                written_at, row = json.loads(stored.payload)
                self._scheduler.peers.absorb(worker, row, now - stored.age - written_at)
        except (ValueError, TypeError, RecursionError) as error:
            self._scheduler.peers.forget(worker)
            self._ignore_row(worker, error)
        return worker

    def _keep_to_share(self, now: float) -> None:
        if self.up:
            rejoining = now < self._rejoining_until
            self._scheduler.pool.bound("outage", self._share() + self._scheduler.peers.held if rejoining else None)
        else:
            self._keep_to_share_alone(now)

    def _is_tight(self) -> bool:
        """Whether this worker must hear of every change: an old row could make it refuse or wait for nothing."""
        pool = self._scheduler.pool
        return pool.waiting > 0 or any(pool.room(lane) <= 0 for lane in pool.lanes)

    def _swap_lessons(self, now: float) -> None:
        self._lessons_at = now + _LESSONS_EVERY
        with self._worker.lock:
            ours = self._take_lessons()
        theirs = self._link.swap_lessons(ours)
        with self._worker.lock:
            self._learn(theirs)

    def _listen(self) -> None:
        sleep = native.original("time", "sleep")
        while not self._closing:
            with suppress(Unreachable):
                for text in self._link.listen(lambda: self._closing):
                    self._hear(text)
            sleep(_RETRY_EVERY)

    def _hear(self, text: bytes | None) -> None:
        """Take in a changed row. None says that changes may have been missed."""
        if text is None:
            self._write_at = -inf
            self._ring_keeper()
        elif not text.startswith(self._link.worker):
            with self:
                if self.up:
                    now = monotonic()
                    self._absorb(text, now)
                    self._keep_to_share(now)
                    claims.review(self._scheduler, now)
            self._worker.wake()

    def _leave(self) -> None:
        with suppress(Unreachable):
            if self.up:
                self._swap_lessons(monotonic())
                self._link.leave()
