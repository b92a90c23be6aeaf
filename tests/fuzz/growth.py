"""How a request's time grows with the size of its most awkward parts: python -m tests.fuzz.growth"""

import logging
from functools import partial
from time import process_time
from timeit import repeat

from .target import HEADERS, Target

SIZES = (10_000, 100_000, 1_000_000)


def path(prefix, unit):
    return lambda size: (prefix + unit * (size // len(unit)) + b"!", b"", [])


def values(unit):
    return lambda size: (b"/agent", b"", [(name, unit * (size // len(unit))) for name in HEADERS])


CASES = {
    "slashes": path(b"/", b"/"),
    "segments": path(b"/", b"a/"),
    "digits for a number": path(b"/runs/", b"1"),
    "three wildcards in a segment": path(b"/v1/", b"-"),
    "three open ends": path(b"/files/", b"x/y/"),
    "undecodable path": path(b"/files/", b"\xc3"),
    "query": lambda size: (b"/status", b"id=%&" * (size // 5), []),
    "digits in every header": values(b"9"),
    "blanks in every header": values(b" "),
    "lists in every header": values(b"1,"),
    "a repeated header": lambda size: (b"/agent", b"", [("grpc-timeout", b"9999999S")] * (size // 20)),
}


def main():
    logging.disable()
    target = Target()
    print(f"{'µs through both middlewares':30}", *(f"{size:>9,} B" for size in SIZES))
    for name, case in CASES.items():
        best = [min(repeat(partial(target.check, "POST", *case(size)), timer=process_time, number=1)) for size in SIZES]
        print(f"{name:30}", *(f"{seconds * 1e6:11,.0f}" for seconds in best))


if __name__ == "__main__":
    main()
