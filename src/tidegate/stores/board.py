"""The memory that a host's workers share. Each has a seat, with a row, a bell and a tally for every class.

A seat's counters stay when its worker dies, and the next worker to take it counts on from them.
"""

import fcntl
import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, Final
from zlib import crc32

from .. import native
from ..policy import tally as cells
from ..policy.flows import Lane
from . import files

SEATS: Final = 256
ROW_BYTES: Final = 8184
_LAYOUT: Final = 1

# The board starts with counters that only ever rise.
WRITES: Final = 0
TAKEN: Final = 1  # slots that rows have grown by
QUEUED_AT: Final = 2  # the last write that showed a waiter
_SEATS_USED: Final = 3
_LESSONS: Final = 4
_SEAT_WRITES: Final = 8  # each seat's last write
_ROW_HEAD: Final = struct.Struct("=II")  # the row's length and checksum
_ROWS_AT: Final = 8 * (_SEAT_WRITES + SEATS)
_ROW_STRIDE: Final = _ROW_HEAD.size + ROW_BYTES
_LESSONS_AT: Final = _ROWS_AT + SEATS * _ROW_STRIDE
_LESSON_BYTES: Final = 256
_LESSONS_KEPT: Final = 1024
_SIZE: Final = _LESSONS_AT + _LESSONS_KEPT * _LESSON_BYTES
_JOIN_SECONDS: Final = 1.0

TRY_LOCK: Final = fcntl.LOCK_EX | fcntl.LOCK_NB
# The row of a worker that holds no slot and has no waiter.
SEATED: Final = b"-"


