"""Replays summed up: the figures, and what shows whether to trust them."""

from collections import Counter
from itertools import accumulate
from typing import NamedTuple

from tidegate._simulation.outcome import Figures, figures

from ..simulated import mean_figures, prediction_error, returners
from ..traces import TRACE_NAMES


class Lag(NamedTuple):
    """Real milliseconds."""

    median: float
    p99: float
    worst: float


class Result(NamedTuple):
    figures: Figures
    outcomes: dict  # attempts, by how they ended
    degraded: float  # the share of runs
    wait_error: float | None  # of those who predict waits
    returners: tuple  # all, and those who got in
    most_busy: int  # workers at once; more than the pool would be an unfair advantage
    caller_lag: Lag
    service_lag: Lag


class Results(NamedTuple):
    seeds: list
    speed: float
    labels: dict  # by contender
    workloads: dict  # by workload and then by contender, a Result

    def figures(self, contender):
        return {name: row[contender].figures for name, row in self.workloads.items()}

    def mean(self, contender):
        return mean_figures(self.figures(contender).values())

    def only(self, names):
        return self._replace(workloads={name: row for name, row in self.workloads.items() if name in names})

    def generated(self):
        """Traces are reported apart, so that a mean is the same with them and without."""
        return self.only(self.workloads.keys() - TRACE_NAMES)

    def traces(self):
        return self.only(TRACE_NAMES)


def sum_up(replay):
    runs = [each for each in replay.attempts if each.started is not None]
    changes = sorted(change for each in runs for change in ((each.started, 1), (each.started + each.busy, -1)))
    return Result(
        figures=figures(replay.attempts),
        outcomes=dict(Counter(each.reason or "on time" for each in replay.attempts)),
        degraded=sum(each.degraded for each in runs) / max(len(runs), 1),
        wait_error=prediction_error(replay.attempts),
        returners=returners(replay.attempts),
        most_busy=max(accumulate(step for _, step in changes), default=0),
        caller_lag=_lag(replay.caller_lags),
        service_lag=_lag(replay.service_lags),
    )


def plain(value):
    """`value` with its records as dictionaries, for JSON."""
    fields = value._asdict() if hasattr(value, "_asdict") else value
    return {name: plain(each) for name, each in fields.items()} if isinstance(fields, dict) else value


def worst_lag(lags):
    return Lag(*map(max, zip(*lags, strict=True)))


def _lag(seconds):
    ordered = sorted(seconds) or [0.0]
    return Lag(*(ordered[round(share * (len(ordered) - 1))] * 1000 for share in (0.5, 0.99, 1)))
