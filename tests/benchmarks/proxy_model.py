"""HAProxy's queue in virtual time, for tuning over many seeds. Headline figures come from the real one."""

from collections import Counter
from functools import partial
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

from tidegate._simulation.simulator import Simulation

from .workloads import WORKERS


class Tuning(NamedTuple):
    """Depths are for 16 workers, and scale with the pool. A flow is one tenant's requests to one route."""

    timeout: float
    depth: int  # of the queue; or, `per_flow`, the most connections that a flow may have open, running ones included
    background_depth: int  # background work is refused once the queue is this long
    per_flow: bool = False


TUNINGS = {
    "patient": Tuning(30, 64, 16),
    "short": Tuning(10, 12, 4),
    "fair": Tuning(30, 48, 8, per_flow=True),
    "fair-short": Tuning(20, 28, 4, per_flow=True),
}

# HAProxy serves the lowest priority class first. The fair tunings derive it from the flow's open connections.
CONNECTIONS_PER_PRIORITY = 6
RETRY_PRIORITY = 4
BACKGROUND_PRIORITY = 1000


class ProxySimulation(Simulation):
    def __init__(self, workload, tuning):
        super().__init__()
        self._workload = workload
        self._free = workload.workers
        self._tuning = tuning
        self._scale = workload.workers / WORKERS
        self._queue = []
        self._arrival_order = count()
        self._waiting = set()
        self._open_connections = Counter()

    def arrive(self, attempt):
        if self._is_refused(attempt):
            return self.fail(attempt, "queue_full")
        self._open_connections[_flow(attempt)] += 1
        self._waiting.add(id(attempt))
        heappush(self._queue, (self._priority(attempt), next(self._arrival_order), attempt))
        gives_up = min(self.now + self._tuning.timeout, attempt.task.deadline_at(attempt.sent))
        self.at(gives_up, partial(self._time_out, attempt))
        self._serve()

    def _is_refused(self, attempt):
        tuning, queued = self._tuning, len(self._waiting)
        if _is_background(attempt) and queued >= tuning.background_depth * self._scale:
            return True
        ahead = self._open_connections[_flow(attempt)] if tuning.per_flow else queued
        return ahead >= tuning.depth * self._scale

    def _priority(self, attempt):
        if _is_background(attempt):
            return BACKGROUND_PRIORITY
        by_flow = self._open_connections[_flow(attempt)] // CONNECTIONS_PER_PRIORITY if self._tuning.per_flow else 0
        return by_flow + (RETRY_PRIORITY if attempt.number > 1 else 0)

    def _time_out(self, attempt):
        if id(attempt) in self._waiting:
            self._waiting.remove(id(attempt))
            self._open_connections[_flow(attempt)] -= 1
            self.fail(attempt, "wait_too_long")

    def _finish(self, attempt):
        self._open_connections[_flow(attempt)] -= 1
        self._free += 1
        self._serve()

    def _serve(self):
        while self._free and self._queue:
            attempt = heappop(self._queue)[-1]
            if id(attempt) in self._waiting:
                self._waiting.remove(id(attempt))
                self._free -= 1
                self.run(attempt, self._workload.run_time(attempt.task.work, self.now), partial(self._finish, attempt))


def _flow(attempt):
    task = attempt.task
    return task.tenant, task.stream.class_name, task.stream.route


def _is_background(attempt):
    return attempt.task.stream.class_name == "background"
