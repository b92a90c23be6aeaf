"""What the gate costs one service, and the figures that sum up many."""

from statistics import fmean
from typing import NamedTuple

from .queues import Gated, Semaphore, hangs_up_at
from .services import Service, draw_service

# A service is harmed if the gate gives less than this share of the semaphore's answers.
HARMED_BELOW = 0.97


class Result(NamedTuple):
    answers: int
    time_to_refusal: float  # the mean, in seconds, or 0 if nothing was refused


class Comparison(NamedTuple):
    service: Service
    gate: Result
    semaphore: Result

    @property
    def share(self):
        return self.gate.answers / self.semaphore.answers if self.semaphore.answers else 1.0


class Summary(NamedTuple):
    services: int
    harmed: float
    worst: float
    mean: float
    sooner: float  # how many times as soon the gate refuses


def compare(family, seed, rival=Gated):
    service = draw_service(family, seed)
    plays = service.plays()
    return Comparison(service, play(rival, service, plays), play(Semaphore, service, plays))


def play(queue, service, plays):
    """Only real interactive runs count, and only until the traffic ends, so a queue left over flatters nobody."""
    answers, refusals = 0, []
    for tasks in plays:
        end = max((task.at for task in tasks if task.stream.protected), default=0)
        for attempt in queue(service).play(tasks):
            if attempt.task.stream.protected:
                answers += attempt.on_time and attempt.ended <= min(end, hangs_up_at(attempt))
                if attempt.started is None:
                    refusals.append(attempt.ended - attempt.sent)
    return Result(answers, fmean(refusals or [0]))


def summarise(comparisons):
    shares = [each.share for each in comparisons]
    gate = sum(each.gate.time_to_refusal for each in comparisons)
    semaphore = sum(each.semaphore.time_to_refusal for each in comparisons)
    harmed = fmean(share < HARMED_BELOW for share in shares)
    return Summary(len(shares), harmed, min(shares), fmean(shares), semaphore / gate if gate else 1.0)
