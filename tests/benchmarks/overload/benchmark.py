"""The whole overload benchmark: check, replay, report."""

import json
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.support.programs import require

from ..workloads import STANDARD, VARIED
from .contenders import CONTENDERS, PEERS_AND_GATE
from .plot import plot
from .replay import replay
from .results import Results, plain, sum_up
from .tables import markdown

WORKLOADS = STANDARD | VARIED
SPEED = 100
OUT = Path("build/bench")


def run(workloads=tuple(STANDARD), contenders=PEERS_AND_GATE, seed=0, speed=SPEED, out=OUT):
    """Print the tables, write overload.md, overload.json and overload.png in `out`, and return the `Results`."""
    chosen = {name: CONTENDERS[name] for name in contenders}
    _check_programs(chosen)
    out = Path(out)
    out.mkdir(parents=True, exist_ok=True)
    results = Results([seed], speed, {name: each.label for name, each in chosen.items()}, {})
    for number, name in enumerate(workloads, 1):
        workload, title = WORKLOADS[name], f"[{number}/{len(workloads)}] {name}"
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
    plot(results, out / "overload.png")
    print(f"Wrote overload.md, overload.json and overload.png in {out}", file=sys.stderr)


def _check_programs(contenders):
    for name, contender in contenders.items():
        for program in contender.needs:
            try:
                require(program)
            except pytest.skip.Exception as missing:
                raise SystemExit(f"{missing.msg}, or leave {name} out with --contenders") from None


def _show_progress(title, share):
    print(f"\r{title} {share:4.0%}" if sys.stderr.isatty() else ".", end="", file=sys.stderr, flush=True)
