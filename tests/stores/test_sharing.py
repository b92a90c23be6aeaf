"""Positions and live changes, whichever worker is asked."""

import json
import threading
from time import sleep

import pytest
from werkzeug.test import Client

from tests.support.servers import until
from tidegate import RequestClass, wsgi

CLASSES = [RequestClass(name, routes=[f"/{name}"], service_time=100, max_wait=10_000) for name in ("high", "low")]


def test_any_worker_gives_a_requests_position(workers):
    release, threads = threading.Event(), []

    def app(environ, start_response):
        release.wait(60)
        start_response("200 OK", [])
        return []

    gates = workers.start(3, 1, classes=CLASSES)
    clients = [Client(wsgi.GateMiddleware(app, gate=gate, status_path="/status", threads=50)) for gate in gates]

    def send(worker, path, name, **headers):
        options = {"headers": {"X-Wait-Id": name * 16, **headers}}
        threads.append(threading.Thread(target=clients[worker].get, args=(path,), kwargs=options))
        threads[-1].start()
        until(lambda: ask(worker, name)["state"] != "unknown")
        workers.agree_on(waiting=len(threads) - 1)
        sleep(0.02)  # ages cross the store to within its latency

    def ask(worker, name):
        return json.loads(clients[worker].get(f"/status?id={name * 16}").text)

    try:
        send(0, "/low", "r")
        send(1, "/low", "d", **{"x-stainless-retry-count": "1"})
        for worker, path, name in ((0, "/low", "b"), (1, "/low", "c"), (0, "/high", "a")):
            send(worker, path, name)
        for worker in range(3):

            def positions(worker=worker):
                return [ask(worker, name)["position"] for name in "abcd"]

            until(lambda: positions() == [1, 2, 3, 4], explain=positions)
            assert ask(worker, "C")["estimated_wait"] == pytest.approx(300, rel=0.1)
            assert [ask(worker, name)["state"] for name in "rx"] == ["running", "unknown"]
    finally:
        release.set()
        for thread in threads:
            thread.join()
    until(lambda: ask(2, "b")["state"] == "unknown")


def test_a_live_change_reaches_every_worker_and_new_ones(workers):
    a, b = workers.start(2, 1)
    workers.visit(a).runs()
    waiter = workers.queue(b)
    a.configure(concurrency=2, classes=[RequestClass("default", deadline=50, rate="9/hour")])
    waiter.runs()
    [new] = workers.start(1, 1)
    until(lambda: new._engine.settings == a._engine.settings == b._engine.settings)


@pytest.mark.parametrize("workers", ["host", "redis"], indirect=True)
def test_a_live_change_does_not_override_another_release(workers):
    [old, same], [new] = workers.start(2, 1), workers.start(1, 5)
    old.configure(concurrency=2)
    until(lambda: same.snapshot().concurrency == 2)
    new._sharing._share_settings(new._engine.store.mailbox, 0)
    assert new.snapshot().concurrency == 5


def test_lowering_max_waiting_displaces_nobody(workers):
    a, b = workers.start(2, 1)
    holder = workers.visit(a).runs()
    waiters = [workers.queue(gate) for gate in (a, b, b)]
    a.configure(max_waiting=1)
    until(lambda: b._engine.settings.max_waiting == 1)
    for visit in (holder, *waiters):
        visit.leave_when_served()
    for visit in waiters:
        visit.runs()


@pytest.mark.parametrize("workers", ["host"], indirect=True)
def test_a_worker_without_requests_reports_the_servers_last_minute(workers):
    busy, idle = workers.start(2, 1)
    until(lambda: idle._engine._checkpoint_at > 0)
    workers.visit(busy).runs()
    workers.visit(busy, wait=False).refused()
    assert (idle.estimate().running, idle.estimate().rejection_rate) == (1, 0.5)


def test_any_worker_finds_a_reservation_whose_id_is_read_after_it_was_listed(workers):
    gates = workers.start(2, 1, classes=CLASSES)
    _, other = (Client(wsgi.GateMiddleware(print, gate=gate, status_path="/status", threads=50)) for gate in gates)
    with gates[0].slot():
        first, second = gates[0].reserve(), gates[0].reserve()
        until(lambda: other.get(f"/status?id={second.id}").json["position"] == 2)
        until(lambda: other.get(f"/status?id={first.id}").json["position"] == 1)
        second.cancel()
        first.cancel()
