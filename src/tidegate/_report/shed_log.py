"""The record of every shed request, for the user's hook and the `tidegate` logger."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass

from .._config.errors import Reason
from .._runtime import native

logger = logging.getLogger("tidegate")

_WINDOW = 5.0
_LINES_PER_WINDOW = 20


@dataclass(frozen=True)
class Shed(dict[str, object]):
    """One request that was not run. It is also a dictionary of its fields, so a JSON logger writes an object."""

    reason: Reason
    gate: str
    class_name: str
    route: str
    tenant: str | None
    attempt: int
    waited: float
    deadline_source: str | None  # the header that set the deadline
    retry_after: float
    estimated_wait: float
    enforced: bool = True  # False if the gate only observes, and the request ran anyway

    def __post_init__(self) -> None:
        self.update(vars(self))


class ShedLog:
    """Logs the first sheds of each class and reason in a window, and then how many it left out."""

    def __init__(self, gate: str, hook: Callable[[Shed], object] | None) -> None:
        self.gate_name = gate
        self.hook = hook
        self.start_afresh()

    def start_afresh(self) -> None:
        self._lock = native.new_lock()
        self._counts: dict[tuple[str, str], int] = {}

    def wants_line(self, class_name: str, kind: str) -> bool:
        with self._lock:
            opens_window = not self._counts
            key = (class_name, kind)
            count = self._counts[key] = self._counts.get(key, 0) + 1
        if opens_window:
            timer = threading.Timer(_WINDOW, self.sum_up)
            timer.daemon = True
            timer.start()
        return count <= _LINES_PER_WINDOW

    def write(self, shed: Shed, *, line: bool) -> None:
        if line:
            logger.warning(
                "%s: reason=%s gate=%r class=%r route=%r tenant=%r attempt=%d waited=%.3f deadline_source=%s",
                "shed" if shed.enforced else "would shed",
                *list(shed.values())[:8],
                extra={"shed": shed},
            )
        if self.hook is not None:
            try:
                self.hook(shed)
            except Exception:
                if self.wants_line(shed.class_name, "on_shed failed"):
                    logger.exception("on_shed failed")

    def sum_up(self) -> None:
        with self._lock:
            counts, self._counts = self._counts, {}
        for (class_name, kind), count in counts.items():
            if count > _LINES_PER_WINDOW:
                logger.warning(
                    "%d more not logged in the last %g s: reason=%s gate=%r class=%r",
                    *(count - _LINES_PER_WINDOW, _WINDOW, kind, self.gate_name, class_name),
                )
