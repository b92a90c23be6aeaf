"""Whole overloads in virtual time, beside a model of a proxy's queue."""

import pytest

from tests.benchmarks.proxy_model import TUNINGS
from tests.benchmarks.simulated import compare, mean_figures, play_gate, prediction_error, returners
from tests.benchmarks.workloads import STANDARD, VARIED
from tidegate._policy import burst, triage
from tidegate._simulation.outcome import figures
from tidegate._simulation.simulator import GateSimulation

# Not the seeds that the constants were chosen on.
SEEDS = (101, 102)


def test_the_gate_answers_as_much_as_a_proxy_and_protects_the_right_tasks():
    results = {name: compare(workload, SEEDS)[0] for name, workload in STANDARD.items()}
    fair, patient, gate = (
        mean_figures(each[name] for each in results.values()) for name in ("fair", "patient", "tidegate")
    )
    assert gate.missed < fair.missed
    assert gate.waste < patient.waste / 1.8
    assert gate.no < fair.no
    shares = [each["tidegate"].on_time / max(each[tuning].on_time for tuning in TUNINGS) for each in results.values()]
    # On two seeds, luck moves one workload's answers by up to 3%.
    assert min(shares) > 0.95 and sum(shares) > 0.99 * len(shares)
    assert results["tenant"]["tidegate"].missed < 0.015
    assert results["routes"]["tidegate"].missed < 0.05


def test_a_quick_route_keeps_its_share_among_many_tenants():
    results = compare(VARIED["routes-30-tenants"], SEEDS[:1])[0]
    assert results["tidegate"].missed < 0.07
    assert results["tidegate"].no < results["fair"].no / 3


def test_an_overload_is_noticed_when_many_tenants_share_it():
    attempts = play_gate(VARIED["20-tenants"], SEEDS[0])
    assert figures(attempts).no < 4


def test_quiet_tenants_are_served_among_many_noisy_ones():
    assert mean_figures(figures(play_gate(VARIED["10-noisy"], seed)) for seed in range(101, 107)).missed < 0.025


def test_service_resumes_after_a_long_stall():
    workload = VARIED["stall"]
    attempts = play_gate(workload, SEEDS[0])
    stall_from, stall_until = workload.stall
    during = [each for each in attempts if stall_from + 100 < each.sent < stall_until - 30 and each.started is None]
    after = [each for each in attempts if each.task.at > stall_until + 100]
    assert sum(each.ended == each.sent for each in during) > 0.6 * len(during)
    assert figures(after).missed < 0.02


def test_the_gate_is_honest_about_passing_bursts():
    attempts = [each for seed in SEEDS for each in play_gate(VARIED["spikes"], seed)]
    assert prediction_error(attempts) < 0.3
    came_back, admitted = returners(attempts)
    assert admitted > 0.75 * came_back


def test_predictions_hold_with_more_runs_in_progress_than_are_remembered():
    workload = VARIED["400-workers"]
    tasks = [task for task in workload.tasks(SEEDS[0]) if task.at < 1200]
    assert prediction_error(GateSimulation(workload.rules()).play(tasks)) < 0.25


def test_callers_who_are_told_to_stay_away_are_served_once_an_overload_ends():
    results = compare(VARIED["waves"], SEEDS)[0]
    assert results["tidegate"].on_time > 0.965 * results["patient"].on_time


@pytest.mark.parametrize("scale", [2**-7, 2**6])
def test_the_policy_has_no_time_scale(scale, monkeypatch):
    workload = STANDARD["sustained"]
    tasks, rules = workload.tasks(SEEDS[0])[:2000], workload.rules()
    expected = [each.on_time for each in GateSimulation(rules).play(tasks)]

    # These two caps are the only figures in seconds.
    monkeypatch.setattr(burst, "LONGEST_MOMENT", 0.25 * scale)
    monkeypatch.setattr(triage, "LONGEST_RETRY_AFTER", 60 * scale)
    stream = tasks[0].stream
    scaled = [task._make((task.at * scale, task.work * scale, task.deadline * scale, None, stream)) for task in tasks]
    classes = tuple(each._replace(max_wait=each.max_wait * scale) for each in rules.classes)
    assert [each.on_time for each in GateSimulation(rules._replace(classes=classes)).play(scaled)] == expected
