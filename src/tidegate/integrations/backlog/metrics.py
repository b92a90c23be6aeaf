"""The backlogs' Prometheus metrics, read when they are scraped."""

import threading
from collections.abc import Callable, Iterator
from time import monotonic
from typing import NamedTuple

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ..._config.errors import Reason
from ..._report.labels import Living, labelled
from ..._report.prometheus import add_source
from ..._report.shed_log import logger
from .ledger import DROPPED

_LONGEST_LOOK = 0.25  # of one scrape, for all queues together
_REASONS = (Reason.QUEUE_FULL.value, Reason.WAIT_TOO_LONG.value, Reason.EXPIRED.value)

_watchers: "Living[Watcher]" = Living()


class Figures(NamedTuple):
    depth: int | None
    age: float | None
    counts: dict[str, int]


class _Look(threading.Thread):
    """One read of a queue, in a thread, because a client without timeouts can hang for good."""

    figures: Figures | None = None
    error: Exception | None = None

    def __init__(self, read: Callable[[], Figures]) -> None:
        super().__init__(name="tidegate-backlog", daemon=True)
        self._read = read
        self.give_up_at = monotonic() + _LONGEST_LOOK
        self.start()

    def run(self) -> None:
        try:
            self.figures = self._read()
        except Exception as error:
            self.error = error


class Watcher:
    """Shows a backlog for as long as it lives."""

    def __init__(self, name: str, place: str, read: Callable[[], Figures]) -> None:
        self.name = name
        self._where = place
        self._read = read
        self._look: _Look | None = None
        self._was_up = True
        _watchers.add(self)
        add_source(_families)

    def _place(self) -> str:
        return self._where

    def look(self) -> _Look:
        if self._look is None or not self._look.is_alive():
            self._look = _Look(self._read)
        return self._look

    def figures(self, look: _Look) -> Figures | None:
        look.join(max(look.give_up_at - monotonic(), 0))
        figures = look.figures
        if figures is None and self._was_up:
            logger.warning("backlog %r cannot be read for its metrics: %r", self.name, look.error or "no answer")
        self._was_up = figures is not None
        return figures


def _families() -> Iterator[Metric]:
    def gauge(name: str, text: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"tidegate_backlog_{name}", text, labels=["backlog"])

    up = gauge("up", "0 while the queue cannot be read, and its other metrics are left out.")
    depth = gauge("depth", "Jobs in the queue, expired ones included.")
    age = gauge("oldest_age_seconds", "Age of the oldest job in the queue.")
    shed = CounterMetricFamily(
        "tidegate_backlog_shed", "Attempts to enqueue that were refused.", labels=["backlog", "reason"]
    )
    dropped = CounterMetricFamily("tidegate_backlog_dropped", "Expired jobs that were not run.", labels=["backlog"])
    for label, watcher, look in [(label, each, each.look()) for label, each in labelled(_watchers.all()).items()]:
        figures, labels = watcher.figures(look), [label]
        up.add_metric(labels, int(figures is not None))
        if figures is None:
            continue
        for family, value in ((depth, figures.depth), (age, figures.age)):
            if value is not None:
                family.add_metric(labels, value)
        for reason in _REASONS:
            shed.add_metric([*labels, reason], figures.counts.get(reason, 0))
        dropped.add_metric(labels, figures.counts.get(DROPPED, 0))
    yield from (up, depth, age, shed, dropped)
