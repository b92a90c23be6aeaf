"""The scheduler on a hand-turned clock."""

from math import inf
from random import Random

from tidegate._config.settings import Settings
from tidegate._policy.flows import OFFERED, QUEUED, REFUSED, STARTED, Arrival, Request
from tidegate._policy.scheduler import Scheduler


class Rig:
    def __init__(self, concurrency, **settings):
        self.scheduler = Scheduler(Settings(concurrency, **settings).checked()[1], Random(0).random)
        self.pool = self.scheduler.pool
        self.now = 0.0
        self.requests = []

    def arrive(self, class_name=None, *, route="*", deadline=inf, tenant=None, wake=True, **fields):
        request_class = next(
            request_class for request_class in self.pool.classes if class_name in (None, request_class.name)
        )
        request = Request(Arrival(request_class.route(route), tenant, self.now, self.now + deadline, **fields))
        self.requests.append(request)
        self.scheduler.arrive(request, self.now)
        if wake:
            self.wake()
        return request

    def burst(self, count, *class_name, **fields):
        return [self.arrive(*class_name, **fields) for _ in range(count)]

    def settled_burst(self, count, *class_name, **fields):
        """A burst, once the moment has passed in which the estimate refuses nobody."""
        requests = self.burst(count, *class_name, **fields)
        if reprieves := [each.reprieved_until for each in requests if each.reprieved_until != inf]:
            self.advance(max(reprieves) - self.now + 1e-9)
        return requests

    def finish(self, request, complete=True):
        self.scheduler.finish(request, complete, self.now)
        self.wake()

    def learn(self, seconds, *class_name, times=20, complete=True, **fields):
        for _ in range(times):
            request = self.arrive(*class_name, **fields)
            self.now += seconds
            self.finish(request, complete)

    def advance(self, seconds):
        self.now += seconds
        for request in self.having(QUEUED):
            self.scheduler.resume(request, self.now)
        self.wake()

    def wake(self):
        while self.scheduler.outbox:
            request = self.scheduler.outbox.pop(0)
            if request.state == OFFERED:
                self.scheduler.resume(request, self.now)

    def having(self, state):
        return [request for request in self.requests if request.state == state]

    def serve_all(self):
        """Finish runs one by one, and give the order in which the waiters started."""
        order = []
        while running := self.having(STARTED):
            waiting = self.having(QUEUED)
            self.now += 1e-6
            self.finish(min(running, key=lambda request: request.started))
            order += [request for request in waiting if request.state == STARTED]
        return order


def reasons(requests):
    return [request.reason for request in requests if request.state == REFUSED]


def queued(requests):
    return sum(request.state == QUEUED for request in requests)
