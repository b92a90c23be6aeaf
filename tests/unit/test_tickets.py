"""Tickets for work outside the middleware, and step budgets."""

import os
import subprocess
import sys

import pytest

from tidegate import Ticket, current_ticket


@pytest.mark.parametrize("value", ["50000", b"50000", " 50000.5 ", 50000])
def test_a_header_value_becomes_the_current_ticket(value):
    with Ticket.from_header(value) as ticket:
        assert current_ticket() is ticket and 40 < ticket.remaining() < 50.1
    assert current_ticket().remaining() is None


def test_no_value_means_no_deadline_and_a_bad_one_is_named(monkeypatch):
    assert Ticket.from_header(None).remaining() is Ticket.from_env().remaining() is None
    monkeypatch.setenv("BUDGET", "30s")
    with pytest.raises(ValueError, match="BUDGET must be the milliseconds left"):
        Ticket.from_env("BUDGET")


def test_a_subprocess_counts_its_own_start_up():
    code = "import time; time.sleep(0.3); from tidegate import Ticket; print(Ticket.from_env().remaining())"
    left = float(subprocess.check_output([sys.executable, "-c", code], env=os.environ | Ticket(50).environ()))
    assert 20 < left < (49.75 if sys.platform == "linux" else 50)


@pytest.mark.parametrize(
    ("left", "margin", "durations", "taken"),
    [(10, 0, [3] * 9, 3), (10, 2, [3] * 9, 2), (10, 0, [1, 1, 5, 1], 3), (None, 0, [3] * 9, 9), (0, 0, [1], 0)],
)
def test_steps_go_on_while_one_more_fits(left, margin, durations, taken):
    ticket = Ticket(left)
    now = ticket._clock()
    ticket._clock = lambda: now
    steps = []
    for step in ticket.steps(len(durations), margin):
        steps.append(step)
        now += durations[step]
    assert steps == list(range(taken))
