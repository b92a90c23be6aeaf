"""The memory that a host's workers share. Each has a seat, with a row, a bell and a tally for every class.

A seat's counters stay when its worker dies, and the next worker to take it counts on from them.
"""

import fcntl
import os
import shutil
import struct
from collections.abc import Sequence
from contextlib import suppress
from mmap import mmap
from pathlib import Path
from typing import Any, Final
from zlib import crc32

from ..policy import tally as cells
from ..policy.lanes import Lane
from . import files

SEATS: Final = 256
ROW_BYTES: Final = 8184
_LAYOUT: Final = 2
# Releases that count different things must not write to one file, although they share the slots.
_TALLY: Final = f"tally-{cells.SIZE}"

# The board starts with counters that only ever rise.
WRITES: Final = 0
TAKEN: Final = 1  # slots that rows have grown by
QUEUED_AT: Final = 2  # the last write that showed a waiter
_LESSONS: Final = 3
_SEAT_WRITES: Final = 8  # each seat's last write
_ROW_HEAD: Final = struct.Struct("=II")  # the row's length and checksum
_ROWS_AT: Final = 8 * (_SEAT_WRITES + SEATS)
_ROW_STRIDE: Final = _ROW_HEAD.size + ROW_BYTES
_LESSONS_AT: Final = _ROWS_AT + SEATS * _ROW_STRIDE
_LESSON_BYTES: Final = 256
_LESSONS_KEPT: Final = 1024
# A byte for each seat, which is 0 until its first worker comes.
_STATES_AT: Final = _LESSONS_AT + _LESSONS_KEPT * _LESSON_BYTES
_VACANT: Final = 1
_OCCUPIED: Final = 2
_SIZE: Final = _STATES_AT + SEATS

TRY_LOCK: Final = fcntl.LOCK_EX | fcntl.LOCK_NB
# The row of a worker that holds no slot and has no waiter.
SEATED: Final = b"-"


class Board:
    """Writes need `lock`. Nobody ever blocks on it, because its holder may have been stopped."""

    def __init__(self, label: str, gate_name: str) -> None:
        self.directory = files.open_directory(label, gate_name)
        self._opened: dict[Path, int] = {}  # the inode of each file in use
        self._tallies: dict[str, memoryview[float]] = {}
        self._folder = self.lock = self.bell = -1
        try:
            self._folder = os.open(self.directory, os.O_RDONLY)
            self._memory = self.map(f"board-{_LAYOUT}", _SIZE)
            self.counters = memoryview(self._memory)[:_ROWS_AT].cast("Q")
            self.lock = self._watch(self.directory / "lock", files.open_file(self.directory / "lock"))
            self.vacate_dead_seats()
            self._take_seat()
        except OSError:
            self.close()
            raise

    def map(self, name: str, size: int) -> mmap:
        path = self.directory / name
        descriptor = files.open_file(path)
        try:
            memory = files.map_file(descriptor, size)
            self._watch(path, descriptor)
            return memory
        finally:
            files.close(descriptor)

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
        """False once something has deleted a file, even if another worker has since made one of its name."""
        try:
            for seat in self.occupied_seats():
                os.stat(self._bell_of(seat))
            return all(path.stat().st_ino == inode for path, inode in list(self._opened.items()))
        except FileNotFoundError:
            return False

    def discard(self) -> None:
        """Delete what is left of a damaged board, so that all of its workers move to the same new one."""
        with suppress(OSError):
            if os.path.samestat(self.directory.stat(), os.fstat(self._folder)):
                shutil.rmtree(self.directory.rename(f"{self.directory}-{os.getpid()}"))

    def occupied_seats(self) -> list[int]:
        return [seat for seat, state in enumerate(self._states()) if state == _OCCUPIED]

    def dead_seats(self) -> list[int]:
        bells = {seat: self._bell_of(seat) for seat in self.occupied_seats()}
        return [seat for seat, bell in bells.items() if not files.ring(bell, b"") and os.path.exists(bell)]

    def vacate_dead_seats(self) -> None:
        """Does nothing while another worker has the lock."""
        if self.try_lock():
            try:
                for seat in self.dead_seats():
                    self._vacate(seat)
            finally:
                self.unlock()

    def seat_writes(self) -> list[int]:
        return self.counters[_SEAT_WRITES : _SEAT_WRITES + len(self._states())].tolist()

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
            name = f"{_TALLY}-{files.digest(lane.name)}"
            tallies = memoryview(self.map(name, 8 * cells.SIZE * SEATS)).cast("d")
            own: Any = tallies[self.seat * cells.SIZE : (self.seat + 1) * cells.SIZE]
            for cell, value in enumerate(lane.tally):
                own[cell] = value if cell < cells.GAUGES else own[cell] + value
            self._tallies[lane.name] = tallies
            lane.tally = own

    def totals(self, lane: Lane) -> Sequence[float]:
        if lane.name not in self._tallies:
            return list(lane.tally)
        every: list[Any] = self._tallies[lane.name][: len(self._states()) * cells.SIZE].tolist()
        totals = [sum(every[cell :: cells.SIZE]) for cell in range(cells.SIZE)]
        queues = zip(every[cells.WAITING :: cells.SIZE], every[cells.OLDEST_ARRIVAL :: cells.SIZE], strict=True)
        totals[cells.OLDEST_ARRIVAL] = min((arrival for waiting, arrival in queues if waiting), default=0.0)
        return totals

    def close(self) -> None:
        """Closing the bell is what tells the others that this worker has gone."""
        for descriptor in (self._folder, self.lock, self.bell):
            with suppress(OSError):
                files.close(descriptor)
        self._folder = self.lock = self.bell = -1

    def _take_seat(self) -> None:
        """Without the board's lock, so that a worker can join while a stopped one has that."""
        for seat in range(SEATS):
            if self._memory[_STATES_AT + seat] != _OCCUPIED and self._try_seat(seat):
                self.seat = seat
                return
        raise OSError(f"a host store has room for {SEATS} workers")

    def _try_seat(self, seat: int) -> bool:
        claim = files.open_file(self.directory / f"seat-{seat}")
        try:
            fcntl.flock(claim, TRY_LOCK)
            if self._memory[_STATES_AT + seat] == _OCCUPIED:
                return False
            bell = self._bell_of(seat)
            with suppress(FileExistsError):
                os.mkfifo(bell, 0o600)
            self.bell = self._watch(Path(bell), os.open(bell, os.O_RDWR | os.O_NONBLOCK))
            self._memory[_STATES_AT + seat] = _OCCUPIED
            return True
        except BlockingIOError:
            return False
        finally:
            files.close(claim)

    def _vacate(self, seat: int) -> None:
        for tally in self.directory.glob(f"{_TALLY}-*"):
            descriptor = files.open_file(tally)
            os.pwrite(descriptor, bytes(8 * cells.GAUGES), 8 * cells.SIZE * seat)
            files.close(descriptor)
        self.write_row(seat, b"")
        self._memory[_STATES_AT + seat] = _VACANT

    def _states(self) -> bytes:
        """Up to the last seat that has ever been used."""
        return self._memory[_STATES_AT:_SIZE].rstrip(b"\0")

    def _watch(self, path: Path, descriptor: int) -> int:
        self._opened[path] = os.fstat(descriptor).st_ino
        return descriptor

    def _bell_of(self, seat: int) -> str:
        return f"{self.directory}/bell-{seat}"

    def _head(self, seat: int) -> tuple[int, ...]:
        return _ROW_HEAD.unpack_from(self._memory, _ROWS_AT + seat * _ROW_STRIDE)
