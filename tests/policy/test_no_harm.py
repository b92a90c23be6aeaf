"""With its defaults, the gate answers as much as a plain semaphore. `make bench` plays far more services."""

from dataclasses import replace
from math import inf
from statistics import fmean

import pytest

from tests.benchmarks.proxy_model import TUNINGS, ProxySimulation
from tests.benchmarks.simulated import play_gate
from tests.benchmarks.sweep.compare import compare, play, summarise
from tests.benchmarks.sweep.queues import Gated, Semaphore
from tests.benchmarks.sweep.services import FAMILIES, Service
from tests.benchmarks.workloads import VARIED
from tidegate._simulation.outcome import figures

# No constant was chosen on these.
SEEDS = range(20_000, 20_002)


def test_a_slice_of_the_sweep():
    # docs/performance.md explains why too few threads cost answers.
    families = [family for family in FAMILIES if family != "threads"]
    comparisons = [compare(family, seed) for family in families for seed in SEEDS]
    summary = summarise(comparisons)
    assert summary.harmed <= 0.1
    # With few slots, one very long run that only one side happens to start can decide a service.
    assert sum(each.share < 0.9 for each in comparisons) <= 1
    assert summary.mean >= 0.995
    assert summary.sooner >= 1.1


@pytest.mark.parametrize(
    ("run_times", "arrivals", "load"),
    [
        ("401s", "steady", 0.3),
        ("cache-hits", "batches", 0.3),
        ("long-streams", "steady", 0.5),
        ("long-streams", "batches", 0.5),
        ("even", "batches", 0.7),
    ],
)
def test_traffic_that_misleads_an_estimate(run_times, arrivals, load):
    service = Service(8, 8, run_times, arrivals, load, tenants=1, deadline=inf, background=False)
    plays = replace(service, restarts=3).plays()
    assert play(Gated, service, plays).answers >= 0.985 * play(Semaphore, service, plays).answers


@pytest.mark.parametrize(
    "service",
    [
        Service(8, 20, "long-streams", "batches", 0.3, 1, inf, False, attempts=3, obeys_retry_after=False),
        Service(4, 2, "usual", "on-and-off", 0.7, 5, inf, False),
        Service(64, 2, "cache-hits", "stall", 0.3, 1, inf, False),
        Service(16, 0.2, "usual", "batches", 0.9, 1, 0.6, False),
    ],
    ids=[
        "quick refusals use up a caller's attempts",
        "equal tenants take turns",
        "a slow spell soon ends",
        "a poor chance is better than an idle slot",
    ],
)
def test_traffic_that_a_queue_serves_better_than_it_seems(service):
    plays = service.plays()
    assert play(Gated, service, plays).answers >= 0.98 * play(Semaphore, service, plays).answers


def test_a_queue_that_a_stall_has_shortened_grows_again_where_waiting_gives_more_answers():
    service = Service(8, 0.2, "heavy", "stall", 2, tenants=1, deadline=11, background=False)
    plays = replace(service, restarts=2).plays()
    assert play(Gated, service, plays).answers >= 0.95 * play(Semaphore, service, plays).answers


def test_after_a_slow_spell_interactive_work_fares_about_as_well_as_behind_a_proxy():
    workload = VARIED["long-stall"]

    def missed_afterwards(play_seed):
        plays = [[each for each in play_seed(seed) if each.task.at > workload.stall[1]] for seed in SEEDS]
        return fmean(figures(attempts).missed for attempts in plays)

    proxy = min(
        missed_afterwards(lambda seed, tuning=tuning: ProxySimulation(workload, tuning).play(workload.tasks(seed)))
        for tuning in TUNINGS.values()
    )
    # Chance bursts long after the spell move either figure by half a per cent.
    assert missed_afterwards(lambda seed: play_gate(workload, seed)) <= proxy + 0.015
