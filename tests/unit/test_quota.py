"""Calls wait for a quota, and runs start only if they can get the tokens to finish."""

import asyncio
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry

from tests.benchmarks.quota import clock as virtual_time
from tidegate import DeadlineExceeded, Gate, Overloaded, Quota, RequestClass, Tenant, Ticket, current_ticket
from tidegate._core.quota import Spending
from tidegate._policy.buckets import Cost, Report
from tidegate.metrics import GateCollector
from tidegate.testing import ManualClock

from .apps import held


@pytest.fixture
def rig(request):
    """600 tokens a minute, so ten a second."""
    quota = Quota("llm", tokens="600/minute")
    gate = Gate(100, quotas=[quota], **getattr(request, "param", {}))
    with ManualClock(gate) as clock:
        yield SimpleNamespace(quota=quota, gate=gate, clock=clock, figures=lambda: gate.snapshot().classes["default"])


def spend(quota, tokens, model=None, used=None):
    with quota.spend(tokens, model=model) as spending:
        if used is not None:
            spending.used(used)


def available(gate):
    return {each.model: round(each.available) for each in gate.snapshot().quotas}


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


def test_each_model_has_the_limit_and_usage_replaces_the_estimate(rig):
    spend(rig.quota, 500, "large", used=200)
    spend(rig.quota, 100, "small")
    assert available(rig.gate) == {"large": 400, "small": 500}
    rig.clock.advance(5)
    assert available(rig.gate) == {"large": 450, "small": 550}


def test_a_call_that_can_never_fit_spends_nothing(rig):
    with pytest.raises(ValueError, match="601 tokens can never fit quota 'llm'"):
        spend(rig.quota, 601)
    assert available(rig.gate) == {None: 600}


def test_a_call_that_cannot_go_before_its_deadline_fails_at_once_and_spends_nothing(rig):
    with rig.gate.slot(deadline=10):
        spend(rig.quota, 550)
        with pytest.raises(DeadlineExceeded):
            spend(rig.quota, 200)
    with rig.clock.ticket(10), pytest.raises(Overloaded) as caught:
        spend(rig.quota, 200)
    assert caught.value.retry_after == pytest.approx(15)
    assert (available(rig.gate), rig.figures().tokens, rig.figures().lost_tokens) == ({None: 50}, 550, 550)


def test_a_run_that_is_refused_at_its_first_call_is_logged(rig, caplog):
    spend(rig.quota, 550)
    with pytest.raises(Overloaded), rig.gate.slot(deadline=10):
        spend(rig.quota, 200)
    assert [record.shed.reason for record in caplog.records] == ["deadline_too_close"]


def test_a_quota_without_a_gate_makes_calls_wait_too():
    quota = Quota("llm", tokens="1,000 / Second", requests="100/hour")
    spend(quota, 1000)
    with Ticket(0.001), pytest.raises(Overloaded):
        spend(quota, 900)
    spend(quota, 50)


def test_an_older_run_goes_first_and_a_cancelled_call_leaves_no_trace(rig):
    order = []

    async def run(name, go):
        async with rig.gate.slot():
            async with rig.quota.spend(100):
                pass
            await go.wait()
            async with rig.quota.spend(300):
                order.append(name)

    async def main():
        events = {name: asyncio.Event() for name in ("old", "young", "cancelled")}
        tasks = {}
        for name, go in events.items():
            tasks[name] = asyncio.create_task(run(name, go))
            await settle()
            rig.clock.advance(0.001)
        spend(rig.quota, 300)
        for go in reversed(events.values()):
            go.set()
            await settle()
        tasks["cancelled"].cancel()
        for name in ("old", "young"):
            rig.clock.advance(30)
            await tasks[name]

    asyncio.run(main())
    assert order == ["old", "young"]
    assert (rig.figures().tokens, rig.figures().lost_tokens) == (900, 100)
    assert rig.figures().quota_wait_seconds == pytest.approx(90)


@pytest.mark.parametrize(("queue_length", "expectation"), [(0.5, pytest.raises(Overloaded)), (1, nullcontext())])
def test_in_an_overload_a_newer_run_leaves_room_for_the_next_call_of_a_large_one(rig, queue_length, expectation):
    rig.gate._engine.request_class(None).correction.factor = queue_length
    with held(rig.gate) as large:
        large.run(spend, rig.quota, 300)
        with rig.gate.slot(deadline=1), expectation:
            spend(rig.quota, 50)
    with rig.gate.slot(deadline=1):
        spend(rig.quota, 50)


