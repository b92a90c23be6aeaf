"""A thread that exists only while it has work."""

from collections.abc import Callable
from functools import partial

from . import native


class OnDemandThread:
    def __init__(self) -> None:
        self._running = native.new_lock()

    def ensure_running(self, step: Callable[[], object], has_work: Callable[[], bool]) -> None:
        """Call this after adding work. `step` is repeated while there is some, and must sleep between its rounds."""
        if self._running.acquire(blocking=False):
            try:
                native.start_thread(partial(self._run, step, has_work))
            except RuntimeError:  # the process may have no more threads for now
                self._running.release()
                raise

    def _run(self, step: Callable[[], object], has_work: Callable[[], bool]) -> None:
        while True:
            try:
                step()
                while has_work():
                    step()
            finally:
                self._running.release()
            # Whoever added work just before the release found this thread running, and started no other.
            if not (has_work() and self._running.acquire(blocking=False)):
                return
