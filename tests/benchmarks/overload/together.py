"""Several runs as one, since a single seed is mostly luck: `python -m tests.benchmarks.overload.together DIR ...`.

Each directory holds a run of the same workloads and contenders. The tables and the plot go beside the first.
"""

import json
import sys
from collections import Counter
from pathlib import Path
from statistics import fmean

from tidegate._simulation.outcome import Figures

from ..simulated import mean_figures
from .benchmark import report
from .results import Lag, Result, Results, worst_lag
from .tables import markdown, targets_by_seed


def load(directory):
    results = Results(**json.loads((directory / "overload.json").read_text()))
    for row in results.workloads.values():
        for name, fields in row.items():
            lags = {side: Lag(**fields[side]) for side in ("caller_lag", "service_lag")}
            row[name] = Result(**{**fields, **lags, "figures": Figures(**fields["figures"])})
    return results


def join(runs):
    first = runs[0]
    workloads = {
        workload: {name: _join([run.workloads[workload][name] for run in runs]) for name in row}
        for workload, row in first.workloads.items()
    }
    return first._replace(seeds=[seed for run in runs for seed in run.seeds], workloads=workloads)


def _join(results):
    each = Result(*zip(*results, strict=True))
    return Result(
        figures=mean_figures(each.figures),
        outcomes=dict(sum(map(Counter, each.outcomes), Counter())),
        degraded=fmean(each.degraded),
        wait_error=None if None in each.wait_error else fmean(each.wait_error),
        returners=tuple(map(sum, zip(*each.returners, strict=True))),
        most_busy=max(each.most_busy),
        caller_lag=worst_lag(each.caller_lag),
        service_lag=worst_lag(each.service_lag),
    )


if __name__ == "__main__":
    directories = [Path(each) for each in sys.argv[1:]] or sys.exit(__doc__)
    runs = sorted(map(load, directories), key=lambda run: run.seeds)
    joined, out = join(runs), directories[0].parent / "together"
    out.mkdir(exist_ok=True)
    report(joined, f"{markdown(joined)}\n{targets_by_seed(runs)}", out)
