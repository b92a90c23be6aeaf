"""What the gate sets out to do on the overload workloads."""

from math import inf
from typing import NamedTuple

from ..workloads import STANDARD
from .contenders import HAPROXY_TUNINGS

GATE, CHEAP, FAIR = "tidegate", "cheap-mode", "haproxy-fair"


class Target(NamedTuple):
    figure: str
    against: str
    ratio: float  # the gate's figure over the peer's
    bound: float
    at_most: bool

    @property
    def met(self):
        return self.ratio <= self.bound if self.at_most else self.ratio >= self.bound


def targets(results):
    return [
        *_against_fair(results),
        *_against_best_tuning(results),
        *_across_workers(results),
        *_with_a_cheap_mode(results),
    ]


def _across_workers(results):
    for store in ("host", "redis"):
        if {GATE, store} <= results.labels.keys():
            shares = {
                name: _ratio(row[store].figures.on_time, row[GATE].figures.on_time)
                for name, row in results.workloads.items()
            }
            worst = min(shares, key=shares.get)
            figure = f"{results.labels[store]}: on time, worst workload (`{worst}`)"
            yield Target(figure, "one process", shares[worst], 0.97, at_most=False)


def _with_a_cheap_mode(results):
    if {CHEAP, *HAPROXY_TUNINGS} <= results.labels.keys():
        if "sustained" in results.workloads:
            yield _on_time_target("Cheap mode: on time", CHEAP, results, "sustained", 2)
        if row := results.workloads.get("calm"):
            yield Target("Cheap mode: degraded, `calm`", "all runs", row[CHEAP].degraded, 0.1, at_most=True)


def _against_fair(results):
    """Only if the run has every standard workload: the mean of a part would prove nothing."""
    if {GATE, FAIR} <= results.labels.keys() and STANDARD.keys() <= results.workloads.keys():
        gate, fair = map(results.only(STANDARD).mean, (GATE, FAIR))
        for figure, ratio, bound in [
            ("Missed", _ratio(gate.missed, fair.missed), 1),
            ("Waste", _ratio(gate.waste, fair.waste), 3 / 4),
            ("Time to a no", _ratio(gate.no, fair.no), 1 / 3),
        ]:
            yield Target(f"{figure}, mean of the seven", results.labels[FAIR], ratio, bound, at_most=True)


def _against_best_tuning(results):
    if {GATE, *HAPROXY_TUNINGS} <= results.labels.keys():
        for workload in results.workloads:
            yield _on_time_target("On time", GATE, results, workload, 0.97)


def _on_time_target(figure, contender, results, workload, bound):
    on_time = {name: each.figures.on_time for name, each in results.workloads[workload].items()}
    best = max(HAPROXY_TUNINGS, key=on_time.get)
    against = f"the best tuning ({results.labels[best]})"
    return Target(f"{figure}, `{workload}`", against, _ratio(on_time[contender], on_time[best]), bound, at_most=False)


def _ratio(ours, theirs):
    if ours == theirs:
        return 1.0
    return ours / theirs if theirs else inf