def teach(rig, calls=2, tokens=100, model=None, runs=10):
    for _ in range(runs):
        with rig.gate.slot():
            for _ in range(calls):
                spend(rig.quota, tokens, model)
                rig.clock.advance(tokens / 10)


@pytest.mark.parametrize("rig", [{"max_wait": 0}], indirect=True)
def test_runs_are_admitted_while_their_tokens_fit_and_the_rest_are_told_when(rig):
    teach(rig)
    places = []
    with pytest.raises(Overloaded) as caught:
        while True:
            places.append(rig.gate.reserve())
    assert len(places) == 4  # 600 now and 150 to come, for runs of 200
    assert caught.value.estimated_wait == pytest.approx(5, abs=1)
    places.pop().cancel()
    rig.gate.reserve()


def test_runs_that_have_stalled_do_not_keep_a_full_quota_from_others(rig):
    teach(rig, calls=10, tokens=50)
    with held(rig.gate) as stalled:
        stalled.run(spend, rig.quota, 500)
        assert rig.gate.reserve().position == 1
        rig.clock.advance(60)
        with rig.gate.slot(wait=False):
            spend(rig.quota, 50)


@pytest.mark.parametrize("rig", [{"max_waiting": 2}], indirect=True)
@pytest.mark.parametrize(("arrivals", "first"), [(2, 0), (3, 1)])
def test_while_requests_are_refused_the_waiter_with_the_most_time_left_starts(rig, arrivals, first):
    teach(rig, calls=1)
    spend(rig.quota, 1, used=650)
    started = []

    async def run(number):
        with suppress(Overloaded):
            async with rig.gate.slot(deadline=100):
                started.append(number)

    async def main():
        async with asyncio.TaskGroup() as group:
            for number in range(arrivals):
                group.create_task(run(number))
                await settle()
                rig.clock.advance(0.1)
            rig.clock.advance(6)

    asyncio.run(main())
    assert started == [first, 1 - first]


def test_time_alone_starts_a_waiter(rig):
    teach(rig, calls=1)
    spend(rig.quota, 1, used=650)

    async def main():
        async def run():
            async with rig.gate.slot() as ticket:
                return ticket.waited

        task = asyncio.create_task(run())
        await settle()
        assert rig.figures().waiting == 1
        rig.clock.advance(6)
        return await task

    assert asyncio.run(main()) == pytest.approx(6)


@pytest.mark.parametrize(
    "rig", [{"max_wait": 0, "classes": [RequestClass("default"), RequestClass("free")]}], indirect=True
)
def test_work_that_calls_no_model_is_not_held_up(rig):
    teach(rig)
    spend(rig.quota, 1, used=5000)
    with pytest.raises(Overloaded):
        rig.gate.reserve()
    assert rig.gate.reserve("free").position == 0


def answers(may_degrade):
    async def play():
        quota, done = Quota("llm", tokens="6000/minute"), []
        gate = Gate(500, max_wait=10, quotas=[quota])

        async def run():
            with suppress(Overloaded):
                async with gate.slot() as ticket:
                    model = "small" if may_degrade and ticket.degraded else "large"
                    for _ in range(3):
                        async with quota.spend(100, model=model):
                            await asyncio.sleep(2)
                    done.append(model)

        async with asyncio.TaskGroup() as group:
            for _ in range(500):
                group.create_task(run())
                await asyncio.sleep(2)
        return done

    return virtual_time.run(play())


def test_a_cheaper_model_answers_those_who_would_be_refused():
    with virtual_time.virtual_processes(1) as processes:
        plain, degraded = processes.map(answers, [False, True])
    assert len(plain) < 380 and len(degraded) > 490
    assert degraded.count("large") > 280


@pytest.mark.parametrize("plan", [None, Tenant("ann", rate="250 tokens/hour")])
def test_a_tenants_rate_can_be_in_tokens(plan):
    quota = Quota("llm")
    gate = Gate(9, quotas=quota, classes=[RequestClass("chat", rate=None if plan else "9/hour; 250 Tokens per hour")])
    for _ in range(3):
        with gate.slot(tenant=plan or "ann"):
            spend(quota, 5000, used=100)
    with pytest.raises(Overloaded, match="rate_limited"), gate.slot(tenant=plan or "ann"):
        pass
    with gate.slot(tenant="bob"):
        pass


