"""The memory that a host's workers share. Each has an index, with a row, a pipe and a tally for every class.

A worker's counters stay when it dies, and the next worker to take its index counts on from them. Workers of every
release meet here during a deploy, so the names of the files must not change.
"""

import fcntl
import os
import shutil
import struct
from collections.abc import Sequence
from contextlib import suppress
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any, Final
from zlib import crc32

from .._policy import tally as cells
from .._policy.flows import ClassState
from .._policy.plans import Page
from . import files

MOST_WORKERS: Final = 256
ROW_BYTES: Final = 8184
_LAYOUT: Final = 2
# Releases that count different things must not write to one file, although they share the slots.
_TALLY: Final = f"tally-{cells.SIZE}"

# The memory starts with counters that only ever rise.
WRITES: Final = 0
TAKEN: Final = 1  # slots that rows have grown by
QUEUED_AT: Final = 2  # the last write that showed a waiter
_SAMPLES: Final = 3
_ROW_VERSIONS: Final = 8  # each worker's last write
_ROW_HEAD: Final = struct.Struct("=II")  # the row's length and checksum
_ROWS_AT: Final = 8 * (_ROW_VERSIONS + MOST_WORKERS)
_ROW_STRIDE: Final = _ROW_HEAD.size + ROW_BYTES
_SAMPLES_AT: Final = _ROWS_AT + MOST_WORKERS * _ROW_STRIDE
_SAMPLE_BYTES: Final = 256
_SAMPLES_KEPT: Final = 1024
# A byte for each index, which is 0 until its first worker comes.
_STATES_AT: Final = _SAMPLES_AT + _SAMPLES_KEPT * _SAMPLE_BYTES
_VACANT: Final = 1
_OCCUPIED: Final = 2
_SIZE: Final = _STATES_AT + MOST_WORKERS

TRY_LOCK: Final = fcntl.LOCK_EX | fcntl.LOCK_NB
# The row of a worker that holds no slot and has no waiter.
IDLE: Final = b"-"


