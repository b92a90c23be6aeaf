"""Prometheus metrics, read from the gates when they are scraped."""

import os
from collections.abc import Callable, Iterator
from functools import cache
from typing import Protocol

from prometheus_client import REGISTRY, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from .labels import Living, Named, labelled
from .snapshot import Histogram, Snapshot

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# Metric name, the field of ClassSnapshot that it shows, and its help text.
_GAUGES = (
    ("in_flight", "running", "Requests that hold a slot."),
    ("waiting", "waiting", "Requests that wait for a slot."),
    ("waiting_retries", "waiting_retries", "Waiting requests that are marked as retries."),
    ("waiting_reservations", "waiting_reservations", "Waiting requests that are reservations."),
    ("oldest_waiting_seconds", "oldest_waiting", "Age of the oldest waiting request."),
    ("estimated_wait_seconds", "estimated_wait", "Predicted wait of a request that arrives now."),
    ("wait_to_service_ratio", "wait_to_service_ratio", "Mean wait over mean run time in the last minute."),
    ("concurrency", "concurrency", "The most slots that the class can hold."),
    # No counter, because it falls when a call turns out to have used less than its estimate.
    ("spent_tokens", "tokens", "Tokens that runs have spent since the server started."),
)
_COUNTERS = (
    ("admitted", "admitted", "Requests that were started."),
    ("needless_refusals", "needless_refusals", "Refused requests that would have got a slot in time."),
    ("late_refusals", "late_refusals", "Requests that waited as long as they could, and then were refused."),
    ("retries", "retries", "Requests marked as retries, whether they were started or shed."),
    ("degraded", "degraded", "Runs that asked, and were told to do the cheap version."),
    ("late", "late", "Runs that ended after their deadline."),
    ("late_work_seconds", "late_work_seconds", "Time spent on runs that ended after their deadline."),
    ("lost_tokens", "lost_tokens", "Tokens spent on runs that did not finish."),
    ("quota_wait_seconds", "quota_wait_seconds", "Time that model calls have waited for quota."),
    ("quota_refusals", "quota_refusals", "Model calls that the gate refused for lack of quota."),
)
_QUOTA_GAUGES = (
    ("quota_limit", "limit", "What a model may use in each period."),
    ("quota_available", "available", "What could be spent at once."),
    ("quota_used_ratio", "used_share", "The share of the limit that the gate's calls used in about the last period."),
)
_BY_REASON = (
    ("shed", "shed", "Requests that were not run."),
    ("would_shed", "would_shed", "Requests that an enforcing gate would not have run."),
)
_HISTOGRAMS = (
    ("wait_seconds", "waits", "Time from arrival to start."),
    ("service_seconds", "services", "Time from start to end."),
)
_PER_GATE: tuple[tuple[type[GaugeMetricFamily | CounterMetricFamily], str, str], ...] = (
    (CounterMetricFamily, "unmatched", "Requests that no class took."),
    (GaugeMetricFamily, "store_up", "0 while the store cannot be reached, and each worker keeps to its share."),
)
_LABELS = ("gate", "class")


class _Watched(Named, Protocol):
    def snapshot(self) -> Snapshot: ...


_gates: Living[_Watched] = Living()
_sources: set[Callable[[], Iterator[Metric]]] = set()


class GateCollector(Collector):
    """Collects the given gates, or else every gate and backlog in the process. One is in the default registry."""

    def __init__(self, *gates: _Watched) -> None:
        self._gates = gates

    def describe(self) -> Iterator[Metric]:
        # Without this, registering would take snapshots, which opens the gates' stores at import.
        return _families({})

    def collect(self) -> Iterator[Metric]:
        yield from _families({label: gate.snapshot() for label, gate in labelled(self._gates or _gates.all()).items()})
        for source in () if self._gates else list(_sources):
            yield from source()


def watch(gate: _Watched) -> None:
    """Show `gate` in the default registry for as long as it lives."""
    _gates.add(gate)
    _register()


def add_source(source: Callable[[], Iterator[Metric]]) -> None:
    """Show an integration's metrics wherever every gate's are shown."""
    _sources.add(source)
    _register()


def scrape() -> bytes:
    """The app's metrics and the gates', as text."""
    registry = REGISTRY
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        registry = CollectorRegistry()
        add_workers: Callable[[CollectorRegistry], object] = MultiProcessCollector
        add_workers(registry)
        registry.register(GateCollector())
    return generate_latest(registry)


@cache
def _register() -> None:
    REGISTRY.register(GateCollector())


def _families(gates: dict[str, Snapshot]) -> Iterator[Metric]:
    classes = [((label, name), figures) for label, gate in gates.items() for name, figures in gate.classes.items()]
    for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
        for name, field, text in table:
            family = kind(f"tidegate_{name}", text, labels=_LABELS)
            for labels, figures in classes:
                family.add_metric(labels, getattr(figures, field))
            yield family
    for name, field, text in _BY_REASON:
        family = CounterMetricFamily(f"tidegate_{name}", text, labels=(*_LABELS, "reason"))
        for labels, figures in classes:
            for reason, count in getattr(figures, field).items():
                family.add_metric((*labels, reason), count)
        yield family
    for name, field, text in _HISTOGRAMS:
        histograms = HistogramMetricFamily(f"tidegate_{name}", text, labels=_LABELS)
        for labels, figures in classes:
            histogram: Histogram = getattr(figures, field)
            buckets = zip((*map(str, histogram.bounds), "+Inf"), histogram.counts, strict=True)
            histograms.add_metric(labels, list(buckets), histogram.seconds)
        yield histograms
    for name, field, text in _QUOTA_GAUGES:
        gauges = GaugeMetricFamily(f"tidegate_{name}", text, labels=("gate", "quota", "model", "unit", "period"))
        for label, gate in gates.items():
            for each in gate.quotas:
                gauges.add_metric(
                    (label, each.quota, each.model or "", each.unit, f"{each.period:g}"), getattr(each, field)
                )
        yield gauges
    for kind, name, text in _PER_GATE:
        family = kind(f"tidegate_{name}", text, labels=("gate",))
        for label, gate in gates.items():
            family.add_metric((label,), getattr(gate, name))
        yield family
