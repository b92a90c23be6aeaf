"""The thread that sweeps reservations, or times observed requests, comes back after a failure."""

import sys
from queue import SimpleQueue

import pytest

from tidegate._runtime import native
from tidegate._runtime.on_demand import OnDemandThread


def test_a_step_that_fails_does_not_keep_later_work_from_running(monkeypatch):
    thread, events = OnDemandThread(), SimpleQueue()
    monkeypatch.setattr(sys, "unraisablehook", lambda failure: events.put(failure.exc_type))
    thread.ensure_running(lambda: 1 / 0, bool)
    assert events.get(timeout=10) is ZeroDivisionError
    thread.ensure_running(lambda: events.put("ran"), bool)
    assert events.get(timeout=10) == "ran"


def test_a_thread_that_could_not_start_is_started_for_the_next_work(monkeypatch):
    def no_more_threads(work):
        raise RuntimeError("can't start new thread")

    thread, events = OnDemandThread(), SimpleQueue()
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(native, "start_thread", no_more_threads)
        thread.ensure_running(lambda: events.put("first"), bool)
    thread.ensure_running(lambda: events.put("second"), bool)
    assert events.get(timeout=10) == "second"
