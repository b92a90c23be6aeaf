"""The gate and a plain semaphore, each with the same limit, timeout and cap on its queue."""

from collections import OrderedDict, deque
from functools import partial
from math import inf

from tidegate import Reason, RequestClass
from tidegate._config.settings import Settings
from tidegate._policy.flows import QUEUED
from tidegate._simulation.simulator import GateSimulation, Simulation

CLASSES = ("interactive", "background")
MAX_WAITING = 1000


def hangs_up_at(attempt):
    return attempt.sent + attempt.task.stream.hang_up_after


class Gated(GateSimulation):
    def __init__(self, service):
        classes = [RequestClass(name) for name in CLASSES]
        super().__init__(Settings(service.slots, max_wait=service.max_wait, classes=classes).checked()[1])
        self._threads = service.threads

    def arrival_of(self, attempt):
        pool = self.scheduler.pool
        return super().arrival_of(attempt)._replace(on_last_thread=pool.held + pool.waiting + 1 >= self._threads)

    def admit(self, request, attempt):
        if hangs_up_at(attempt) != inf:
            self.at(hangs_up_at(attempt), partial(self._hang_up, request))
        super().admit(request, attempt)

    def completes(self, attempt):
        return super().completes(attempt) and not attempt.task.stream.unauthorized

    def _hang_up(self, request):
        if request.state == QUEUED:
            self.scheduler.leave(request, Reason.ABANDONED, self.now)
            self.wake(request)


class Semaphore(Simulation):
    """It serves the higher class first, and drops a waiter whose caller has left or whose deadline has passed.

    Requests for which the server has no thread wait in its backlog, where the timeout does not run.
    """

    def __init__(self, service):
        super().__init__()
        self._max_wait = service.max_wait
        self._free_slots = service.slots
        self._free_threads = service.threads
        self._queues = {name: OrderedDict() for name in CLASSES}
        self._backlog = deque()

    def arrive(self, attempt):
        self._backlog.append(attempt)
        self._serve()

    def _serve(self):
        for queue in self._queues.values():
            while self._free_slots and queue:
                self._start(queue.popitem(last=False)[1])
        while self._free_threads and self._backlog:
            attempt = self._backlog.popleft()
            queue = self._queues[attempt.task.stream.class_name]
            gives_up = min(self.now + self._max_wait, attempt.task.deadline_at(attempt.sent), hangs_up_at(attempt))
            if gives_up <= self.now or len(queue) >= MAX_WAITING:
                self.fail(attempt, "queue_full")
                continue
            self._free_threads -= 1
            if self._free_slots:
                self._start(attempt)
            else:
                queue[id(attempt)] = attempt
                self.at(gives_up, partial(self._time_out, queue, attempt))

    def _start(self, attempt):
        self._free_slots -= 1
        self.run(attempt, attempt.task.work, self._finish)

    def _finish(self):
        self._free_slots += 1
        self._free_threads += 1
        self._serve()

    def _time_out(self, queue, attempt):
        if queue.pop(id(attempt), None):
            self._free_threads += 1
            self.fail(attempt, "wait_too_long")
            self._serve()
