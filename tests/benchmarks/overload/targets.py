"""What the gate sets out to do on the overload workloads."""

from math import inf
from typing import NamedTuple

from ..workloads import STANDARD

GATE, CHEAP, PATIENT, SHORT = "tidegate", "cheap-mode", "haproxy-patient", "haproxy-short"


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
    return [*_against_haproxy(results), *_across_workers(results), *_with_a_cheap_mode(results)]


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
    if {CHEAP, PATIENT, SHORT} <= results.labels.keys():
        if row := results.workloads.get("sustained"):
            ratio = _ratio(row[CHEAP].figures.on_time, max(row[PATIENT].figures.on_time, row[SHORT].figures.on_time))
            yield Target("Cheap mode: on time, `sustained`", "the better HAProxy tuning", ratio, 2, at_most=False)
        if row := results.workloads.get("calm"):
            yield Target("Cheap mode: degraded, `calm`", "all runs", row[CHEAP].degraded, 0.1, at_most=True)


def _against_haproxy(results):
    """Empty unless the run has the gate, both tunings and every standard workload: a part would prove nothing."""
    if not ({GATE, PATIENT, SHORT} <= results.labels.keys() and STANDARD.keys() <= results.workloads.keys()):
        return []
    results = results._replace(workloads={name: results.workloads[name] for name in STANDARD})
    gate, patient, short = map(results.mean, (GATE, PATIENT, SHORT))
    on_time = {
        name: _ratio(row[GATE].figures.on_time, max(row[PATIENT].figures.on_time, row[SHORT].figures.on_time))
        for name, row in results.workloads.items()
    }
    worst = min(on_time, key=on_time.get)
    better = "the better HAProxy tuning"
    return [
        Target("Missed, mean", better, _ratio(gate.missed, min(patient.missed, short.missed)), 1 / 2, at_most=True),
        Target("Waste, mean", "patient HAProxy", _ratio(gate.waste, patient.waste), 1 / 3, at_most=True),
        Target("Time to a no, mean", "patient HAProxy", _ratio(gate.no, patient.no), 1 / 4, at_most=True),
        Target(f"On time, worst workload (`{worst}`)", better, on_time[worst], 0.97, at_most=False),
        Target("On time, `routes`", better, on_time["routes"], 1.9, at_most=False),
    ]


def _ratio(ours, theirs):
    return ours / theirs if theirs else inf
