"""Workloads from an hour of two production LLM services, read from a directory that the user gives.

The data is Microsoft's Azure LLM inference trace 2023 (https://github.com/Azure/AzurePublicDataset), under CC BY 4.0.
See Patel et al., "Splitwise: Efficient generative LLM inference using phase splitting", ISCA 2024.
"""

import csv
from argparse import ArgumentTypeError
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from random import Random
from typing import NamedTuple

from tidegate._simulation.traffic import Stream, Task

from .workloads import Workload

CODE_FILE = "AzureLLMInferenceTrace_code.csv"
CONVERSATION_FILE = "AzureLLMInferenceTrace_conv.csv"
COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
TRACE_NAMES = ("trace-code", "trace-conversation", "trace-both")
CREDIT = 'The traces are Microsoft\'s Azure LLM inference trace 2023, CC BY 4.0 (Patel et al., "Splitwise", ISCA 2024).'
SKIPPED = f"Skipped the real traces. To include them, pass --traces DIR; DIR has {CODE_FILE} and {CONVERSATION_FILE}."
TRACES_HELP = f"also play the real traces; DIR has {CODE_FILE} and {CONVERSATION_FILE}"

# The files give tokens, not run times. These set the runs' relative lengths, and the load sets their scale.
OVERHEAD_SECONDS = 0.3
INPUT_TOKENS_PER_SECOND = 5000
OUTPUT_TOKENS_PER_SECOND = 40


class TraceError(ArgumentTypeError):
    """A trace that cannot be read. argparse prints the message as it is."""


class Row(NamedTuple):
    at: float  # seconds after the file's first request
    work: float


class Source(NamedTuple):
    """One file's requests, as the callers of one stream."""

    rows: list
    stream: Stream
    load: float
    share_kept: float  # the whole trace would be too many requests a second for a replay on one machine

    def tasks(self, workers, random):
        kept = [row for row in self.rows if random.random() < self.share_kept]
        if not kept:
            return []
        scale = self.load * workers * self.rows[-1].at / sum(row.work for row in kept)
        [deadline] = self.stream.deadlines
        return [Task(row.at, row.work * scale, deadline, None, self.stream) for row in kept]


@dataclass(frozen=True)
class TraceWorkload(Workload):
    sources: tuple = ()

    def tasks(self, seed):
        """The seed chooses which rows are kept."""
        random = Random(seed)
        tasks = [task for source in self.sources for task in source.tasks(self.workers, random)]
        return sorted(tasks, key=lambda task: task.at)


def trace_workloads(directory):
    code, conversation = (read_rows(Path(directory).expanduser() / name) for name in (CODE_FILE, CONVERSATION_FILE))
    workloads = [
        _workload(_source(code, "code", load=0.8, share_kept=0.6, deadline=120)),
        _workload(_source(conversation, "conversation", load=1.3, share_kept=0.25, deadline=120)),
        _workload(
            _source(code, "code", load=0.3, share_kept=0.6, deadline=30),
            # As in `routes`, the route that overloads the service is not protected.
            _source(conversation, "conversation", load=1.2, share_kept=0.12, deadline=120, protected=False),
        ),
    ]
    return dict(zip(TRACE_NAMES, workloads, strict=True))


def read_rows(path):
    try:
        with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            requests = sorted(_requests(csv.DictReader(file, restval=""), path))
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None
    if not requests or requests[0].at == requests[-1].at:
        raise TraceError(f"{path} needs at least two requests at different times")
    return [Row(each.at - requests[0].at, each.work) for each in requests]


def add_traces_option(parser):
    """`options.traces` will hold the trace workloads by name, or none if the option is not given."""
    parser.add_argument("--traces", type=trace_workloads, default={}, metavar="DIR", help=TRACES_HELP)


def choose(parser, names, workloads):
    """The named workloads. A name that is not among them ends the program with a usage message."""
    for name in names:
        if name in TRACE_NAMES and name not in workloads:
            parser.error(f"{name} needs --traces DIR")
        if name not in workloads:
            parser.error(f"there is no workload {name!r}: choose from {', '.join(workloads)}")
    return {name: workloads[name] for name in names}


def _requests(reader, path):
    if not set(COLUMNS) <= set(reader.fieldnames or ()):
        raise TraceError(f"{path} needs the columns {', '.join(COLUMNS)}")
    for fields in reader:
        timestamp, input_tokens, output_tokens = (fields[column] for column in COLUMNS)
        try:
            # Not `timestamp()` on the bare time, which would depend on the machine's time zone.
            at = (datetime.fromisoformat(timestamp).replace(tzinfo=None) - datetime(2023, 1, 1)).total_seconds()
            work = int(input_tokens) / INPUT_TOKENS_PER_SECOND + int(output_tokens) / OUTPUT_TOKENS_PER_SECOND
        except ValueError as error:
            raise TraceError(f"{path}, line {reader.line_num}: {error}") from None
        yield Row(at, OVERHEAD_SECONDS + work)


def _source(rows, route, *, load, share_kept, deadline, protected=True):
    # The rows give the arrivals and the work, so the stream draws neither.
    stream = Stream([], None, (deadline,), "interactive", route, protected=protected)
    return Source(rows, stream, load, share_kept)


def _workload(*sources):
    return TraceWorkload([source.stream for source in sources], sources=sources)
