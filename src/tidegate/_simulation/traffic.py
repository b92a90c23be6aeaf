"""Seeded traffic: Poisson arrivals of work whose length varies."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import exp, inf
from random import Random
from typing import NamedTuple

from .._policy.flows import ANY_ROUTE

Draw = Callable[[Random], float]


@dataclass(frozen=True)
class Stream:
    """Callers of one kind."""

    rate: Sequence[tuple[float, float]]  # from each instant on, arrivals a second
    work: Draw
    deadlines: Sequence[float] = (inf,)  # each task draws one
    class_name: str = "default"
    route: str = ANY_ROUTE
    tenants: Sequence[str | None] = (None,)
    attempts: int = 3
    patient: bool = True  # False: ignores Retry-After, and gives each attempt a new deadline
    protected: bool = True  # counts towards the share of tasks missed
    slowdown: tuple[float, float, float] = (0.0, 0.0, 1.0)  # from, until, and how many times as long work takes


class Task(NamedTuple):
    at: float
    work: float
    deadline: float  # seconds from `at`
    tenant: str | None
    stream: Stream

    def next_try(self, attempt: int, now: float, retry_after: float | None) -> float | None:
        """When the caller tries again after `attempt` (from 1) failed at `now`, if it does."""
        stream = self.stream
        again = now + (retry_after if retry_after is not None and stream.patient else 0.5 * 2.0 ** (attempt - 1))
        return again if attempt < stream.attempts and again < self.deadline_at(again) else None

    def deadline_at(self, sent: float) -> float:
        return (self.at if self.stream.patient else sent) + self.deadline


def lognormal(median: float, sigma: float = 1.0, cap: float = inf) -> Draw:
    """Run times around `median`, at most `cap` times as long."""
    return lambda random: median * min(exp(random.gauss(0, sigma)), cap)


def draw_tasks(streams: Sequence[Stream], duration: float, seed: int) -> list[Task]:
    tasks: list[Task] = []
    for index, stream in enumerate(streams):
        random = Random(f"{seed}/{index}")
        slow_from, slow_until, factor = stream.slowdown
        for at in _arrivals(stream.rate, duration, random):
            work = stream.work(random) * (factor if slow_from <= at < slow_until else 1)
            tasks.append(Task(at, work, random.choice(stream.deadlines), random.choice(stream.tenants), stream))
    return sorted(tasks, key=lambda task: task.at)


def _arrivals(steps: Sequence[tuple[float, float]], duration: float, random: Random) -> Iterator[float]:
    for (at, rate), (until, _) in zip(steps, [*steps[1:], (duration, 0.0)], strict=True):
        while rate > 0 and (at := at + random.expovariate(rate)) < min(until, duration):
            yield at
