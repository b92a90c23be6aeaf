"""What became of each attempt, and the figures that sum it up."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from .traffic import Task


@dataclass
class Attempt:
    task: Task
    number: int
    sent: float
    ended: float = 0.0  # when the caller had its answer or gave up
    on_time: bool = False
    started: float | None = None
    busy: float = 0.0  # seconds for which it held a worker
    cut: bool = False  # its run reached the deadline
    degraded: bool = False
    reason: str | None = None
    predicted_wait: float | None = None  # only if it queued


class Figures(NamedTuple):
    """Only tasks whose work fits their deadline count."""

    on_time: int  # tasks answered within their deadline
    missed: float  # the share of protected tasks that were not
    waste: float  # the share of busy time spent on runs that ended late only because they started late
    no: float  # mean seconds from sending an attempt to its failure


def figures(attempts: Sequence[Attempt]) -> Figures:
    counted = [each for each in attempts if each.task.work <= each.task.deadline]
    protected = [each for each in counted if each.task.stream.protected]
    offered = sum(each.number == 1 for each in protected)
    failures = [each.ended - each.sent for each in counted if not each.on_time]
    busy = sum(each.busy for each in attempts)
    return Figures(
        on_time=sum(each.on_time for each in counted),
        missed=1 - sum(each.on_time for each in protected) / offered if offered else 0.0,
        waste=sum(each.busy for each in counted if each.cut) / busy if busy else 0.0,
        no=fmean(failures) if failures else 0.0,
    )
