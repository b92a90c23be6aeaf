"""Gates and backlogs that have one name, but a limit each, all have metrics."""

import os

import pytest
from prometheus_client import REGISTRY, CollectorRegistry

from tidegate import Gate
from tidegate._stores import servers
from tidegate.integrations.backlog import Backlog
from tidegate.metrics import GateCollector

from .apps import PROTOCOLS, Service, held


def by_label(metric, label, registry=REGISTRY):
    samples = [each for family in registry.collect() for each in family.samples if each.name == metric]
    return {each.labels[label]: each.value for each in samples}


def concurrencies(*gates):
    (registry := CollectorRegistry()).register(GateCollector(*gates))
    return by_label("tidegate_concurrency", "gate", registry)


@pytest.fixture
def in_a_worker(monkeypatch, tmp_path):
    monkeypatch.setattr(servers, "_master", os.getpid())
    monkeypatch.setenv("TIDEGATE_DIR", str(tmp_path))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_two_plain_gates_are_both_shown_and_the_newer_has_the_plain_name(protocol):
    older, newer = Gate(3), Gate(5)
    with held(older):
        text = Service(protocol, newer, metrics_path="/metrics").request("/metrics", method="GET").body.decode()
    assert 'tidegate_concurrency{class="default",gate="default"} 5.0' in text
    assert f'tidegate_in_flight{{class="default",gate="default@{older._engine.choice.origin}"}} 1.0' in text


def test_a_gate_has_the_plain_name_again_once_a_newer_one_has_gone():
    gates = [Gate(3, name="outlasting"), Gate(5, name="outlasting")]
    gates.pop()
    assert by_label("tidegate_concurrency", "gate")["outlasting"] == 3


@pytest.mark.parametrize("options", [{}, {"store": "memory://"}, {"store": "memory://", "name": "agents"}], ids=str)
def test_gates_with_a_limit_each_are_told_apart(in_a_worker, options):
    assert list(concurrencies(*(Gate(size, **options) for size in (1, 2, 3))).values()) == [1, 2, 3]


def test_gates_in_different_stores_are_told_apart(in_a_worker):
    gates = Gate(1, store="host://one"), Gate(2, store="host://other")
    assert concurrencies(*gates) == {"default@host://one": 1, "default": 2}


@pytest.mark.parametrize("options", [{"name": "agents"}, {"store": "host://shared"}], ids=str)
def test_gates_that_share_a_limit_are_not_counted_twice(in_a_worker, options):
    assert list(concurrencies(Gate(2, **options), Gate(2, **options)).values()) == [2]


def test_two_backlogs_of_one_name_are_both_shown():
    backlogs = [Backlog(lambda depth=depth: depth, name="twins", max_depth=9) for depth in (3, 5)]
    depths = by_label("tidegate_backlog_depth", "backlog")
    assert [depth for label, depth in depths.items() if label.startswith(backlogs[0].name)] == [3, 5]
    assert depths["twins"] == 5
