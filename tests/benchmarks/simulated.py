"""The workloads in virtual time, over many seeds: the gate beside a model of each HAProxy tuning."""

from argparse import ArgumentParser
from statistics import fmean, median

from tidegate._simulation.outcome import Figures, figures
from tidegate._simulation.simulator import GateSimulation

from .proxy_model import TUNINGS, ProxySimulation
from .traces import CREDIT, SKIPPED, add_traces_option, choose
from .workloads import STANDARD, VARIED

# The policy's constants were chosen on lower seeds.
FIRST_SEED = 1000


class _GateOnWorkload(GateSimulation):
    """The simulator's own stall stops runs altogether, whereas a workload's may only slow them."""

    def __init__(self, workload, seed):
        super().__init__(workload.rules(), seed=seed)
        self._workload = workload

    def run(self, attempt, work, *args, **options):
        super().run(attempt, self._workload.run_time(work, self.now), *args, **options)


def play_gate(workload, seed):
    return _GateOnWorkload(workload, seed).play(workload.tasks(seed))


def mean_figures(runs):
    return Figures(*map(fmean, zip(*runs, strict=True)))


def compare(workload, seeds):
    """By contender, the mean figures; and the gate's attempts."""
    played = [play_gate(workload, seed) for seed in seeds]
    drawn = [workload.tasks(seed) for seed in seeds]
    results = {
        name: mean_figures(figures(ProxySimulation(workload, tuning).play(tasks)) for tasks in drawn)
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
    yield "| workload | best tuning | on time | missed % | waste % | seconds to a no | wait error | returners in |"
    yield "|---|---|---|---|---|---|---|---|"
    rows, shares = [], {}
    for name, workload in workloads.items():
        results, attempts = compare(workload, seeds)
        rows.append(results)
        best = max(TUNINGS, key=lambda tuning: results[tuning].on_time)
        shares[name] = results["tidegate"].on_time / results[best].on_time
        error = prediction_error(attempts)
        honesty = f"{'none' if error is None else f'{error:.0%}'} | {share_in(*returners(attempts))}"
        on_time = f"{best}, {results[best].on_time:.0f} | {shares[name]:.1%}"
        yield f"| {name} | {on_time} | {_beside_fair(results)} | {honesty} |"
    means = {contender: mean_figures(row[contender] for row in rows) for contender in rows[0]}
    yield f"| mean | | {fmean(shares.values()):.1%} | {_beside_fair(means)} | | |"
    gate, fair, worst = means["tidegate"], means["fair"], min(shares, key=shares.get)
    yield (
        f"\nOn time at worst: {shares[worst]:.1%} (`{worst}`). As a share of the fair tuning's mean: "
        f"missed {_share(gate.missed, fair.missed)}, waste {_share(gate.waste, fair.waste)}, "
        f"time to a no {_share(gate.no, fair.no)}."
    )


def _beside_fair(results):
    gate, fair = results["tidegate"], results["fair"]
    pairs = [(gate.missed * 100, fair.missed * 100), (gate.waste * 100, fair.waste * 100), (gate.no, fair.no)]
    return " | ".join(f"{ours:.1f} ({theirs:.1f})" for ours, theirs in pairs)


def _share(ours, theirs):
    return f"{ours / theirs:.0%}" if theirs else "n/a"


def main(arguments=None):
    parser = ArgumentParser("python -m tests.benchmarks.simulated", description=__doc__)
    parser.add_argument("seeds", nargs="?", type=int, default=5, metavar="SEEDS", help="how many (default: 5)")
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help="only these, in one table (default: all)")
    add_traces_option(parser)
    options = parser.parse_intermixed_args(arguments)
    if options.seeds < 1:
        parser.error("SEEDS must be 1 or more")
    chosen = choose(parser, options.workloads, STANDARD | VARIED | options.traces)
    groups = [chosen] if chosen else [STANDARD, VARIED, options.traces]
    print("\"On time\" is the gate's answers as a share of the best tuning's. The fair tuning is in brackets.\n")
    for group in filter(None, groups):
        print(*table(group, range(FIRST_SEED, FIRST_SEED + options.seeds)), "", sep="\n", flush=True)
    if options.traces:
        print(CREDIT)
    elif not chosen:
        print(SKIPPED)


if __name__ == "__main__":
    main()
