"""The processes of one contender for one workload."""

import json
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from tests.support.servers import PATIENCE, serve, until

from .service import SETTINGS

_UVICORN = [
    *("--factory", "--loop", "uvloop", "--http", "httptools", "--lifespan", "off"),
    # Or uvicorn's own limit would pay for a line at each refusal.
    *("--log-level", "error"),
    # Or an idle connection could close just as a caller takes it up.
    *("--timeout-keep-alive", "86400"),
]


class Run(NamedTuple):
    """A line of the service's journal, in real time."""

    key: int
    started: float
    due: float
    ended: float
    predicted_wait: float
    degraded: bool


class Stage(ExitStack):
    """Whatever is entered on it stops when it closes."""

    def __init__(self, workload, speed):
        super().__init__()
        self.workload = workload
        self.speed = speed

    def serve(self, *, processes=1, args=(), semaphore=None, gate=None, degraded_work=None):
        """Start the service. Each process has the whole pool of workers, so with several a gate must be the limit."""
        self._journals = Path(self.enter_context(TemporaryDirectory(prefix="tidegate-bench-")))
        settings = {
            "journals": str(self._journals),
            "workers": self.workload.workers,
            "degraded_work": degraded_work,
            "semaphore": semaphore,
            "gate": gate,
        }
        app, env = f"{__package__}.service:create_app", {SETTINGS: json.dumps(settings)}
        self._service = self.enter_context(serve("uvicorn", app, workers=processes, env=env, args=[*_UVICORN, *args]))
        until(lambda: len(list(self._journals.iterdir())) >= processes, explain=self._service.log)
        return self._service

    def finish(self):
        """Let the last runs end, and return them all."""
        if self._service.process.poll() is not None or "Traceback" in self._service.log():
            raise RuntimeError(f"the service failed during the replay:\n{self._service.log()[-4000:]}")
        self._service.stop(grace=PATIENCE)
        lines = [line.split() for journal in self._journals.iterdir() for line in journal.read_text().splitlines()]
        return [Run(int(key), *map(float, times), degraded == "1") for key, *times, degraded in lines]