def report(quota, tokens, *reports):
    with Spending(quota, "m", Cost(1, tokens), is_estimate=True) as spending:
        spending._heard(list(reports))


def test_it_learns_the_limit_and_follows_what_is_left():
    quota = Quota("llm")
    with ManualClock(gate := Gate(9, quotas=[quota])) as clock:
        report(quota, 100, Report("tokens", 6000, 3000, 30))
        assert available(gate) == {"m": 3000}
        clock.advance(10)
        assert available(gate) == {"m": 4000}
        report(quota, 100, Report("tokens", 6000, 1000, 50))
        clock.advance(10)
        assert 1000 < available(gate)["m"] < 2000  # others use the key


def test_a_fixed_window_refills_only_at_its_end():
    quota = Quota("llm")
    with ManualClock(gate := Gate(9, quotas=[quota])) as clock:
        report(quota, 100, Report("tokens", 6000, 5000, 50))
        clock.advance(49)
        assert available(gate) == {"m": 5000}
        clock.advance(2)
        assert available(gate) == {"m": 6000}


@pytest.mark.parametrize("how", ["exception", "report"])
def test_a_refusal_by_the_provider_pauses_the_model(rig, how):
    class RateLimitError(Exception):
        response = SimpleNamespace(status_code=429, headers={"retry-after": "20"})

    with rig.gate.slot(), suppress(RateLimitError), rig.quota.spend(10):
        if how == "exception":
            raise RateLimitError
        current_ticket().report_overload()
    with rig.clock.ticket(0.5), pytest.raises(Overloaded) as caught:
        spend(rig.quota, 1)
    assert caught.value.retry_after == pytest.approx(20 if how == "exception" else 1)
    assert rig.figures().tokens == 0


def test_made_up_models_grow_nothing_and_push_out_no_real_one(rig):
    spend(rig.quota, 500, "real")
    for number in range(1000):
        with rig.gate.slot():
            spend(rig.quota, 10, f"{number:0500}", used=0)
    assert len(available(rig.gate)) <= 100
    assert available(rig.gate)["real"] == 100


@pytest.mark.parametrize("rig", [{"enforce": False}], indirect=True)
def test_an_observing_gate_only_counts(rig):
    with rig.gate.slot():
        for _ in range(3):
            spend(rig.quota, 500)
    assert rig.figures().tokens == 1500


def test_metrics(rig):
    with suppress(KeyError), rig.gate.slot():
        spend(rig.quota, 300, 'a "model"\n')
        raise KeyError
    (registry := CollectorRegistry()).register(GateCollector(rig.gate))
    labels = {"gate": "default", "quota": "llm", "model": 'a "model"\n', "unit": "tokens", "period": "60"}
    assert registry.get_sample_value("tidegate_quota_used_ratio", labels) == 0.5
    assert registry.get_sample_value("tidegate_lost_tokens_total", {"gate": "default", "class": "default"}) == 300


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: Quota("llm", tokens=2000000), "2000000/minute"),
        (lambda: Quota("llm").spend(-1), "0 or more"),
        (lambda: Quota("llm").spend("many"), "not a number"),
        (lambda: Gate(1, quotas=["llm"]), "Quota"),
        (lambda: Gate(1, quotas=[Quota("llm"), Quota("llm")]), "same name"),
        (lambda: [Gate(1, name=name, quotas=[quota]) for quota in [Quota("llm")] for name in "ab"], "one gate"),
        (lambda: Gate(1, classes=[RequestClass("chat", rate="9 tokens/day")]), "quotas="),
        (lambda: Gate(1).reserve(tenant=Tenant("ann", rate="9 tokens/day")), "quotas="),
        (lambda: Gate(1).configure(classes=[RequestClass("chat", rate="9 tokens/day")]), "quotas="),
    ],
)
def test_a_mistake_says_what_to_change(mistake, words):
    with pytest.raises((TypeError, ValueError), match=words):
        mistake()


def test_an_observing_gate_with_a_quota_takes_a_plan_in_tokens():
    gate = Gate(1, enforce=False, quotas=[Quota("observed")])
    with gate.slot(tenant=Tenant("ann", rate="9 tokens/day")):
        assert gate.snapshot().running == 1
