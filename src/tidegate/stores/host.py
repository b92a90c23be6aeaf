"""One limit for the workers on a host, which decide in turn under a file lock."""

import marshal
from fcntl import LOCK_UN, flock
from functools import cached_property
from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from ..policy import claims
from ..policy.rows import FORMAT, IDLE_ROW, Entry, write_row
from .board import QUEUED_AT, ROW_BYTES, SEATED, TAKEN, TRY_LOCK, WRITES, Board
from .memory import Worker
from .notices import HostNotices
from .shared import TICK, SharedStore

if TYPE_CHECKING:
    from .quota import Quota

_MOST_FLOWS = 32
# A turn takes microseconds, so a few tries usually outlast it. After those the keeper takes over.
_TRIES = 20
_RETRY_AFTER = 0.0005
# A lock that is kept for this long, with nothing written, belongs to a worker that has been stopped.
_STUCK = 1.0
# When the files have been deleted, this is how long the other workers need to reach the new ones.
_MOVING = 1.0
_LEFT_BEHIND = "left behind"


class HostStore(SharedStore):
    def __init__(self, worker: Worker, label: str, scope: str) -> None:
        super().__init__(worker, label)
        assert self._board is not None
        self.scope = scope
        self.turn = self
        self.notices = HostNotices(lambda: self._board)
        self._lock = worker.lock
        self._pool = worker.scheduler.pool
        self._locked = False
        self._failing_since = self._moved_at = inf
        self._writes_when_failing = -1
        self._start_reading()
        self._read_lessons(self._board)
        self._start_keeper()

    def __enter__(self) -> None:
        self._lock.acquire()
        board = self._board
        if board is None:
            return
        try:
            try:
                flock(board.lock, TRY_LOCK)
                self._locked = True
            except BlockingIOError:
                self._locked = self.up and any(board.try_lock() for _ in range(_TRIES))
            counters, pool = board.counters, self._pool
            if not (self._locked and self._settled) or (
                counters[WRITES] != self._writes_read
                # Changed rows cannot matter while nobody waits and every class would still have room.
                and (
                    pool.waiting
                    or counters[QUEUED_AT] > self._writes_read
                    or pool.held + counters[TAKEN] - self._taken_read >= pool.room_for_all
                )
            ):
                self._catch_up(board)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        board = self._board
        try:
            if board is None:
                return
            if not self._locked:
                if self.up and self._pool.changes != self._changes_written:
                    self._ring_keeper()
                return
            try:
                if self._pool.changes != self._changes_written:
                    self._write(board)
            finally:
                self._locked = False
                flock(board.lock, LOCK_UN)
            to_wake = self._scheduler.peers.to_wake
            while to_wake:
                if isinstance(seat := to_wake.pop(), int):
                    board.ring(seat)
        finally:
            self._lock.release()

    @cached_property
    def _quota(self) -> "Quota":
        from .quota import TABLE_BYTES, Quota, WindowTable

        try:
            memory = self._board.map("rates", TABLE_BYTES) if self._board else None
        except OSError as error:
            self._ignore_fault(error)
            memory = None
        return Quota(WindowTable(monotonic, memory), monotonic)

    def _start_reading(self) -> None:
        self._settled = False  # the last turn had the lock, and left nothing to decide again
        self._writes_read = self._changes_written = -1
        self._taken_read = self._held_written = 0
        self._seat_writes: list[int] = []
        self._lessons_read = 0

    def _move_to(self, board: Board) -> None:
        super()._move_to(board)
        peers = self._scheduler.peers
        # Until the others have moved too, their slots count as those of a class that nobody knows.
        left_behind = Entry("", "", None, peers.held, 0.0, 0.0, 0.0)
        peers.forget_all()
        peers.absorb(_LEFT_BEHIND, (FORMAT, True, [left_behind]))
        self._moved_at = monotonic()
        self._start_reading()
        vars(self).pop("_quota", None)

    def _catch_up(self, board: Board) -> None:
        scheduler = self._scheduler
        if not self._locked:
            self._settled = False
            if self.up:
                scheduler.certain = False
                self._read(board)
            return
        self._read(board)
        if not self._settled:
            self._settled = scheduler.certain = True
            self._failing_since = inf
            if not self.up:
                self._come_up()
                self._pool.bound("outage", None)
            claims.retract(scheduler, monotonic())
        if self._pool.waiting != scheduler.peers.waiting:
            claims.review(scheduler, monotonic())

    def _read(self, board: Board) -> None:
        peers, before = self._scheduler.peers, self._seat_writes
        writes, seat_writes = board.counters[WRITES], board.seat_writes()
        before += [0] * (len(seat_writes) - len(before))
        for seat, written in enumerate(seat_writes):
            if written != before[seat] and seat != board.seat:
                row = board.read_row(seat)
                if row is None and not self._locked:
                    continue
                before[seat] = written
                try:
                    if row is None:
                        raise ValueError("its checksum is wrong")
                    if row:
                        peers.absorb(seat, IDLE_ROW if row == SEATED else marshal.loads(row))
                        continue
                except (ValueError, EOFError, TypeError) as error:
                    self._ignore_row(seat, error)
                peers.forget(seat)
        if self._locked:
            self._writes_read, self._taken_read = writes, board.counters[TAKEN]

    def _write(self, board: Board) -> None:
        pool, scheduler = self._pool, self._scheduler
        held, waiting = pool.held - scheduler.peers.held, pool.waiting - scheduler.peers.waiting
        row = SEATED
        if held or waiting:
            row = marshal.dumps(write_row(pool, scheduler.responsive, _MOST_FLOWS), 4)
            if len(row) > ROW_BYTES:
                row = marshal.dumps(write_row(pool, scheduler.responsive, 1), 4)
        counters = board.counters
        # First the counters, so that they never understate the rows, even if this worker is killed now.
        if held > self._held_written:
            counters[TAKEN] += held - self._held_written
            self._taken_read += held - self._held_written
        if waiting:
            counters[QUEUED_AT] = counters[WRITES] + 1
        if counters[WRITES] == self._writes_read:
            self._writes_read += 1
        board.write_row(board.seat, row)
        self._changes_written, self._held_written = pool.changes, held

    def _step(self, now: float) -> float:
        scheduler = self._scheduler
        with self:
            if now - self._moved_at > _MOVING:
                self._moved_at = inf
                scheduler.peers.forget(_LEFT_BEHIND)
            if self._board and self._locked:
                claims.revoke_untaken(scheduler, now)
                self._read_lessons(self._board)
                if self._pool.waiting != scheduler.peers.waiting or not scheduler.responsive:
                    # Writing the row again shows that this worker is still there for its waiters.
                    self._changes_written = -1
                    claims.review(scheduler, now)
                self._board.add_lessons(self._take_lessons())
                self._lessons_read = self._board.lessons_written()
                return TICK
            writes = self._board.counters[WRITES] if self._board else 0
            if writes != self._writes_when_failing or self._failing_since == inf:
                self._failing_since, self._writes_when_failing = now, writes
            if not self.up:
                self._keep_to_share_alone(now)
            elif now - self._failing_since > _STUCK:
                self._go_down("another worker keeps it locked", now)
                self._start_reading()
            return _RETRY_AFTER if self.up else TICK

    def _read_lessons(self, board: Board) -> None:
        self._learn(board.read_lessons(self._lessons_read))
        self._lessons_read = board.lessons_written()
