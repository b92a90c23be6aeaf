"""Fuzzes the parsers with atheris, from the `fuzz` extra. The arguments are libFuzzer's:

python -m tests.fuzz.coverage_guided -runs=1000000 -max_len=400
"""

import logging
import sys
import tempfile
from pathlib import Path

import atheris

from tidegate._config import patterns
from tidegate._core import ticket
from tidegate._wire import headers, router, status
from tidegate.wsgi import connection

from .target import HEADERS, METHODS, PREFIXES, Target, check_route

# Regular expressions show the fuzzer no coverage, so it is given their words.
WORDS = (
    *("id=", "format=json", "&", "%69", "text/html", "attempt=", "t=", "1800000000.5", "1800000000000", "1,500"),
    *("999999999999", "nan", "inf", "1e999", "0m", "1H", "1n", "123e4567-e89b-12d3-a456-426614174000", "/steps"),
    *("/edit", "/x/", "/y/", ".json", ":run", "GET /", "{a}", "{a:path}", "{a:int}", "<a>", "<path:a>", "<int(b):a>"),
)


def check(target, data):
    """One byte picks the method and prefix. Then come the path, the query and headers, with 0xFF between them."""
    if not data:
        return
    choice, (path, query, *fields) = data[0], [*data[1:].split(b"\xff"), b""]
    if choice >= 224:
        check_route(path.decode(errors="replace"), query.decode(errors="replace"))
    else:
        pairs = [(HEADERS[field[0] % len(HEADERS)], field[1:]) for field in fields if field]
        target.check(METHODS[choice % len(METHODS)], PREFIXES[choice % len(PREFIXES)].encode() + path, query, pairs)


def instrument(*owners):
    """Only the parsers: the policy's branches depend on time, which would mislead the fuzzer."""
    for owner in owners:
        module = getattr(owner, "__module__", owner.__name__)
        for each in vars(owner).values():
            if hasattr(each, "__code__") and each.__module__ == module:
                atheris.instrument_func(each)


def main():
    logging.disable()
    instrument(headers, router, router.Router, status, patterns)
    atheris.instrument_func(ticket.parse_milliseconds)
    atheris.instrument_func(connection.proxy_age)
    target = Target()
    with tempfile.NamedTemporaryFile(prefix="tidegate-words-") as words:
        Path(words.name).write_text("".join(f'"{word}"\n' for word in WORDS))
        atheris.Setup([*sys.argv, f"-dict={words.name}"], lambda data: check(target, data))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
