"""One limit for the workers on a host, which decide one at a time under a file lock."""

import marshal
from fcntl import LOCK_UN, flock
from functools import cached_property
from math import inf
from time import monotonic

from .._policy import pending
from .._policy.plans import Journal
from .._policy.rows import FORMAT, IDLE_ROW, MOST_FLOWS, Entry, write_row
from .keeper import TICK, Keeper
from .mailbox import HostMailbox
from .protocol import Rates, Worker
from .shared_memory import IDLE, QUEUED_AT, ROW_BYTES, TAKEN, TRY_LOCK, WRITES, SharedMemory

# A transaction takes microseconds, so a few tries usually outlast it. After those the keeper takes over.
_TRIES = 20
_RETRY_AFTER = 0.0005
# A lock that is kept for this long, with nothing written, belongs to a worker that has been stopped.
_STUCK = 1.0
# When the files have been deleted, this is how long the other workers need to reach the new ones.
_MOVING = 1.0
_LEFT_BEHIND = "left behind"
# It follows a shortened row. `marshal` ignores it, so release 0.1.0 reads the short one.
_SEE_FILE = b"the whole row is in its file"


class HostStore:
    remote = False

    def __init__(self, worker: Worker, label: str, scope: str) -> None:
        self._keeper = keeper = Keeper(worker, label, scope)
        self.tally, self.follow_settings, self.close = keeper.tally, keeper.follow_settings, keeper.close
        self._worker = worker
        self._scheduler = worker.scheduler
        assert self._keeper.shared is not None
        self.scope = scope
        self.transaction = self
        self.mailbox = HostMailbox(lambda: self._keeper.shared)
        self._lock = worker.lock
        self._pool = worker.scheduler.pool
        self._locked = False
        self._failing_since = self._moved_at = inf
        self._writes_when_failing = -1
        self._start_reading()
        self._read_samples(self._keeper.shared)
        self._keeper.start(self)

    @property
    def up(self) -> bool:
        return self._keeper.up

    def __enter__(self) -> None:
        self._lock.acquire()
        shared = self._keeper.shared
        if shared is None:
            return
        try:
            try:
                flock(shared.lock, TRY_LOCK)
                self._locked = True
            except BlockingIOError:
                self._locked = self.up and any(shared.try_lock() for _ in range(_TRIES))
            counters, pool = shared.counters, self._pool
            if not (self._locked and self._settled) or (
                counters[WRITES] != self._writes_read
                # Changed rows cannot matter while nobody waits and every class would still have room.
                and (
                    pool.waiting
                    or pool.counts_more_than_slots
                    or counters[QUEUED_AT] > self._writes_read
                    or pool.held + counters[TAKEN] - self._taken_read >= pool.room_for_all
                )
            ):
                self._catch_up(shared)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        shared = self._keeper.shared
        try:
            if shared is None:
                return
            if not self._locked:
                # A keeper that has failed to get the lock tries again by itself. Ringing would make it spin.
                if self.up and self._pool.changes != self._changes_written and self._failing_since == inf:
                    self._keeper.ring()
                return
            try:
                if self._pool.changes != self._changes_written:
                    self._write(shared)
            finally:
                self._locked = False
                flock(shared.lock, LOCK_UN)
            to_wake = self._scheduler.peers.to_wake
            while to_wake:
                if isinstance(index := to_wake.pop(), int):
                    shared.ring(index)
        finally:
            self._lock.release()

    @cached_property
    def rates(self) -> Rates:
        from .windows import TABLE_BYTES, RateWindows, WindowTable

        try:
            memory = self._keeper.shared.map("rates", TABLE_BYTES) if self._keeper.shared else None
        except OSError as error:
            self._keeper.log_fault(error)
            memory = None
        return RateWindows(WindowTable(monotonic, memory), monotonic)

    def _start_reading(self) -> None:
        self._settled = False  # the last transaction had the lock, and left nothing to decide again
        self._writes_read = self._changes_written = -1
        self._taken_read = self._held_written = 0
        self._row_versions: list[int] = []
        self._samples_read = 0
        if self._pool.journal:
            self._pool.journal.start_again()

    def leave(self) -> None:
        """The others notice when this worker's pipe closes."""

    def follow_move(self) -> None:
        peers = self._scheduler.peers
        # Until the others have moved too, their slots count as those of a class that nobody knows.
        left_behind = Entry("", "", None, peers.held, 0.0, 0.0, 0.0)
        peers.forget_all()
        peers.absorb(_LEFT_BEHIND, (FORMAT, True, [left_behind]), monotonic())
        self._moved_at = monotonic()
        self._start_reading()
        vars(self).pop("rates", None)

    def _catch_up(self, shared: SharedMemory) -> None:
        scheduler = self._scheduler
        if not self._locked:
            self._settled = False
            if self.up:
                scheduler.rows_are_current = False
                self._read(shared)
            return
        self._read(shared)
        if not self._settled:
            self._settled = scheduler.rows_are_current = True
            self._failing_since = inf
            if not self.up:
                self._keeper.come_up()
                self._pool.bound("outage", None)
            pending.retract(scheduler, monotonic())
        if self._pool.waiting != scheduler.peers.waiting:
            pending.review(scheduler, monotonic())

    def _read(self, shared: SharedMemory) -> None:
        peers, before = self._scheduler.peers, self._row_versions
        writes, row_versions = shared.counters[WRITES], shared.row_versions()
        before += [0] * (len(row_versions) - len(before))
        for index, written in enumerate(row_versions):
            if written != before[index] and index != shared.index:
                row = shared.read_row(index)
                if row and row.endswith(_SEE_FILE):
                    row = shared.read_long_row(index) or (row if self._locked else None)
                if row is None and not self._locked:
                    continue
                before[index] = written
                try:
                    if row is None:
                        raise ValueError("its checksum is wrong")
                    if row:
                        peers.absorb(index, IDLE_ROW if row == IDLE else marshal.loads(row), monotonic())
                        if (plans := peers.plans.get(index)) and plans.is_behind:
                            if self._locked:
                                plans.catch_up(shared.read_pages(index, plans.number))
                            else:
                                before[index] = -1
                        continue
                except (ValueError, EOFError, TypeError) as error:
                    self._keeper.ignore_row(index, error)
                peers.forget(index)
        if self._locked:
            self._writes_read, self._taken_read = writes, shared.counters[TAKEN]

    def _write(self, shared: SharedMemory) -> None:
        pool, scheduler = self._pool, self._scheduler
        held, waiting = pool.held - scheduler.peers.held, pool.waiting - scheduler.peers.waiting
        row = IDLE
        if held or waiting or pool.demand:
            row = marshal.dumps(write_row(pool, scheduler.responsive, MOST_FLOWS, monotonic()), 4)
            if pool.journal:
                self._keep_page(shared, pool.journal)
            if len(row) > ROW_BYTES:
                try:
                    shared.write_long_row(row)
                    ending = _SEE_FILE
                except OSError as error:
                    self._keeper.log_fault(error)
                    ending = b""
                row = marshal.dumps(write_row(pool, scheduler.responsive, 1, 0.0, with_plans=False), 4) + ending
        elif pool.journal:
            pool.journal.start_again()
        counters = shared.counters
        # First the counters, so that they never understate the rows, even if this worker is killed now.
        if held > self._held_written:
            counters[TAKEN] += held - self._held_written
            self._taken_read += held - self._held_written
        if waiting:
            counters[QUEUED_AT] = counters[WRITES] + 1
        if counters[WRITES] == self._writes_read:
            self._writes_read += 1
        shared.write_row(shared.index, row)
        self._changes_written, self._held_written = pool.changes, held

    def _keep_page(self, shared: SharedMemory, journal: Journal) -> None:
        page = journal.page_to_keep()
        try:
            if page.number != page.after:
                shared.keep_page(page)
            journal.confirm(page)
        except OSError as error:
            self._keeper.log_fault(error)
            journal.start_again()

    def step(self, now: float) -> float:
        scheduler = self._scheduler
        with self:
            if now - self._moved_at > _MOVING:
                self._moved_at = inf
                scheduler.peers.forget(_LEFT_BEHIND)
            if self._keeper.shared and self._locked:
                pending.revoke_untaken(scheduler, now)
                self._read_samples(self._keeper.shared)
                if self._pool.waiting != scheduler.peers.waiting or not scheduler.responsive:
                    # Writing the row again shows that this worker is still there for its waiters.
                    self._changes_written = -1
                    pending.review(scheduler, now)
                self._keeper.shared.add_samples(self._keeper.take_samples())
                self._samples_read = self._keeper.shared.samples_written()
                return TICK
            writes = self._keeper.shared.counters[WRITES] if self._keeper.shared else 0
            if writes != self._writes_when_failing or self._failing_since == inf:
                self._failing_since, self._writes_when_failing = now, writes
            if not self.up:
                self._keeper.keep_to_share_alone(now)
            elif now - self._failing_since > _STUCK:
                self._keeper.go_down("another worker keeps it locked", now)
                self._start_reading()
            return _RETRY_AFTER if self.up else TICK

    def _read_samples(self, shared: SharedMemory) -> None:
        self._keeper.learn(shared.read_samples(self._samples_read))
        self._samples_read = shared.samples_written()
