"""`tidegate demo`: the same overload, without and then with the gate."""

import argparse
import asyncio
import logging
import shlex
import sys
from importlib.util import find_spec

from ...gate import Gate
from . import report, traffic


def add_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "overload a pretend agent on loopback, without and then with the gate (about 15 s)"
    parser = commands.add_parser("demo", help=summary, description=summary)
    parser.add_argument("--seed", type=int, default=1, help="picks the traffic (default: %(default)s)")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    if find_spec("uvicorn") is None:
        raise SystemExit(
            "tidegate demo needs uvicorn. Install it with:\n\n"
            f"    {shlex.quote(sys.executable)} -m pip install uvicorn\n\n"
            "or, in a checkout of tidegate, with: pip install '.[demo]'"
        )
    # The gate logs its refusals, which would bury the progress lines.
    logging.getLogger("tidegate").setLevel(logging.ERROR)
    calls = traffic.plan(options.seed)
    print(report.introduction(calls))
    without = _overload("Without the gate", calls, None)
    gate = Gate(concurrency=traffic.SLOTS, routes=["POST /agent"])
    gated = _overload(f'With protect(app, Gate(concurrency={traffic.SLOTS}, routes=["POST /agent"]))', calls, gate)
    print(report.comparison(without, gated))


def _overload(title: str, calls: list[traffic.Call], gate: Gate | None) -> report.Outcome:
    from .service import Agent, serving

    print(f"\n{title}", flush=True)
    agent = Agent()
    with serving(agent, gate) as address:
        replies = asyncio.run(traffic.send(calls, address, report.Progress(len(calls)).show))
        return report.Outcome(replies, finished=frozenset(agent.finished), unfinished=agent.unfinished)
