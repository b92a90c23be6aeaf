"""Waiting for a drained gate's last runs, and draining when the server is told to stop."""

import os
import signal
from collections.abc import Generator
from math import inf
from time import monotonic
from types import FrameType
from typing import Any

from . import native, waking
from .engine import Engine
from .settings import Duration, seconds

_LOOK_EVERY = 0.02


class Draining:
    """Await it, or call `wait()`, to go on once this worker's runs have ended. Neither is needed."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def wait(self, timeout: Duration | None = None) -> bool:
        """Whether the runs ended in time."""
        give_up_at = monotonic() + (inf if timeout is None else seconds("timeout", timeout))
        alarm = waking.blocking_alarm()
        while not self._engine.is_idle() and monotonic() < give_up_at:
            alarm.sleep(_LOOK_EVERY)
        return self._engine.is_idle()

    def __await__(self) -> Generator[Any, None, None]:
        alarm = waking.async_alarm()
        while not self._engine.is_idle():
            yield from alarm.sleep(_LOOK_EVERY).__await__()


def drain_on_sigterm(engine: Engine) -> None:
    servers_handler = signal.getsignal(signal.SIGTERM)

    def stop_when_idle() -> None:
        Draining(engine).wait()
        # The last answers are written just after their slots are free.
        native.original("time", "sleep")(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    def handle(number: int, frame: FrameType | None) -> None:
        engine.drain()
        if callable(servers_handler):
            servers_handler(number, frame)
        elif servers_handler == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            native.start_thread(stop_when_idle)

    try:
        signal.signal(signal.SIGTERM, handle)
    except ValueError:
        return  # not the main thread, as under a test client: no signal will come here
    if hasattr(signal, "siginterrupt"):
        # Setting a handler undoes the server's wish that the signal leave its system calls alone.
        signal.siginterrupt(signal.SIGTERM, False)
