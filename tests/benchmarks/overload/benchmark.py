"""The whole overload benchmark: check, replay, report."""

import json
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.support.programs import require

from ..traces import CREDIT
from ..workloads import STANDARD
from .contenders import CONTENDERS, PEERS_AND_GATE
from .plot import plot
from .replay import replay
from .results import Results, plain, sum_up
from .tables import markdown

SPEED = 100
OUT = Path("build/bench")


def run(workloads=STANDARD, contenders=PEERS_AND_GATE, seed=0, speed=SPEED, out=OUT):
    """Play `workloads`, given by name. Print the tables, write them and the plots in `out`, and return `Results`."""
    chosen = {name: CONTENDERS[name] for name in contenders}
    _check_programs(chosen)
    out = Path(out)
    out.mkdir(parents=True, exist_ok=True)
    results = Results([seed], speed, {name: each.label for name, each in chosen.items()}, {})
    for number, (name, workload) in enumerate(workloads.items(), 1):
        title = f"[{number}/{len(workloads)}] {name}"
        print(title, end=" ", file=sys.stderr, flush=True)
        replays = replay(workload, workload.tasks(seed), chosen, speed, partial(_show_progress, title))
        row = results.workloads[name] = {contender: sum_up(each) for contender, each in replays.items()}
        lag = max(each.caller_lag.p99 for each in row.values())
        print(f" done, 99% of attempts sent within {lag:.1f} ms", file=sys.stderr)
    report(results, markdown(results), out)
    return results


def report(results, tables, out):
    print(f"\n{tables}")
    (out / "overload.md").write_text(tables)
    (out / "overload.json").write_text(json.dumps(plain(results), indent=2) + "\n")
    written = ["overload.md", "overload.json"]
    for name, part, note in [("overload.png", results.generated(), ""), ("traces.png", results.traces(), CREDIT)]:
        if part.workloads:
            plot(part, out / name, note)
            written.append(name)
    print(f"Wrote {', '.join(written)} in {out}", file=sys.stderr)


def _check_programs(contenders):
    for name, contender in contenders.items():
        for program in contender.needs:
            try:
                require(program)
            except pytest.skip.Exception as missing:
                raise SystemExit(f"{missing.msg}, or leave {name} out with --contenders") from None


def _show_progress(title, share):
    print(f"\r{title} {share:4.0%}" if sys.stderr.isatty() else ".", end="", file=sys.stderr, flush=True)
