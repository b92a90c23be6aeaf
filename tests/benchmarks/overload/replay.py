"""One workload's tasks, played against several contenders side by side."""

import asyncio
import gc
import resource
from contextlib import ExitStack, contextmanager
from time import monotonic
from typing import NamedTuple

import uvloop

from .callers import Callers, Clock
from .stage import Stage

# Real seconds between contenders. They get the same tasks, and one process cannot send a burst to all of them at once.
_STAGGER = 0.37
_OPEN_FILES = 10_000


class Replay(NamedTuple):
    attempts: list
    caller_lags: list  # real seconds by which each attempt was sent late
    service_lags: list  # real seconds by which each finished run ended late


def replay(workload, tasks, contenders, speed, progress=lambda share: None):
    """By name, each contender's `Replay`. About once a second, `progress` gets the share of tasks that are due."""
    _allow_open_files()
    with ExitStack() as stack:
        stages = {name: stack.enter_context(Stage(workload, speed)) for name in contenders}
        addresses = {name: contender.start(stages[name]).address for name, contender in contenders.items()}
        with _no_collector():
            callers = {
                name: Callers(addresses[name], Clock(monotonic() + _STAGGER * n, speed), workload, each.keep_alive)
                for n, (name, each) in enumerate(contenders.items(), 1)
            }
            uvloop.run(_play(list(callers.values()), tasks, progress))
        return {name: _join(callers[name], stages[name].finish()) for name in contenders}


async def _play(callers, tasks, progress):
    async with asyncio.TaskGroup() as group:
        playing = [group.create_task(each.play(tasks)) for each in callers]
        while (await asyncio.wait(playing, timeout=1))[1]:
            progress(min(callers[0].clock.now() / tasks[-1].at, 1))


def _join(callers, runs):
    """Add the service's side of each attempt to its caller's."""
    clock, lags = callers.clock, []
    for run in runs:
        attempt = callers.attempts[run.key]
        attempt.started = clock.agent(run.started)
        attempt.busy = (run.ended - run.started) * clock.speed
        attempt.degraded = run.degraded
        attempt.predicted_wait = run.predicted_wait * clock.speed or None
        # A run that ended too late for its answer to arrive was as useless as one that was stopped.
        attempt.cut = not attempt.on_time
        if run.due < clock.real(attempt.task.deadline_at(attempt.sent)):
            lags.append(run.ended - run.due)
    return Replay(callers.attempts, callers.lags, lags)


def _allow_open_files():
    """With no limit in front, callers hold more connections than the usual 1,024. The servers inherit this."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _OPEN_FILES) if hard >= 0 else _OPEN_FILES, hard))


@contextmanager
def _no_collector():
    """A full collection would hold every caller up for seconds of agent time."""
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
