"""The backlog's decisions, on a queue that is two plain functions."""

import logging
import threading
from datetime import timedelta
from types import SimpleNamespace

import anyio
import pytest
from prometheus_client import REGISTRY

from tests.support.servers import PATIENCE, until
from tidegate import DeadlineExceeded, Overloaded, Ticket, current_ticket
from tidegate.integrations.backlog import Backlog

LOOPS = pytest.mark.parametrize("loop", ["asyncio", "trio"])


def pretend(depth=0, age=None, **options):
    queue = SimpleNamespace(depth=depth, age=age, reads=0)

    def read_depth():
        queue.reads += 1
        return queue.depth

    return queue, Backlog(read_depth, lambda: queue.age, name="pretend", **options)


def refusal(backlog, *args, **options):
    with pytest.raises(Overloaded) as caught:
        backlog.admit(*args, **options)
    return caught.value


@pytest.mark.parametrize(
    ("settings", "mend"),
    [
        ({"depth": int}, "give max_depth, max_age or both"),
        ({"depth": int, "max_age": 5}, "give oldest_age="),
        ({"oldest_age": int, "max_depth": 5}, "give depth="),
        ({"depth": 3, "max_depth": 5}, "plain function"),
        ({"depth": anyio.sleep_forever, "max_depth": 5}, "not `async def`"),
        ({"depth": int, "max_depth": 0}, "give 1 or more"),
        ({"depth": int, "max_depth": 1, "max_wait": float("inf")}, "finite"),
        ({"depth": int, "max_depth": 1, "deadline": 0}, "above 0"),
        ({"depth": int, "max_depth": 1, "inherit_deadline": "no"}, "True or False"),
        ({"depth": int, "max_depth": 1, "redis": "redis://"}, "blocking client"),
    ],
)
def test_a_bad_setting_names_its_mend(settings, mend):
    with pytest.raises((TypeError, ValueError), match=mend):
        Backlog(**settings)


def test_a_batch_fits_whole_or_not_at_all():
    _, backlog = pretend(7, max_depth=10)
    assert backlog.admit(3) is None
    assert refusal(backlog, 4).reason == "queue_full"
    with pytest.raises(ValueError, match="never fit"):
        backlog.admit(11)


def test_a_head_that_loses_its_timestamp_keeps_its_age():
    queue, backlog = pretend(1, timedelta(seconds=61), max_age=60)
    assert refusal(backlog).reason == "wait_too_long"
    queue.age = None
    assert refusal(backlog).estimated_wait >= 61
    queue.depth = 0
    assert backlog.admit() is None


@pytest.mark.parametrize(
    ("depth", "age", "least"),
    [(10, 0, 1), (10, 50, 5), (19, 38, 20), (1, 108, 8), (1, 5000, 40)],
)
def test_retry_after_follows_the_time_to_drain(depth, age, least):
    _, backlog = pretend(depth, age, max_depth=10, max_age=100)
    assert least <= refusal(backlog).retry_after <= least * 1.5


def test_retry_after_grows_while_the_queue_stays_full(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr("tidegate.integrations.backlog.bound.monotonic", lambda: clock.now)
    queue, backlog = pretend(1, 0, max_depth=1)
    assert refusal(backlog).retry_after <= 1.5
    clock.now = 20
    assert refusal(backlog).retry_after >= 20
    queue.depth = 0
    backlog.admit()
    queue.depth = 1
    assert refusal(backlog).retry_after <= 1.5


def test_a_flood_reaches_the_hook_in_full_and_the_log_in_sum(caplog):
    sheds = []
    _, backlog = pretend(1, max_depth=1, on_shed=sheds.append)
    for _ in range(100):
        refusal(backlog)
    backlog._log.sum_up()
    lines = [each for each in caplog.messages if "gate='pretend'" in each]
    assert [(each.reason, each.gate) for each in sheds] == [("queue_full", "pretend")] * 100
    assert len(lines) == 21 and lines[-1].startswith("80 more not logged")


def test_a_waiting_producer_gets_the_next_free_place():
    answers = iter([1, 1, 1, 0])
    backlog = Backlog(lambda: next(answers, 0), max_depth=1, max_wait=PATIENCE)
    backlog.admit()
    assert list(answers) == []


@pytest.mark.parametrize(("max_wait", "ticket", "deadline"), [(0.1, None, None), (1e6, 0.1, None), (1e6, None, 0.1)])
def test_a_wait_ends_at_the_first_limit(max_wait, ticket, deadline):
    _, backlog = pretend(1, max_depth=1, max_wait=max_wait)
    with Ticket(ticket):
        assert refusal(backlog, deadline=deadline).reason == "queue_full"


@LOOPS
def test_an_async_wait_leaves_the_loop_free(loop):
    queue, backlog = pretend(1, max_depth=1, max_wait=PATIENCE, deadline=600)

    async def make_room():
        while queue.reads < 2:
            await anyio.sleep(0.001)
        queue.depth = 0

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(make_room)
            return await backlog.admit_async()

    assert 0 < backlog.start(anyio.run(main, backend=loop)).remaining() < 600


@LOOPS
def test_the_blocking_call_does_not_wait_on_a_loop(loop, caplog):
    queue, backlog = pretend(1, max_depth=1, max_wait=2)

    async def main():
        refusal(backlog)

    anyio.run(main, backend=loop)
    assert queue.reads == 1
    assert "await the `_async` method" in caplog.text


def test_a_job_takes_its_callers_deadline_only_if_asked_to():
    _, plain = pretend(max_depth=1)
    _, inheriting = pretend(max_depth=1, deadline=600, inherit_deadline=True)
    with Ticket(100):
        assert 0 < inheriting.start(inheriting.admit()).remaining() <= 100
    assert 100 < inheriting.start(inheriting.admit()).remaining() <= 600
    with Ticket(0):
        assert plain.admit() is None
        assert refusal(inheriting).reason == "expired"


def test_a_worker_drops_and_counts_an_expired_job():
    _, backlog = pretend(max_depth=1)
    deadline_at = backlog.admit(deadline=600)
    with backlog.start(deadline_at):
        assert 0 < current_ticket().remaining() <= 600
    with pytest.raises(DeadlineExceeded, match="dropped unrun"):
        backlog.start(deadline_at - 601)
    assert until(lambda: REGISTRY.get_sample_value("tidegate_backlog_dropped_total", {"backlog": "pretend"})) == 1


def test_scrapes_share_one_read_that_hangs(caplog):
    reads, release = [], threading.Event()
    backlog = Backlog(lambda: reads.append(1) or release.wait(PATIENCE), max_depth=1, name="stuck")

    def up():
        return REGISTRY.get_sample_value("tidegate_backlog_up", {"backlog": backlog.name})

    with caplog.at_level(logging.WARNING):
        assert [up(), up(), up()] == [0, 0, 0]
    assert until(lambda: reads) == [1]
    assert caplog.text.count("'stuck' cannot be read") == 1
    release.set()
    until(up)
