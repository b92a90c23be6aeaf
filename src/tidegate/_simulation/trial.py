"""A sample played against the policy at one concurrency."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from math import ceil
from typing import NamedTuple

from .outcome import Attempt
from .sample import Sample
from .simulator import GateSimulation
from .traffic import Task


class ClassResult(NamedTuple):
    """Each request counts once, by its last attempt."""

    requests: int
    served: int
    late: int
    shed: dict[str, int]  # by reason
    # From the first attempt until the start, or None if nothing started.
    median_wait: float | None
    p95_wait: float | None
    # Under a slight overload the queue fills slowly. What it took up meanwhile was served, but that cannot last.
    queue_growth: int


class Trial(NamedTuple):
    concurrency: int
    classes: dict[str, ClassResult]
    utilisation: float


def play(sample: Sample, concurrency: int) -> Trial:
    simulation = _simulation(sample, concurrency)
    return _sum_up(sample, concurrency, simulation.play(sample.tasks), simulation.lost)


def play_while_hopeful(sample: Sample, concurrency: int, allowed: Mapping[str, int]) -> Trial | None:
    """Gives up, with None, once a class has missed more requests than it is `allowed` to."""
    simulation = _simulation(sample, concurrency)
    left, read = dict(allowed), 0

    def tasks() -> Iterator[Task]:
        nonlocal read
        for task in sample.tasks:
            while read < len(simulation.lost):
                lost = simulation.lost[read].task
                read += 1
                left[lost.stream.class_name] -= sample.start <= lost.at < sample.end
                if left[lost.stream.class_name] < 0:
                    return
            yield task

    attempts = simulation.play(tasks())
    return None if min(left.values()) < 0 else _sum_up(sample, concurrency, attempts, simulation.lost)


def _simulation(sample: Sample, concurrency: int) -> GateSimulation:
    # No backend refuses here, so an adaptive limit would stay at its top.
    rules = sample.rules._replace(concurrency=concurrency, min_concurrency=None)
    return GateSimulation(rules, seed=sample.seed, stops=sample.behaviour.stops)


def _sum_up(sample: Sample, concurrency: int, attempts: Sequence[Attempt], lost: Sequence[Attempt]) -> Trial:
    start, end = sample.start, sample.end
    waits: dict[str, list[float]] = {name: [] for name in sample.counted}
    growth = dict.fromkeys(sample.counted, 0)
    busy = 0.0
    for each in attempts:
        if each.started is not None:
            busy += max(0.0, min(each.started + each.busy, end) - max(each.started, start))
            growth[each.task.stream.class_name] += (each.sent < end <= each.started) - (
                each.sent < start <= each.started
            )
            if start <= each.task.at < end:
                waits[each.task.stream.class_name].append(each.started - each.task.at)
    overloaded = sum(map(sample.demand, sample.counted)) > concurrency
    classes = {}
    for name, counted in sample.counted.items():
        missed = [each for each in lost if each.task.stream.class_name == name and start <= each.task.at < end]
        shed = Counter(str(each.reason) for each in missed if not each.cut)
        ordered = sorted(waits[name])
        median, p95 = (ordered[ceil(share * len(ordered)) - 1] if ordered else None for share in (0.5, 0.95))
        late = len(missed) - shed.total()
        # A queue that can keep up differs from one instant to another only by luck.
        behind = overloaded or sample.demand(name) > (sample.classes[name].cap or concurrency)
        grown = max(0, growth[name]) if behind else 0
        classes[name] = ClassResult(len(counted), len(counted) - len(missed), late, dict(shed), median, p95, grown)
    return Trial(concurrency, classes, busy / (concurrency * (end - start)))
