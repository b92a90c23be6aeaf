"""A pretend model provider with a hidden capacity, in virtual time. It refuses the calls that exceed it."""

from functools import partial

from tidegate import RequestClass
from tidegate._config.settings import Settings
from tidegate._simulation.outcome import figures
from tidegate._simulation.simulator import GateSimulation
from tidegate._simulation.traffic import draw_tasks

from .workloads import DURATION, stream

CAPACITY = 32
CALLS_IN_A_RUN = 4
REFUSAL_TAKES = 0.2


def halving(now):
    return CAPACITY // 2 if 1200 <= now < 2400 else CAPACITY


class ProviderSimulation(GateSimulation):
    """A run makes its calls one after another, and fails at the first that is refused."""

    def __init__(self, capacity, concurrency, min_concurrency=None, knows=False):
        classes = [RequestClass("interactive")]
        super().__init__(Settings(concurrency, classes=classes, min_concurrency=min_concurrency).checked()[1])
        self._capacity, self._knows, self._calls = capacity, knows, 0
        self.lowest_limit = concurrency

    def begin(self, request, attempt):
        attempt.started = self.now
        self._call(request, attempt, CALLS_IN_A_RUN)

    def _call(self, request, attempt, left):
        pool = self.scheduler.pool
        if self._knows:
            pool.bound("oracle", self._capacity(self.now))
        self.lowest_limit = min(self.lowest_limit, pool.limit)
        if not left or self.now >= request.deadline:
            self._end(request, attempt, None if self.now < request.deadline else "cut")
        elif self._calls >= self._capacity(self.now):
            self.at(self.now + REFUSAL_TAKES, partial(self._end, request, attempt, "provider"))
        else:
            self._calls += 1
            ends = min(self.now + attempt.task.work / CALLS_IN_A_RUN, request.deadline)
            self.at(ends, partial(self._return, request, attempt, left))

    def _return(self, request, attempt, left):
        self._calls -= 1
        self._call(request, attempt, left - 1)

    def _end(self, request, attempt, failure):
        if failure == "provider" and self.scheduler.adaptive:
            self.scheduler.adaptive.refused(request)
        attempt.busy, attempt.cut = self.now - attempt.started, failure is not None
        if failure:
            self.fail(attempt, failure)
        else:
            attempt.ended, attempt.on_time = self.now, True
        self._finish(request, attempt)


def play(simulation, load, seed):
    """Tasks on time, and runs that the provider refused."""
    attempts = simulation.play(draw_tasks([stream(load, workers=CAPACITY)], DURATION, seed))
    return figures(attempts).on_time, sum(each.reason == "provider" for each in attempts)


def table(seeds):
    yield "| load | a limit that knew | adaptive, 2 to 64 | share | fixed at 64 |"
    yield "|---|---|---|---|---|"
    for load in (0.8, 1.5):
        limits = ({"knows": True}, {"min_concurrency": 2}, {})
        runs = [[play(ProviderSimulation(halving, 64, **limit), load, seed) for seed in seeds] for limit in limits]
        knew, adaptive, fixed = ([sum(each) / len(seeds) for each in zip(*run, strict=True)] for run in runs)
        cells = [f"{on_time:.0f} / {refused:.0f}" for on_time, refused in (knew, adaptive, fixed)]
        yield f"| {load} | {cells[0]} | {cells[1]} | {adaptive[0] / knew[0]:.1%} | {cells[2]} |"


if __name__ == "__main__":
    print("Each cell is tasks on time / runs that the provider refused.\n", *table(range(5)), sep="\n")
