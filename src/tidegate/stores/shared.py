"""What the host and Redis stores have in common: a keeper thread, shared tallies and lessons, and outages."""

import json
import os
import select
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from logging import ERROR, WARNING
from math import inf
from time import monotonic

from .. import native
from ..policy import claims
from ..policy import tally as cells
from ..policy.lanes import Lane
from . import files
from .board import Board
from .memory import MemoryStore, Worker

TICK = 0.05
_UPKEEP_EVERY = 0.25
# A sample of each moment's runs teaches as much as all of them.
_LESSONS_AT_ONCE = 32


class SharedStore(MemoryStore, ABC):
    """The keeper is a thread of the operating system, so it goes on while an event loop or a greenlet blocks."""

    def __init__(self, worker: Worker, label: str | None) -> None:
        """`label` names the host's directory for the server's totals, if the server has several workers."""
        super().__init__(worker)
        self._label = label
        self._board = None if label is None else Board(label, worker.name)
        self._bell, self._bell_pull = (self._board.bell,) * 2 if self._board else os.pipe()
        os.set_blocking(self._bell_pull, False)
        self._known_workers = 1
        self._closing = False
        self._keeping = native.new_lock()
        self._warned_at = -inf
        self.follow_settings()
        self._scheduler.lessons = deque(maxlen=_LESSONS_AT_ONCE)

    def totals(self, lane: Lane) -> Sequence[float]:
        return self._board.totals(lane) if self._board else super().totals(lane)

    def follow_settings(self) -> None:
        if self._board:
            for lane in self._scheduler.pool.lanes:
                self._board.share_tally(lane)

    def close(self) -> None:
        self._closing = True
        self._ring_keeper()
        # The keeper says goodbye. A finalizer may run in the keeper itself, so do not wait for long.
        self._keeping.acquire(timeout=0.5)

    def disown(self) -> None:
        self._closing = True
        self._close_files()

    @abstractmethod
    def _step(self, now: float) -> float:
        """The keeper's work each time that it wakes. Gives the seconds for which it may then sleep."""

    def _leave(self) -> None:
        """The keeper's last work."""

    def _start_keeper(self) -> None:
        self._keeping.acquire()
        native.start_thread(self._keep)

    def _ring_keeper(self) -> None:
        with suppress(OSError):  # it has been rung many times already
            os.write(self._bell_pull, b"!")

    def _go_down(self, why: str, now: float) -> None:
        """Carry on alone with an even share. Called with the lock held."""
        scheduler = self._scheduler
        self.up = False
        scheduler.peers.forget_all()
        scheduler.pool.bound("outage", self._share())
        scheduler.certain = True
        claims.retract(scheduler, now)
        self.note(
            WARNING, f"cannot reach {self.scope} ({why}): this worker runs at most {self._share()} at once until it can"
        )

    def _keep_to_share_alone(self, now: float) -> None:
        """Workers may join or leave this server during an outage."""
        self._scheduler.pool.bound("outage", self._share())
        self._scheduler.dispatch(now)

    def _come_up(self) -> None:
        self.up = True
        self.note(WARNING, f"has reached {self.scope} again")

    def _share(self) -> int:
        workers = max(self._known_workers, len(self._board.occupied_seats()) if self._board else 1)
        return max(1, self._scheduler.pool.rules.concurrency // workers)

    def _ignore_row(self, whose: object, why: object) -> None:
        if monotonic() - self._warned_at > 60:
            self._warned_at = monotonic()
            self.note(WARNING, f"ignores the row of worker {whose!r:.40} in {self.scope}: {why}")

    def _take_lessons(self) -> list[bytes]:
        lessons = self._scheduler.lessons
        assert lessons is not None
        taken = [json.dumps([route.lane.name, route.name, *run]).encode() for route, *run in lessons]
        lessons.clear()
        if (adaptive := self._scheduler.adaptive) and adaptive.unshared:
            taken.append(json.dumps({"limit": adaptive.unshared}).encode())
            adaptive.unshared = None
        return taken

    def _learn(self, lessons: Iterable[bytes]) -> None:
        lanes = self._scheduler.pool.lanes_by_name
        for lesson in lessons:
            with suppress(ValueError, TypeError, KeyError):
                match json.loads(lesson):
                    case [str(class_name), str(route), float(seconds), bool(complete), bool(cheap)] if (
                        0 <= seconds < 1e9
                    ):
                        lanes[class_name].route(route).learn(seconds, complete, cheap)
                        self._scheduler.peers.has_news = True
                    case {"limit": int(limit)} if adaptive := self._scheduler.adaptive:
                        adaptive.adopt(limit)

    def _keep(self) -> None:
        upkeep_at, sleep = 0.0, 0.0
        try:
            while not self._closing:
                bell = native.original("select", "poll")()
                bell.register(self._bell, select.POLLIN)
                if bell.poll(sleep * 1000):
                    os.read(self._bell, 65536)
                now, sleep = monotonic(), TICK
                try:
                    if self._board and now >= upkeep_at:
                        upkeep_at = now + _UPKEEP_EVERY
                        self._keep_board(self._board)
                    sleep = self._step(now)
                    self._worker.wake()
                    self._worker.upkeep()
                except Exception as error:
                    self._ignore_fault(error)
                self._worker.wake()
                self.write_log()
            self._leave()
        finally:
            with self._worker.lock:
                self._close_files()
            self._keeping.release()

    def _ignore_fault(self, error: Exception) -> None:
        if monotonic() - self._warned_at > 60:
            self._warned_at = monotonic()
            self.note(ERROR, f"met a fault in {self.scope}", error)

    def _keep_board(self, board: Board) -> None:
        if not board.is_intact():
            self._rejoin(board)
        elif board.dead_seats():
            with self._worker.lock:
                board.vacate_dead_seats()

    def _rejoin(self, old: Board) -> None:
        """Something has cleaned up the files of a server that still runs."""
        assert self._label is not None
        old.discard()
        board = Board(self._label, self._worker.name)
        with self._worker.lock:
            try:
                self._move_to(board)
            finally:
                old.close()
        self.note(WARNING, f"found its files in {board.directory} deleted, and has made new ones")

    def _move_to(self, board: Board) -> None:
        self._board = board
        self._bell = self._bell_pull = board.bell
        self.follow_settings()

    def _close_files(self) -> None:
        for lane in self._scheduler.pool.lanes:
            lane.tally = [*lane.tally[: cells.GAUGES], *cells.new_tally()[cells.GAUGES :]]
        if self._board:
            self._board.close()
        elif self._bell >= 0:
            files.close(self._bell)
            files.close(self._bell_pull)
        self._bell = self._bell_pull = -1
        self._board = None
        self.up, self._scheduler.certain = False, True
