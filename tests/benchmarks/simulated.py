"""The workloads in virtual time, over many seeds: `python -m tests.benchmarks.simulated [SEEDS] [WORKLOAD ...]`."""

import sys
from statistics import fmean, median

from tidegate.simulation.outcome import Figures, figures
from tidegate.simulation.simulator import GateSimulation

from .proxy_model import TUNINGS, ProxySimulation
from .workloads import STANDARD, VARIED

# The policy's constants were chosen on lower seeds.
FIRST_SEED = 1000


def play_gate(workload, seed):
    return GateSimulation(workload.rules(), seed=seed, stall=workload.stall).play(workload.tasks(seed))


def mean_figures(runs):
    return Figures(*map(fmean, zip(*runs, strict=True)))


def compare(workload, seeds):
    """By contender, the mean figures; and the gate's attempts."""
    played = [play_gate(workload, seed) for seed in seeds]
    results = {
        name: mean_figures(figures(ProxySimulation(workload, tuning).play(workload.tasks(seed))) for seed in seeds)
        for name, tuning in TUNINGS.items()
    }
    return {**results, "tidegate": mean_figures(map(figures, played))}, [each for run in played for each in run]


def prediction_error(attempts):
    """The median of |predicted - real| / real, over the attempts that queued and started, if there are any."""
    waits = [(a.predicted_wait, a.started - a.sent) for a in attempts if a.predicted_wait is not None and a.started]
    errors = [abs(predicted - real) / real for predicted, real in waits if real]
    return median(errors) if errors else None


def returners(attempts):
    """How many callers came back after a failure, and how many of them got a slot."""
    admitted = [each.started is not None for each in attempts if each.number > 1]
    return len(admitted), sum(admitted)


def share_in(came_back, admitted):
    return f"{admitted / came_back:.0%}" if came_back else "none"


def cell(result):
    return f"{result.on_time:.0f} / {result.missed * 100:.1f} / {result.waste * 100:.1f} / {result.no:.1f}"


def table(workloads, seeds):
    yield "| workload | patient model | short model | tidegate | on time | wait error | returners in |"
    yield "|---|---|---|---|---|---|---|"
    rows = []
    for name, workload in workloads.items():
        results, attempts = compare(workload, seeds)
        rows.append(list(results.values()))
        share = results["tidegate"].on_time / max(results[tuning].on_time for tuning in TUNINGS)
        honesty = f"{share:.1%} | {prediction_error(attempts):.0%} | {share_in(*returners(attempts))}"
        yield f"| {name} | {' | '.join(map(cell, results.values()))} | {honesty} |"
    patient, short, gate = means = [mean_figures(column) for column in zip(*rows, strict=True)]
    yield f"| mean | {' | '.join(map(cell, means))} | | | |"
    yield (
        f"\nMissed: 1/{min(patient.missed, short.missed) / gate.missed:.2f} of the better model. "
        f"Waste: 1/{patient.waste / gate.waste:.2f}, and time to a no: 1/{patient.no / gate.no:.2f} of patient."
    )


if __name__ == "__main__":
    seed_count, *names = sys.argv[1:] or ["5"]
    everything = STANDARD | VARIED
    for group in [{name: everything[name] for name in names}] if names else [STANDARD, VARIED]:
        print(*table(group, range(FIRST_SEED, FIRST_SEED + int(seed_count))), "", sep="\n")
