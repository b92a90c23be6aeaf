"""`concurrency` means the server, or with Redis the fleet, however the workers come about."""

import sys

import pytest

from tests.support.servers import launch, until

PRELOADED = [("gunicorn-gthread", True), ("gunicorn-gevent", True), ("uwsgi", True)]
SERVERS = [*((name, False) for name in ("uvicorn", "hypercorn", "granian")), *((name, False) for name, _ in PRELOADED)]


def lopsided_burst(site, workers, concurrency):
    """The first worker gets more than there are slots, and each of the others one request."""
    calls = [workers[0].hold() for _ in range(concurrency)]
    calls += [worker.send(held=1) for worker in workers]
    for worker in workers:
        worker.until(all_running=concurrency, all_waiting=len(workers))
    return calls


def assert_served_within(site, calls, concurrency):
    site.release()
    assert [call.status for call in calls] == [200] * len(calls)
    assert site.peak() == concurrency


def gauges(worker):
    scrape = worker.scrape()
    return scrape["in_flight"], scrape["waiting"]


@pytest.mark.parametrize(("name", "preload"), SERVERS + PRELOADED)
def test_four_workers_share_one_limit_unasked(site, name, preload):
    workers = site.serve(name, 5, workers=4, preload=preload).workers()
    calls = lopsided_burst(site, workers, 5)
    assert [gauges(worker) for worker in workers] == [(5, 4)] * 4
    assert_served_within(site, calls, 5)
    assert [worker.scrape()["admitted_total"] for worker in workers] == [9] * 4
    assert {worker.state()["scope"] for worker in workers} == {"host"}


@pytest.mark.parametrize(
    ("name", "preload", "args"),
    [("gunicorn-sync", False, ()), ("gunicorn-sync", True, ()), ("uwsgi", True, ("--threads", 1))],
)
def test_workers_of_one_thread_refuse_what_passes_the_limit(site, name, preload, args):
    workers = site.serve(name, 2, workers=4, preload=preload, args=args).workers()
    calls = [worker.hold() for worker in workers[:2]]
    assert [worker.send().status for worker in workers[2:]] == [429, 429]
    assert [gauges(worker) for worker in workers[2:]] == [(2, 0)] * 2
    assert_served_within(site, calls, 2)


@pytest.mark.parametrize(
    "servers",
    [[("uvicorn", False), ("gunicorn-gthread", True)], [("gunicorn-gevent", False), ("gunicorn-gevent", True)]],
    ids=["mixed", "gevent"],
)
def test_two_servers_share_one_redis_and_each_reports_its_own_totals(site, servers):
    store = site.store("redis")
    first, second = (site.serve(name, 5, store, workers=2, preload=preload).workers() for name, preload in servers)
    calls = lopsided_burst(site, first + second, 5)
    assert [gauges(worker) for worker in first + second] == [(5, 2), (5, 2), (0, 2), (0, 2)]
    assert_served_within(site, calls, 5)
    assert [worker.scrape()["admitted_total"] for worker in first + second] == [7, 7, 2, 2]


@pytest.mark.parametrize(
    ("name", "workers", "scope"), [("uvicorn", 1, "memory"), ("uvicorn", 2, "host"), ("gunicorn-gthread", 1, "host")]
)
def test_unrelated_apps_with_one_parent_do_not_share(site, name, workers, scope):
    apps = [site.serve(name, 1, workers=workers).workers()[0] for _ in range(2)]
    calls = [worker.hold() for worker in apps]
    assert [(gauges(worker), worker.state()["scope"]) for worker in apps] == [((1, 0), scope)] * 2
    assert_served_within(site, calls, 2)


@pytest.mark.parametrize(("name", "preload"), PRELOADED)
def test_a_gate_that_is_used_while_preloading_is_still_shared(site, name, preload):
    workers = site.serve(name, 2, workers=2, preload=preload, use_at_import=True, use_in_thread=True).workers()
    assert_served_within(site, lopsided_burst(site, workers, 2), 2)
    # The master's run is not counted again by each worker, and the master has no files of its own.
    assert workers[0].scrape()["admitted_total"] == 4
    assert len(list(site.files.glob("*/*"))) == 1


def test_a_gate_that_is_used_by_the_script_that_starts_uvicorn_is_still_shared(site):
    def command(address, _):
        return [sys.executable, "-m", "tests.workers.apps.script", address[1]]

    workers = site.adopt(launch("uvicorn", command, env=site.env(2, use_at_import=True)), 2).workers()
    assert_served_within(site, lopsided_burst(site, workers, 2), 2)


@pytest.mark.parametrize("name", ["uvicorn", "gunicorn-gthread"])
def test_a_child_that_a_handler_forks_keeps_to_the_servers_limit(site, name):
    first, second = site.serve(name, 1, workers=2).workers()
    call = first.hold(fork="user")
    until(lambda: "child" in site.names("start") or second.state()["waiting"])
    site.release(call.name)
    site.until_event("end", "child")
    assert_served_within(site, [call], 1)