class SharedMemory:
    """Writes need `lock`. Nobody ever blocks on it, because its holder may have been stopped."""

    def __init__(self, label: str, gate_name: str) -> None:
        self.directory = files.open_directory(label, gate_name)
        self._opened: dict[Path, int] = {}  # the inode of each file in use
        self._tallies: dict[str, memoryview[float]] = {}
        self._folder = self.lock = self.pipe = self._pages = -1
        self._pages_end = 0
        try:
            self._folder = os.open(self.directory, os.O_RDONLY)
            self._memory = self.map(f"board-{_LAYOUT}", _SIZE)
            self.counters = memoryview(self._memory)[:_ROWS_AT].cast("Q")
            self.lock = self._watch(self.directory / "lock", files.open_file(self.directory / "lock"))
            self.clear_dead_workers()
            self._join()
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

    def ring(self, index: int) -> None:
        files.ring(self._pipe_of(index))

    def is_intact(self) -> bool:
        """False once something has deleted a file, even if another worker has since made one of its name."""
        try:
            for index in self.live_indexes():
                os.stat(self._pipe_of(index))
            return all(path.stat().st_ino == inode for path, inode in list(self._opened.items()))
        except FileNotFoundError:
            return False

    def discard(self) -> None:
        """Delete what is left of damaged files, so that all of their workers move to the same new ones."""
        with suppress(OSError):
            if os.path.samestat(self.directory.stat(), os.fstat(self._folder)):
                shutil.rmtree(self.directory.rename(f"{self.directory}-{os.getpid()}"))

    def live_indexes(self) -> list[int]:
        return [index for index, state in enumerate(self._states()) if state == _OCCUPIED]

    def dead_indexes(self) -> list[int]:
        pipes = {index: self._pipe_of(index) for index in self.live_indexes()}
        return [index for index, pipe in pipes.items() if not files.ring(pipe, b"") and os.path.exists(pipe)]

    def clear_dead_workers(self) -> None:
        """Does nothing while another worker has the lock."""
        if self.try_lock():
            try:
                for index in self.dead_indexes():
                    self._vacate(index)
            finally:
                self.unlock()

    def row_versions(self) -> list[int]:
        return self.counters[_ROW_VERSIONS : _ROW_VERSIONS + len(self._states())].tolist()

    def write_row(self, index: int, row: bytes) -> None:
        at = _ROWS_AT + index * _ROW_STRIDE
        self._memory[at : at + 8 + len(row)] = _ROW_HEAD.pack(len(row), crc32(row)) + row
        counters = self.counters
        counters[_ROW_VERSIONS + index] = counters[WRITES] = counters[WRITES] + 1

    def read_row(self, index: int) -> bytes | None:
        """Empty for a vacant index, and None for a row that is damaged or is being written."""
        length, checksum = self._head(index)
        at = _ROWS_AT + index * _ROW_STRIDE + _ROW_HEAD.size
        row = self._memory[at : at + min(length, ROW_BYTES)]
        return row if crc32(row) == checksum else None

    def write_long_row(self, row: bytes) -> None:
        """A row that does not fit goes into a file, which those read who find a shorter one that says so."""
        descriptor = files.open_file(self.directory / f"row-{self.index}")
        try:
            os.pwrite(descriptor, _ROW_HEAD.pack(len(row), crc32(row)) + row, 0)
        finally:
            files.close(descriptor)

    def read_long_row(self, index: int) -> bytes | None:
        with suppress(OSError, struct.error):
            text = (self.directory / f"row-{index}").read_bytes()
            length, checksum = _ROW_HEAD.unpack_from(text)
            row = text[_ROW_HEAD.size : _ROW_HEAD.size + length]
            return row if crc32(row) == checksum else None
        return None

    def keep_page(self, page: Page) -> None:
        """Add to this worker's file of plans. A whole copy starts the file again."""
        if self._pages < 0:
            path = self.directory / f"plans-{self.index}"
            self._pages = self._watch(path, files.open_file(path))
        text, at = f"\0{page.text()}".encode(), self._pages_end if page.after else 0
        if os.pwrite(self._pages, text, at) < len(text):
            raise OSError(f"{self.directory} is full")
        self._pages_end = at + len(text)
        if not page.after:
            os.ftruncate(self._pages, self._pages_end)

    def read_pages(self, index: int, after: int) -> list[str]:
        """A worker's pages since that one, or else all. It needs `lock`, as the file must not shrink meanwhile."""
        with (
            suppress(OSError, ValueError),
            open(f"{self.directory}/plans-{index}", "rb", buffering=0) as file,
            mmap(file.fileno(), 0, access=ACCESS_READ) as pages,
        ):
            return pages[max(0, pages.rfind(b"\0%d " % after)) :].decode().split("\0")[1:]
        return []

    def samples_written(self) -> int:
        return self.counters[_SAMPLES]

    def read_samples(self, first: int) -> list[bytes]:
        end = self.counters[_SAMPLES]
        numbers = range(max(first, end - _SAMPLES_KEPT), end)
        places = (_SAMPLES_AT + number % _SAMPLES_KEPT * _SAMPLE_BYTES for number in numbers)
        return [self._memory[at : at + _SAMPLE_BYTES] for at in places]

    def add_samples(self, samples: Sequence[bytes]) -> None:
        for sample in samples:
            if len(sample) <= _SAMPLE_BYTES:
                at = _SAMPLES_AT + self.counters[_SAMPLES] % _SAMPLES_KEPT * _SAMPLE_BYTES
                self._memory[at : at + _SAMPLE_BYTES] = sample.ljust(_SAMPLE_BYTES)
                self.counters[_SAMPLES] += 1

    def share_tally(self, request_class: ClassState) -> None:
        """Move the class's tally into the shared memory."""
        if request_class.name not in self._tallies:
            name = f"{_TALLY}-{files.digest(request_class.name)}"
            tallies = memoryview(self.map(name, 8 * cells.SIZE * MOST_WORKERS)).cast("d")
            own: Any = tallies[self.index * cells.SIZE : (self.index + 1) * cells.SIZE]
            for cell, value in enumerate(request_class.tally):
                own[cell] = value if cell < cells.GAUGES else own[cell] + value
            self._tallies[request_class.name] = tallies
            request_class.tally = own

    def totals(self, request_class: ClassState) -> Sequence[float]:
        if request_class.name not in self._tallies:
            return list(request_class.tally)
        every: list[Any] = self._tallies[request_class.name][: len(self._states()) * cells.SIZE].tolist()
        totals = [sum(every[cell :: cells.SIZE]) for cell in range(cells.SIZE)]
        queues = zip(every[cells.WAITING :: cells.SIZE], every[cells.OLDEST_ARRIVAL :: cells.SIZE], strict=True)
        totals[cells.OLDEST_ARRIVAL] = min((arrival for waiting, arrival in queues if waiting), default=0.0)
        for cell in cells.LONGEST_WAITS:
            totals[cell : cell + 2] = max(zip(every[cell :: cells.SIZE], every[cell + 1 :: cells.SIZE], strict=True))
        return totals

    def close(self) -> None:
        """Closing the pipe is what tells the others that this worker has gone."""
        for descriptor in (self._folder, self.lock, self.pipe, self._pages):
            with suppress(OSError):
                files.close(descriptor)
        self._folder = self.lock = self.pipe = self._pages = -1

    def _join(self) -> None:
        """This does not take `lock`, so a worker can join while a stopped one holds that."""
        for index in range(MOST_WORKERS):
            if self._memory[_STATES_AT + index] != _OCCUPIED and self._try_index(index):
                self.index = index
                return
        raise OSError(f"a host store has room for {MOST_WORKERS} workers")

    def _try_index(self, index: int) -> bool:
        lock_file = files.open_file(self.directory / f"seat-{index}")
        try:
            fcntl.flock(lock_file, TRY_LOCK)
            if self._memory[_STATES_AT + index] == _OCCUPIED:
                return False
            pipe = self._pipe_of(index)
            with suppress(FileExistsError):
                os.mkfifo(pipe, 0o600)
            self.pipe = self._watch(Path(pipe), os.open(pipe, os.O_RDWR | os.O_NONBLOCK))
            self._memory[_STATES_AT + index] = _OCCUPIED
            return True
        except BlockingIOError:
            return False
        finally:
            files.close(lock_file)

    def _vacate(self, index: int) -> None:
        for tally in self.directory.glob(f"{_TALLY}-*"):
            descriptor = files.open_file(tally)
            os.pwrite(descriptor, bytes(8 * cells.GAUGES), 8 * cells.SIZE * index)
            files.close(descriptor)
        self.write_row(index, b"")
        self._memory[_STATES_AT + index] = _VACANT

    def _states(self) -> bytes:
        """Up to the last index that has ever been used."""
        return self._memory[_STATES_AT:_SIZE].rstrip(b"\0")

    def _watch(self, path: Path, descriptor: int) -> int:
        self._opened[path] = os.fstat(descriptor).st_ino
        return descriptor

    def _pipe_of(self, index: int) -> str:
        return f"{self.directory}/bell-{index}"

    def _head(self, index: int) -> tuple[int, ...]:
        return _ROW_HEAD.unpack_from(self._memory, _ROWS_AT + index * _ROW_STRIDE)
