"""Degrading and the adaptive limit, in virtual time."""

from math import inf
from statistics import fmean

import pytest

from tests.benchmarks import provider
from tests.benchmarks.proxy_model import TUNINGS, ProxySimulation
from tests.benchmarks.workloads import STANDARD
from tidegate import Gate, RequestClass
from tidegate._policy.flows import STARTED
from tidegate._simulation.outcome import figures
from tidegate._simulation.simulator import GateSimulation

from .rig import Rig, queued

SEED = 101


def with_cheap_mode(name, cheap_work=0.25):
    workload = STANDARD[name]
    return GateSimulation(workload.rules(), cheap_work=cheap_work).play(workload.tasks(SEED))


def test_a_cheap_mode_doubles_the_answers_under_sustained_overload():
    workload = STANDARD["sustained"]
    proxy = max(
        figures(ProxySimulation(workload, each).play(workload.tasks(SEED))).on_time for each in TUNINGS.values()
    )
    assert figures(with_cheap_mode("sustained")).on_time >= 2 * proxy


def test_passing_bursts_degrade_few_runs():
    assert fmean(each.degraded for each in with_cheap_mode("calm") if each.started) <= 0.1


def test_a_handler_that_asks_and_ignores_the_hint_loses_nothing():
    asks, never_asks = (figures(with_cheap_mode("sustained", cheap_work)).on_time for cheap_work in (1, None))
    assert asks > 0.96 * never_asks


def test_a_run_degrades_when_a_full_one_would_miss_its_deadline():
    rig = Rig(4)
    rig.learn(10)
    assert [rig.scheduler.degrade(rig.arrive(deadline=left), rig.now) for left in (5, 15, inf)] == [True, False, False]


def test_a_run_does_not_degrade_for_a_lower_class():
    rig = Rig(2, classes=[RequestClass("high"), RequestClass("low")])
    high, low = rig.arrive("high"), rig.arrive("low")
    rig.arrive("low").flow.owner.recent_sheds = 1
    assert [rig.scheduler.degrade(each, rig.now) for each in (high, low)] == [False, True]


def run_cheaply(rig, times):
    for _ in range(times):
        request = rig.arrive(deadline=5)
        rig.now += 1 if rig.scheduler.degrade(request, rig.now) else 2
        rig.finish(request)


def test_a_cheap_mode_counts_as_capacity():
    rig = Rig(1, max_wait=30.5)
    rig.learn(10)
    run_cheaply(rig, 10)
    # The run in progress is a full one.
    assert 20 <= queued(rig.settled_burst(50)) <= 21


def test_old_evidence_does_not_keep_runs_degraded_for_good():
    rig = Rig(1)
    rig.learn(10)
    run_cheaply(rig, 300)
    assert not rig.scheduler.degrade(rig.arrive(deadline=5), rig.now)


@pytest.mark.parametrize("load", [0.8, 1.5])
def test_the_adaptive_limit_follows_a_hidden_capacity(load):
    knew, _ = provider.play(provider.ProviderSimulation(provider.halving, 64, knows=True), load, SEED)
    _, refused_without = provider.play(provider.ProviderSimulation(provider.halving, 64), load, SEED)
    on_time, refused = provider.play(provider.ProviderSimulation(provider.halving, 64, min_concurrency=2), load, SEED)
    assert on_time >= 0.9 * knew
    assert refused < refused_without / 5


def test_a_healthy_heavy_tailed_backend_never_shrinks_the_limit():
    simulation = provider.ProviderSimulation(lambda now: inf, 32, min_concurrency=2)
    provider.play(simulation, 1.5, SEED)
    assert simulation.lowest_limit == 32


def test_reports_by_hand_steer_only_an_adaptive_gate_and_stop_at_its_floor():
    for floor, limit in ((None, 8), (2, 2)):
        gate = Gate(8, min_concurrency=floor)
        with gate.slot() as ticket:
            ticket.report_overload()
        assert gate.snapshot().concurrency == limit


def test_a_limit_that_grows_starts_waiters_at_once():
    rig = Rig(4, min_concurrency=1)
    rig.scheduler.adaptive.adopt(1)
    first, *_ = rig.burst(4)
    rig.finish(first)
    assert len(rig.having(STARTED)) == 2
