"""Status, positions, live changes and observing, whichever worker answers."""

import json

import pytest

from tests.support.servers import serve, until

from .site import THREADS, closing_call

on_both = pytest.mark.parametrize("name", ["uvicorn", "gunicorn-gthread"])


def two_workers(site, name, **gate):
    app = f"tests.workers.apps.operated:{'asgi' if name == 'uvicorn' else 'wsgi'}_app"
    return site.adopt(serve(name, app, workers=2, threads=THREADS, env=site.env(1, gate=gate)), 2).workers()


def status(worker, **query):
    with closing_call(worker.send("/status", **query)) as call:
        return call.json


@on_both
def test_a_full_gate_gives_status_and_positions_and_takes_a_live_change(site, name):
    workers = first, second = two_workers(site, name, max_waiting=3)
    calls = [first.hold(headers={"X-Wait-Id": "r" * 16})]
    for worker, letter in ((second, "a"), (first, "b"), (second, "c")):
        calls.append(worker.queue(held=1, headers={"X-Wait-Id": letter * 16}))
    assert first.send().json["reason"] == "queue_full"

    def places(worker):
        answers = [status(worker, id=letter * 16) for letter in "rabcx"]
        return [answer["position"] or answer["state"] for answer in answers]

    def assert_places(*wanted):
        for worker in workers:
            until(lambda worker=worker: places(worker) == list(wanted), explain=lambda worker=worker: places(worker))

    assert_places("running", 1, 2, 3, "unknown")
    for worker in workers:
        figures = status(worker)["classes"]["low"]
        assert (figures["accepting"], figures["running"], figures["waiting"]) == (False, 1, 3)

    assert first.send("/configure", changes=json.dumps({"concurrency": 2})).status == 200
    assert_places("running", "running", 1, 2, "unknown")
    assert [status(worker)["concurrency"] for worker in workers] == [2, 2]
    site.release()
    assert [call.status for call in calls] == [200] * 4
    assert site.peak() == 2
    assert_places(*["unknown"] * 5)


@on_both
def test_observing_workers_count_against_one_limit_until_one_is_told_to_enforce_it(site, name):
    workers = first, second = two_workers(site, name, max_waiting=1, enforce=False)
    # One would run and one would wait. Each worker by itself would have room for two.
    calls = [worker.hold() for worker in (first, second, first, second)]
    for worker in workers:
        until(lambda worker=worker: worker.scrape()["would_shed_total"] == 2, explain=worker.scrape)
        scrape = worker.scrape()
        assert (scrape["in_flight"], scrape["waiting"], scrape["shed_total"]) == (4, 0, 0)

    assert first.send("/configure", changes=json.dumps({"enforce": True})).status == 200
    until(lambda: status(second)["enforce"])
    calls.append(second.queue())
    assert first.send().json["reason"] == "queue_full"
    site.release()
    assert [call.status for call in calls] == [200] * 5


@pytest.mark.parametrize("tenants", [4, 48], ids=["few", "more than a row tells apart"])
def test_tenants_with_one_waiter_each_stand_in_order_of_arrival(site, tenants):
    workers = first, second = two_workers(site, "uvicorn")
    first.hold(headers={"X-Tenant": "holder"})
    for number in range(1, tenants + 1):
        (first if number % 4 == 2 else second).send(headers={"X-Tenant": number, "X-Wait-Id": f"{number:016}"})
    wanted = [1, 2, 3, tenants]

    def positions():
        return [[status(worker, id=f"{number:016}")["position"] for number in wanted] for worker in workers]

    until(lambda: positions() == [wanted, wanted], explain=positions)
