"""HAProxy's queue in virtual time, for tuning over many seeds. Headline figures come from the real one."""

from functools import partial
from heapq import heappop, heappush
from typing import NamedTuple

from tidegate.simulation.simulator import Simulation


class Tuning(NamedTuple):
    timeout: float
    depth: int
    background_depth: int


TUNINGS = {"patient": Tuning(30, 64, 16), "short": Tuning(10, 12, 4)}


class ProxySimulation(Simulation):
    def __init__(self, workload, tuning):
        super().__init__(workload.stall)
        self._free = workload.workers
        self._tuning = tuning
        self._scale = workload.workers / 16
        self._queue = []
        self._waiting = set()

    def arrive(self, attempt):
        is_background = attempt.task.stream.class_name == "background"
        depth = self._tuning.background_depth if is_background else self._tuning.depth
        if len(self._waiting) >= depth * self._scale:
            return self.fail(attempt, "queue_full")
        self._waiting.add(id(attempt))
        heappush(self._queue, (2 if is_background else attempt.number > 1, self.now, id(attempt), attempt))
        gives_up = min(self.now + self._tuning.timeout, attempt.task.deadline_at(attempt.sent))
        self.at(gives_up, partial(self._time_out, attempt))
        self._serve()

    def _time_out(self, attempt):
        if id(attempt) in self._waiting:
            self._waiting.remove(id(attempt))
            self.fail(attempt, "wait_too_long")

    def _serve(self, freed=0):
        self._free += freed
        while self._free and self._queue:
            attempt = heappop(self._queue)[-1]
            if id(attempt) in self._waiting:
                self._waiting.remove(id(attempt))
                self._free -= 1
                self.run(attempt, attempt.task.work, partial(self._serve, 1))
