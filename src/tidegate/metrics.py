"""The Prometheus collector, for a registry of your own."""

from ._report.prometheus import GateCollector

__all__ = ["GateCollector"]
