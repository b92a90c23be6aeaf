"""One limit for a fleet. Workers decide on the rows that they last saw, and Redis checks that those still hold."""

import json
import os
import sys
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from logging import WARNING
from math import inf
from time import monotonic

from .._config.errors import Reason
from .._policy import pending
from .._policy.flows import NO_CAP, PENDING
from .._policy.plans import Journal, Name
from .._policy.rows import MOST_FLOWS, Entry, write_row
from .._runtime import native
from .files import digest
from .keeper import TICK, Keeper
from .protocol import Worker
from .redis_address import Address
from .redis_connection import Denied, Unreachable
from .redis_link import HEARTBEAT, LEASE, Link, Reply, Stored, Write
from .redis_mailbox import RedisMailbox
from .redis_rates import RedisRates
from .redis_shares import Holdings, ServerShares, Shares, bequeath, even_out, even_share

_SAMPLES_EVERY = 0.25
_RETRY_EVERY = 0.5
# After an outage, this is how long the other workers need to write their rows again.
_REJOINING = 2 * HEARTBEAT
# The class of slots that a busy worker takes ahead. Nobody knows it, so they only count against the limit.
_AHEAD = "\0ahead"
_LEAST_ACL = "grant it ~tidegate:* &tidegate:* and the commands that tidegate's manual lists"