class Board:
    """Writes need `lock`. Nobody ever blocks on it, because its holder may have been stopped."""

    def __init__(self, label: str, gate_name: str) -> None:
        self.directory = files.open_directory(label, gate_name)
        self._memory = files.map_file(self.directory / f"board-{_LAYOUT}", _SIZE)
        self.counters = memoryview(self._memory)[:_ROWS_AT].cast("Q")
        self._tallies: dict[str, memoryview[float]] = {}
        self.lock = files.open_file(self.directory / "lock")
        self.bell = -1
        try:
            self._take_seat()
        except OSError:
            self.close()
            raise

    def try_lock(self) -> bool:
        try:
            fcntl.flock(self.lock, TRY_LOCK)
        except BlockingIOError:
            return False
        return True

    def unlock(self) -> None:
        fcntl.flock(self.lock, fcntl.LOCK_UN)

    def ring(self, seat: int) -> None:
        files.ring(self._bell_of(seat))

    def is_intact(self) -> bool:
        """False once something has deleted the files."""
        return os.path.exists(self._bell_of(self.seat))

    def occupied_seats(self) -> list[int]:
        return [seat for seat in range(self.counters[_SEATS_USED]) if self._head(seat)[0]]

    def dead_seats(self) -> list[int]:
        return [seat for seat in self.occupied_seats() if not files.ring(self._bell_of(seat), b"")]

    def vacate(self, seat: int) -> None:
        for tally in self.directory.glob(f"tally-{_LAYOUT}-*"):
            descriptor = files.open_file(tally)
            os.pwrite(descriptor, bytes(8 * cells.GAUGES), 8 * cells.SIZE * seat)
            os.close(descriptor)
        self.write_row(seat, b"")

    def seat_writes(self) -> list[int]:
        return self.counters[_SEAT_WRITES : _SEAT_WRITES + self.counters[_SEATS_USED]].tolist()

    def write_row(self, seat: int, row: bytes) -> None:
        at = _ROWS_AT + seat * _ROW_STRIDE
        self._memory[at : at + 8 + len(row)] = _ROW_HEAD.pack(len(row), crc32(row)) + row
        counters = self.counters
        counters[_SEAT_WRITES + seat] = counters[WRITES] = counters[WRITES] + 1

    def read_row(self, seat: int) -> bytes | None:
        """Empty for a vacant seat, and None for a row that is damaged or is being written."""
        length, checksum = self._head(seat)
        at = _ROWS_AT + seat * _ROW_STRIDE + _ROW_HEAD.size
        row = self._memory[at : at + min(length, ROW_BYTES)]
        return row if crc32(row) == checksum else None

    def lessons_written(self) -> int:
        return self.counters[_LESSONS]

    def read_lessons(self, first: int) -> list[bytes]:
        end = self.counters[_LESSONS]
        numbers = range(max(first, end - _LESSONS_KEPT), end)
        places = (_LESSONS_AT + number % _LESSONS_KEPT * _LESSON_BYTES for number in numbers)
        return [self._memory[at : at + _LESSON_BYTES] for at in places]

    def add_lessons(self, lessons: Sequence[bytes]) -> None:
        for lesson in lessons:
            if len(lesson) <= _LESSON_BYTES:
                at = _LESSONS_AT + self.counters[_LESSONS] % _LESSONS_KEPT * _LESSON_BYTES
                self._memory[at : at + _LESSON_BYTES] = lesson.ljust(_LESSON_BYTES)
                self.counters[_LESSONS] += 1

    def share_tally(self, lane: Lane) -> None:
        """Move the lane's tally to this worker's seat."""
        if lane.name not in self._tallies:
            path = self.directory / f"tally-{_LAYOUT}-{files.digest(lane.name)}"
            tallies = memoryview(files.map_file(path, 8 * cells.SIZE * SEATS)).cast("d")
            own: Any = tallies[self.seat * cells.SIZE : (self.seat + 1) * cells.SIZE]
            for cell, value in enumerate(lane.tally):
                own[cell] = value if cell < cells.GAUGES else own[cell] + value
            self._tallies[lane.name] = tallies
            lane.tally = own

    def totals(self, lane: Lane) -> Sequence[float]:
        if lane.name not in self._tallies:
            return list(lane.tally)
        every: list[Any] = self._tallies[lane.name][: self.counters[_SEATS_USED] * cells.SIZE].tolist()
        totals = [sum(every[cell :: cells.SIZE]) for cell in range(cells.SIZE)]
        queues = zip(every[cells.WAITING :: cells.SIZE], every[cells.OLDEST_ARRIVAL :: cells.SIZE], strict=True)
        totals[cells.OLDEST_ARRIVAL] = min((arrival for waiting, arrival in queues if waiting), default=0.0)
        return totals

    def close(self) -> None:
        """Closing the bell is what tells the others that this worker has gone."""
        for descriptor in (self.lock, self.bell):
            with suppress(OSError):
                os.close(descriptor)
        self.lock = self.bell = -1

    def _take_seat(self) -> None:
        give_up_at = monotonic() + _JOIN_SECONDS
        while not self.try_lock():
            if monotonic() > give_up_at:
                raise TimeoutError("another worker keeps the store locked")
            native.original("time", "sleep")(0.0002)
        try:
            for seat in self.dead_seats():
                self.vacate(seat)
            free = (seat for seat in range(SEATS) if not files.ring(self._bell_of(seat), b""))
            self.seat = next(free, SEATS)
            if self.seat == SEATS:
                raise OSError(f"a host store has room for {SEATS} workers")
            with suppress(FileExistsError):
                os.mkfifo(self._bell_of(self.seat), 0o600)
            self.bell = os.open(self._bell_of(self.seat), os.O_RDWR | os.O_NONBLOCK)
            self.counters[_SEATS_USED] = max(self.counters[_SEATS_USED], self.seat + 1)
            self.write_row(self.seat, SEATED)
        finally:
            self.unlock()

    def _bell_of(self, seat: int) -> str:
        return f"{self.directory}/bell-{seat}"

    def _head(self, seat: int) -> tuple[int, ...]:
        return _ROW_HEAD.unpack_from(self._memory, _ROWS_AT + seat * _ROW_STRIDE)
