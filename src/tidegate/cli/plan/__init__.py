"""`tidegate plan`: what a gate would do with some traffic, and the concurrency that the traffic needs."""

import argparse
import os
import sys
from dataclasses import replace
from math import ceil, inf
from pathlib import Path

from ..._config.rules import Rules
from ..._config.settings import Settings
from ..._simulation.sample import MOST_REQUESTS, Behaviour, Sample, TooMuchTraffic
from ..._simulation.sizing import Target, size
from ..._simulation.trial import play
from . import plot, report, values
from .errors import Mistake
from .loading import load_settings
from .loads import read_loads

_DESCRIPTION = """\
Play steady traffic against a gate's own rules, with the real policy, in
simulated time. Prints for each class what would be served on time, shed and
late, how long it would wait, and the least concurrency that meets a target.
The module is imported, but no request is sent and the gate's store stays shut."""
_EPILOG = """\
Rates are written like 0.5/s, 30/min or 200/h, and times like 500ms, 12s or 2m.
Give the traffic of everything that shares the gate's limit: a server's workers,
or with Redis the fleet. Run times leave out the wait. Arrivals are assumed to
be Poisson and run times log-normal; a class's rate= is not simulated.

examples:
  tidegate plan app:gate --rate 30/min --median 12s --p95 60s
  tidegate plan src/app.py:gate --class chat 1/s 2s 8s --class batch 2/min 40s 2m
  tidegate plan app:gate --rate 2/s --median 3s --p95 9s --target-wait 1s --plot plan.png"""


def add_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "plan",
        help="simulate a gate under your traffic, and find the concurrency that it needs",
        usage="%(prog)s MODULE:GATE --rate RATE --median TIME --p95 TIME [options]\n"
        "       %(prog)s MODULE:GATE --class NAME RATE MEDIAN P95 [--class ...] [options]",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "gate", metavar="MODULE:GATE", help="as in app:gate or src/app.py:gate; app, if it has one gate"
    )
    add = parser.add_argument_group("traffic").add_argument
    add("--rate", type=values.rate, help="how often requests arrive, for a gate with one class")
    add("--median", type=values.duration, metavar="TIME", help="their median run time")
    add("--p95", type=values.duration, metavar="TIME", help="the run time that 95%% of them stay within")
    add(
        "--class",
        dest="classes",
        action="append",
        nargs="+",
        metavar=("NAME", "RATE MEDIAN P95"),
        help="the same three, once for each class; NAME 0 for a class without traffic",
    )
    add = parser.add_argument_group("target, for each class").add_argument
    add("--target", type=values.share, default=0.99, metavar="SHARE", help="served on time (default: 99%%)")
    add("--target-wait", type=values.wait, default=inf, metavar="TIME", help="the longest p95 wait (default: any)")
    add = parser.add_argument_group("what if").add_argument
    add("--concurrency", type=int, metavar="N", help="in place of the gate's own")
    add("--retries", type=int, default=0, metavar="N", help="times that a shed caller comes back, up to 5 (default: 0)")
    add(
        "--caller-deadline",
        type=values.duration,
        default=inf,
        metavar="TIME",
        help="what callers send in X-Deadline-Ms; the shorter of this and a class's deadline holds",
    )
    add("--no-ceiling", action="store_true", help="handlers run on past the deadline (default: they stop there)")
    add = parser.add_argument_group("output").add_argument
    add(
        "--plot", metavar="FILE", help="draw served and waited by concurrency, as .png, .svg or .pdf (needs matplotlib)"
    )
    add("--seed", type=int, default=0, metavar="N", help="picks the traffic (default: %(default)s)")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    try:
        _plan(options)
    except Mistake as mistake:
        print(f"tidegate plan: error: {mistake}", file=sys.stderr)
        raise SystemExit(2) from None


def _plan(options: argparse.Namespace) -> None:
    # Importing the app may change the current directory.
    picture = None if options.plot is None else Path(os.path.expanduser(options.plot)).absolute()
    if picture:
        plot.check(picture)
    settings = load_settings(options.gate)
    sample = _sample(options, _rules(settings, options.concurrency))
    target = Target(options.target, options.target_wait)
    print(report.traffic(sample), end="\n\n", flush=True)
    planned = play(sample, sample.rules.concurrency)
    print(report.outcome(sample, planned), end="\n\n", flush=True)
    sizing = size(sample, target, planned)
    print(report.verdict(sample, target, sizing), end="\n\n")
    if not sizing.held_back and sizing.trial is not planned:
        print(report.outcome(sample, sizing.trial), end="\n\n")
    print(report.assumptions(sample, target, settings), flush=True)
    if picture:
        plot.write(picture, sample, target, planned, sizing)
        print(f"\nWrote {options.plot}")


def _rules(settings: Settings, concurrency: int | None) -> Rules:
    slots = settings.concurrency if concurrency is None else concurrency
    try:
        return replace(settings, concurrency=slots, min_concurrency=None, enforce=True).checked()[1]
    except ValueError as error:
        raise Mistake(f"--concurrency {slots} does not suit this gate: {error}") from None


def _sample(options: argparse.Namespace, rules: Rules) -> Sample:
    if not 0 <= options.retries <= 5:
        raise Mistake(f"--retries {options.retries} is out of range: give 0 to 5")
    loads = read_loads(options, [each.name for each in rules.classes])
    behaviour = Behaviour(options.retries, options.caller_deadline, stops=not options.no_ceiling)
    try:
        return Sample(rules, loads, behaviour, options.target, options.seed)
    except TooMuchTraffic as error:
        length, parts = values.show_duration(error.seconds), ceil(error.requests / MOST_REQUESTS)
        raise Mistake(
            f"this is too much traffic to simulate: runs and waits this long take {length} to measure, which is "
            f"{error.requests:,.0f} requests, and the most is {MOST_REQUESTS:,}. Check the units, or plan a part of "
            f"it: divide each rate and --concurrency by {parts:,} or more, and multiply the answer back."
        ) from None
