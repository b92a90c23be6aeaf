"""The changing load of `tidegate demo --serve`."""

from collections.abc import Iterator
from itertools import cycle
from random import Random
from typing import NamedTuple

SLOTS = 8
RUN_SECONDS = {"chat": 1.0, "batch": 3.0}


class Phase(NamedTuple):
    """Rates are callers a second."""

    title: str
    seconds: float
    chat: float
    chat_retries: float = 0.0
    batch: float = 0.3


class Caller(NamedTuple):
    at: float
    phase: Phase
    class_name: str
    attempt: int  # from 0
    work: float
    caller_max_wait: float


PHASES = (
    Phase("Calm: about half of the slots are in use.", 15, chat=3),
    Phase("Overload: twice the work that the slots can do.", 40, chat=12, batch=1.3),
    Phase("Retry storm: few new callers, but one upstream service retries without a pause.", 30, 2, chat_retries=14),
    Phase("Recovery: the retries stop and the queue empties.", 50, chat=2.5),
)


def callers(seed: int, seconds: float) -> Iterator[Caller]:
    """Poisson arrivals, in order, through `PHASES` again and again."""
    random = Random(seed)
    began = 0.0
    for phase in cycle(PHASES):
        rates = phase.chat, phase.chat_retries, phase.batch
        at = began
        while at < began + phase.seconds:
            if at >= seconds:
                return
            [(name, attempt)] = random.choices([("chat", 0), ("chat", 1), ("batch", 0)], rates)
            usual = RUN_SECONDS[name]
            yield Caller(at, phase, name, attempt, usual * random.uniform(0.5, 1.5), usual * random.uniform(2.5, 15))
            at += random.expovariate(sum(rates))
        began += phase.seconds