class RedisStore:
    """All I/O is on the keeper and the listener. A request that needs a slot waits for the keeper's round trip."""

    remote = True

    def __init__(self, worker: Worker, label: str | None, address: Address, scope: str) -> None:
        self._keeper = keeper = Keeper(worker, label, scope)
        self.tally, self.follow_settings, self.close = keeper.tally, keeper.follow_settings, keeper.close
        self._worker = worker
        self._scheduler = worker.scheduler
        self.scope = scope
        self.transaction = self
        self._link = Link(address, worker.name, os.urandom(8).hex())
        self._seen: dict[bytes, Stored] = {}
        self.mailbox = RedisMailbox(self._link, lambda: self.up, self._seen.__contains__)
        self.rates = RedisRates(self._link, lambda: keeper.up)
        self._journal = self._scheduler.pool.journal = Journal(self._scheduler.pool.holding)
        self._changes_written = -1
        self._watching = self._joined = self._rung = False
        self._write_at = self._written_at = self._samples_at = self._back_at = -inf
        self._has_rates = self._checked = self._denied = self._cannot_publish = self._cannot_listen = False
        # The last row that Redis took, and then any that it has not answered.
        self._written: list[Counter[str]] = []
        self._echoed = 0  # the last of our own writes that the listener has heard
        # From the start of an outage until the other workers are back.
        self._shares: Shares | ServerShares | None = None
        self._gained = 0  # slots from this server's other workers since then, less those passed to them
        self._scheduler.rows_are_current = False
        if native.under_gevent():
            # Threads that all import gevent's loop and resolver for the first time can deadlock on its import locks.
            _ = sys.modules["gevent"].get_hub().resolver
        self._keeper.start(self)
        native.start_thread(self._listen)

    @property
    def up(self) -> bool:
        return self._keeper.up

    def __enter__(self) -> None:
        self._worker.lock.acquire()

    def __exit__(self, *error: object) -> None:
        ring = self.up and not self._rung and self._has_news()
        self._rung = self._rung or ring
        self._worker.lock.release()
        if ring:
            self._keeper.ring()

    def follow_move(self) -> None:
        """The rows are in Redis, so nothing is lost."""

    def step(self, now: float) -> float:
        scheduler = self._scheduler
        with self._worker.lock:
            self._rung = False
            self._keep_to_share(now)
            if scheduler.pool.waiting:
                pending.revoke_untaken(scheduler, now)
                pending.review(scheduler, now)
            scheduler.peers.to_wake.clear()
            changed = self._has_news() or self._must_watch() > self._watching
            due = now >= self._write_at or (self.up and changed)
        try:
            if due and not self._checked:
                self._check_permissions()
            if self.up and now >= self._samples_at and not (self._joined and scheduler.pending):
                self._swap_samples(now)
            if due:
                self._exchange_rows(monotonic())
        except Unreachable as error:
            self._fail(error)
        return 0.0 if due and self.up else TICK

    def _has_news(self) -> bool:
        scheduler = self._scheduler
        may_keep = not (scheduler.pending or scheduler.pool.waiting) and monotonic() < scheduler.granted_until
        return scheduler.pool.changes != self._changes_written and not may_keep

    def _slots_to_take_ahead(self, now: float) -> int:
        """While requests come many a tick and half the gate is free, most of them need not wait for a round trip."""
        scheduler, pool = self._scheduler, self._scheduler.pool
        is_busy = scheduler.pending and now - self._written_at < TICK
        if not is_busy or self._has_rates or self._shares or pool.reserves or self._must_watch():
            return 0
        held = pool.held - scheduler.peers.held
        return max(0, min(held, pool.limit // 2 - pool.held, self._even_share() - held))

    def _check_permissions(self) -> None:
        may_publish = self._link.check_permissions()
        if not may_publish:
            self._warn_of_channels("the user may not publish")
        self._checked, self._cannot_publish = True, not may_publish

    @property
    def _lacks_channels(self) -> bool:
        return self._cannot_publish or self._cannot_listen

    def _warn_of_channels(self, why: object) -> None:
        if not self._lacks_channels:
            self._worker.log.add(
                WARNING,
                f"cannot use channels in {self.scope} ({why}), so it polls. The limit holds, but hand-overs are "
                "slower. The user needs &tidegate:* +publish +subscribe +ping",
            )

    def _fail(self, error: Unreachable) -> None:
        self._checked = False
        if self.up and self._written:
            # The listener may not yet have taken in the last rows that Redis sent.
            native.original("time", "sleep")(TICK)
        with self._worker.lock:
            now = monotonic()
            self._write_at = now + _RETRY_EVERY
            why = f"{error}; {_LEAST_ACL}" if isinstance(error, Denied) else str(error)
            if isinstance(error, Denied) and not self._denied:
                self._denied = True
                if not self.up:
                    self._worker.log.add(WARNING, f"cannot use {self.scope} ({why})")
            if self.up:
                self._divide_the_limit()
                self._seen.clear()
                self.rates.unsent.clear()
                self._keeper.go_down(why, now, self._bound_by_shares())

    def _divide_the_limit(self) -> None:
        if self._shares is None and not self._written:
            self._shares = ServerShares(self._keeper.shared)
        elif self._shares is None:
            others = {worker: Holdings(stored.held, self._tenants_of(worker)) for worker, stored in self._seen.items()}
            exact = not (self._lacks_channels and self._is_tight())
            # If we have not heard of the write that got no answer, neither have the others.
            rows = self._written if self._lacks_channels or self._echoed == self._link.sequence else self._written[:1]
            own = [Holdings(held, self._journal.held(confirmed=not later)) for later, held in enumerate(rows)]
            self._shares = Shares(self._link.worker, own, others, exact=exact)
            bequeath(self._keeper.shared, self._shares.of_limit(self._scheduler.pool.rules.concurrency))

    def _tenants_of(self, worker: bytes) -> dict[Name, int] | None:
        plans = self._scheduler.peers.plans.get(worker)
        return {} if plans is None else None if plans.is_behind else plans.all_held()

    def _pages_read(self, tenants: Collection[Name]) -> dict[bytes, list[int]]:
        read = {}
        for worker, stored in self._seen.items():
            if plans := self._scheduler.peers.plans.get(worker):
                read[worker] = [plans.number, *map(plans.held, tenants)]
            elif stored.has_plans():  # in a row that we cannot read
                read[worker] = [0] * (1 + len(tenants))
        return read

    def _exchange_rows(self, now: float) -> None:
        scheduler, pool = self._scheduler, self._scheduler.pool
        with self._worker.lock:
            charges, self.rates.unsent = self.rates.unsent, []
            self._has_rates |= bool(charges)
            if any(min(pool.room(each.route.request_class), each.flow.owner.room()) < 0 for each in scheduler.pending):
                # We have heard since then that others took these slots.
                pending.retract(scheduler, now)
            asked_for = scheduler.pending = [each for each in scheduler.pending if each.state == PENDING]
            asked_for, changes, watching = list(asked_for), pool.changes, self._must_watch()
            held = Counter({digest(each.name): each.held - each.held_elsewhere for each in pool.classes})
            row = write_row(pool, scheduler.responsive, MOST_FLOWS, now)
            if ahead := self._slots_to_take_ahead(now):
                held[digest(_AHEAD)] = ahead
                row[2].insert(0, Entry(_AHEAD, "", None, ahead, 0.0, 0.0, 0.0))
            scheduler.granted, scheduler.granted_until, sent_at = held.total(), -inf, now
            owners = {(each.route.request_class.name, each.tenant): each.flow.owner for each in asked_for}
            shares = {
                name: max(0, int(tenant.cap) - tenant.held + tenant.held_elsewhere)
                for name, tenant in owners.items()
                if tenant.cap != inf
            }
            known = set(self._seen)
            write = Write(
                payload=json.dumps([now, row]),
                held=+held,
                watching=watching,
                others_held=sum((each.held for each in self._seen.values()), Counter()),
                # The pending slots are ours unless the others have since taken more than the slots left over.
                slack=min((max(0, pool.room(each.route.request_class) - ahead) for each in asked_for), default=None),
                has_row=self._joined,
                page=self._journal.page_to_keep(),
                tenants_shares=shares,
                pages_read=self._pages_read(shares),
                any_class=not any(each.rules.cap or each.rules.reserved for each in pool.classes),
            )
        charged = self.rates.send(charges)
        self._written[1:] = [write.held] if self._written else []
        reply = self._link.write(write)
        granted, had_row = reply.granted, reply.had_row
        with self._worker.lock:
            now = monotonic()
            scheduler.peers.round_trip = self._link.connection.round_trip + TICK * self._lacks_channels
            self.rates.remember(charges, charged)
            for (_, request, _), (seconds, _) in zip(charges, charged, strict=True):
                if seconds and not request.arrival.promised:
                    scheduler.leave(request, Reason.RATE_LIMITED, now, seconds)
                    scheduler.outbox.append(request)
            if not self.up or (self._joined and not had_row):
                self._divide_the_limit()
                self._back_at, self._denied = now, False
            elif granted and not self._written:
                bequeath(self._keeper.shared, None)
            self._written = [write.held] if granted else self._written[:1]
            if not self.up:
                self._keeper.come_up()
                scheduler.rows_are_current = False
            self._joined = granted or had_row
            self._absorb_all(reply, known, now)
            if granted:
                self._journal.confirm(write.page)
                self._changes_written, self._watching, self._written_at = changes, watching, now
                self._write_at = now + (TICK if self._lacks_channels else HEARTBEAT)
                if ahead:
                    # They are given back with the next write.
                    scheduler.granted_until, self._changes_written = sent_at + TICK, -1
                pending.confirm(scheduler, asked_for)
            else:
                pending.retract(scheduler, now)
            if reply.lost_pages:
                self._journal.start_again()
            if reply.lost_pages or any(self._is_behind(each) for each in self._seen.keys() - write.pages_read.keys()):
                self._write_at = -inf
            pending.review(scheduler, now)

    def _is_behind(self, worker: bytes) -> bool:
        """Whether we have missed pages of its plans. Our next write fetches them."""
        plans = self._scheduler.peers.plans.get(worker)
        return plans is not None and plans.is_behind

    def _absorb_all(self, reply: Reply, known: set[bytes], now: float) -> None:
        """A worker that was not `known` before the write may have joined since Redis answered it."""
        present = {self._absorb(row, now, reply.pages) for row in reply.rows}
        for worker in (known & self._seen.keys()) - present:
            del self._seen[worker]
            self._scheduler.peers.forget(worker)
        self._keep_to_share(now)

    def _absorb(self, text: bytes, now: float, missed: Mapping[bytes, list[str]]) -> bytes:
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
                peers, round_trip = self._scheduler.peers, stored.round_trip()
                under_way = (round_trip + self._link.connection.round_trip) / 2
                peers.absorb(worker, row, now, now - stored.age - under_way - written_at)
                peers.round_trips[worker] = round_trip
            if worker in missed and self._is_behind(worker):
                self._scheduler.peers.plans[worker].catch_up(missed[worker])
        except (ValueError, TypeError, RecursionError) as error:
            self._scheduler.peers.forget(worker)
            self._keeper.ignore_row(worker, error)
        return worker

    def _keep_to_share(self, now: float) -> None:
        if self._shares is None:
            return
        back_for = now - self._back_at if self.up else 0.0
        # A worker that has not come back may be dead, or may still be using its share.
        if back_for > _REJOINING and (back_for > LEASE or all(each in self._seen for each in self._shares.others)):
            self._shares, self._gained = None, 0
            bequeath(self._keeper.shared, None)
        self._bound_by_shares()
        self._scheduler.dispatch(now)

    def _bound_by_shares(self) -> int | None:
        """Give the pool this worker's shares, on top of what it knows the others to hold. Returns that of the limit."""
        pool, shares = self._scheduler.pool, self._shares
        share = shares.of_limit(pool.rules.concurrency) if shares else None
        if share is not None and isinstance(shares, Shares):
            usable = owned = max(0, share + self._gained)
            if self._keeper.shared and not self.up:
                new, usable = even_out(self._keeper.shared, owned, pool.held)
                self._gained += new - owned
            share = usable
        elif self._denied and not self._written:
            # Unlike an outage this will not pass, and every server would take the whole limit.
            share = 0
        for each in pool.classes:
            each.outage_cap = NO_CAP
            if shares and each.rules.cap:
                elsewhere = sum(stored.held[digest(each.name)] for stored in self._seen.values())
                each.outage_cap = shares.of_class(each.name, each.rules.cap) + elsewhere
        pool.share_tenants_caps(shares.of_tenant if shares else None)
        pool.bound("outage", None if share is None else share + self._scheduler.peers.held)
        return share

    def _must_watch(self) -> bool:
        """Also true if the shares in an outage would depend on what this worker holds."""
        pool = self._scheduler.pool
        if self._is_tight() or any(each.rules.cap for each in pool.classes):
            return True
        return pool.held - self._scheduler.peers.held > self._even_share()

    def _even_share(self) -> int:
        rank = sum(worker < self._link.worker for worker in self._seen)
        return even_share(self._scheduler.pool.rules.concurrency, rank, len(self._seen) + 1)

    def _is_tight(self) -> bool:
        """Whether this worker must hear of every change: an old row could make it refuse or wait for nothing."""
        pool = self._scheduler.pool
        return (
            pool.waiting > 0
            or pool.counts_more_than_slots
            or any(pool.room(request_class) <= 0 for request_class in pool.classes)
        )

    def _swap_samples(self, now: float) -> None:
        self._samples_at = max(now + _SAMPLES_EVERY, self._link.next_chore_at())
        with self._worker.lock:
            ours = self._keeper.take_samples()
        theirs = self._link.swap_samples(ours)
        with self._worker.lock:
            self._keeper.learn(theirs)

    def _listen(self) -> None:
        sleep = native.original("time", "sleep")
        failing_since = inf
        while not self._keeper.closing:
            try:
                for text in self._link.listen(lambda: self._keeper.closing):
                    failing_since, self._cannot_listen = inf, False
                    self._hear(text)
            except Unreachable as error:
                failing_since = min(failing_since, monotonic()) if self.up else inf
                # It is no outage if writes go on, as they do through a proxy that has no channels.
                if self._written_at > failing_since + (0 if isinstance(error, Denied) else HEARTBEAT):
                    self._warn_of_channels(error)
                    self._cannot_listen, self._write_at = True, -inf
            sleep(_RETRY_EVERY)

    def _hear(self, text: bytes | None) -> None:
        """Take in a changed row. None says that changes may have been missed."""
        if text is None:
            self._write_at = -inf
            self._keeper.ring()
        elif text.startswith(self._link.worker):
            self._echoed = max(self._echoed, int(text.split(b" ", 4)[3]))
        else:
            with self:
                if self.up:
                    now = monotonic()
                    if self._is_behind(self._absorb(text, now, {})):
                        self._write_at = -inf
                    self._keep_to_share(now)
                    pending.review(self._scheduler, now)
            self._worker.wake()

    def leave(self) -> None:
        with suppress(Unreachable):
            if self.up:
                self._swap_samples(monotonic())
                self._link.leave()
        self._link.connection.close()
