"""The overload workloads over real sockets, the gate beside its peers."""

import signal
import sys
from argparse import SUPPRESS, ArgumentParser
from math import inf

from ..traces import SKIPPED, TRACE_NAMES, add_traces_option, choose
from ..workloads import STANDARD, VARIED
from .benchmark import OUT, SPEED, run
from .contenders import CONTENDERS


def main():
    parser = ArgumentParser("python -m tests.benchmarks.overload", description=__doc__, argument_default=SUPPRESS)
    for option, names, default in [
        ("--workloads", [*STANDARD, *VARIED, *TRACE_NAMES], "the first seven, and the traces if given"),
        ("--contenders", CONTENDERS, "those up to tidegate"),
    ]:
        described = f"any of {', '.join(names)} (default: {default})"
        parser.add_argument(option, nargs="+", choices=names, metavar="NAME", help=described)
    add_traces_option(parser)
    parser.add_argument("--seed", type=int, metavar="N", help="draws the tasks (default: 0)")
    parser.add_argument("--speed", type=float, default=SPEED, help=f"times faster than life (default: {SPEED})")
    parser.add_argument("--out", metavar="DIR", help=f"where the tables, figures and plot go (default: {OUT})")
    options = parser.parse_args()
    if not 1 <= options.speed < inf:
        parser.error("--speed must be 1 or more")
    traces = vars(options).pop("traces")
    if "workloads" in options:
        options.workloads = choose(parser, options.workloads, STANDARD | VARIED | traces)
    else:
        options.workloads = STANDARD | traces
        if not traces:
            print(SKIPPED, file=sys.stderr)
    # The servers have their own sessions, so they stop only if this process unwinds.
    for each in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        run(**vars(options))
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
