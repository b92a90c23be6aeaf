"""Request bodies arrive intact, and never cost a caller its refusal."""

import random
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import pytest

from tests.support.servers import ASGI, until

from .probe import CONCURRENT, MAIN, PROXIED, both_installs, on, without

MB = 2**20


def send_in_chunks(call, body):
    for start in range(0, len(body), 50_000):
        piece = body[start : start + 50_000]
        call.connection.sendall(b"%x\r\n%b\r\n" % (len(piece), piece))
    call.connection.sendall(b"0\r\n\r\n")


# Uwsgi gives a WSGI app no chunked body.
@on(*without(CONCURRENT, "uwsgi"))
def test_a_chunked_body_that_has_waited_arrives_intact(probe):
    body = random.Random(0).randbytes(5 * MB)
    probe.install()
    probe.hold()
    call = probe.send(method="POST", headers={"Transfer-Encoding": "chunked"}, read=1)
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send_in_chunks, call, body)
        probe.until_gauges(waiting=1)
        probe.release()
        sending.result()
    assert call.json["digest"] == sha256(body).hexdigest()


@on("uvicorn", "hypercorn-trio")
def test_bodies_kept_for_all_waiters_together_are_bounded(probe):
    body = random.Random(0).randbytes(7 * MB)
    probe.install()
    probe.hold()
    calls = [probe.queue(method="POST", headers={"Content-Length": len(body)}, read=1) for _ in range(14)]
    with ThreadPoolExecutor(len(calls)) as pool:
        for call in calls:
            pool.submit(call.connection.sendall, body)
        until(lambda: probe.snapshot()["bytes_read"] > 60 * MB)
        # Each round trip is a chance for the server to read on.
        read = max(probe.snapshot()["bytes_read"] for _ in range(50))
        probe.release()
    assert read < 72 * MB
    assert {call.json["digest"] for call in calls} == {sha256(body).hexdigest()}


@on(*CONCURRENT)
@both_installs
@pytest.mark.parametrize("size", [9000, 2 * MB])
def test_a_refused_upload_gets_a_whole_429(probe, install, size):
    probe.install(max_waiting=0, install=install)
    probe.hold()
    for _ in range(5):
        call = probe.send(body=bytes(size))
        assert (call.status, call.json["reason"]) == (429, "queue_full")


# Uwsgi's HTTP socket serves one request on each connection.
@on(*without(CONCURRENT, "uwsgi"))
@pytest.mark.parametrize("size", [9000, 2 * MB])
def test_the_connection_works_after_a_refused_upload(probe, size):
    probe.install(max_waiting=0)
    probe.hold()
    call = probe.send(body=bytes(size))
    assert call.json["status"] == 429
    assert probe.send("/health", over=call).status == 200


@on(*PROXIED, *(f"nginx>{name}" for name in without(CONCURRENT, *MAIN)))
def test_a_refused_upload_gets_a_whole_429_behind_nginx(probe):
    probe.install(max_waiting=0)
    probe.hold()
    call = None
    for size in [9000, 2 * MB] * 8:
        call = probe.send(body=bytes(size), over=call)
        assert (call.status, call.json["reason"]) == (429, "queue_full")


@on(*CONCURRENT)
def test_an_upload_that_the_handler_refuses_unread_gets_a_whole_429(probe):
    probe.install()
    call = probe.send("/raise", error="overloaded", body=bytes(12 * MB))
    assert (call.status, call.json["reason"]) == (429, "queue_full")


@on(*CONCURRENT)
def test_an_upload_that_has_waited_and_is_then_refused_gets_a_whole_429(probe):
    probe.install(max_wait=0.3)
    probe.hold()
    call = probe.send(body=bytes(12 * MB))
    assert (call.status, call.json["reason"]) == (429, "wait_too_long")


# Waitress has the whole body before it calls the app.
@on(*without(CONCURRENT, "waitress"))
def test_a_refusal_does_not_wait_for_a_body_that_never_comes(probe):
    probe.install(max_waiting=0)
    probe.hold()
    call = probe.send(method="POST", headers={"Content-Length": MB})
    assert (call.status, call.json["reason"]) == (429, "queue_full")


@on("uvicorn", "granian", "granian-wsgi", "uwsgi")
def test_a_refusal_does_not_ask_for_the_body(probe):
    probe.install(max_waiting=0)
    probe.hold()
    call = probe.send(method="POST", headers={"Content-Length": MB, "Expect": "100-continue"})
    assert call.connection.recv(12) == b"HTTP/1.1 429"


@on(*ASGI)
def test_a_handler_that_ignores_a_large_body_still_finishes(probe):
    probe.install()
    call = probe.send(method="POST", headers={"Content-Length": 2 * MB}, name="deaf", held=1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(call.connection.sendall, bytes(2 * MB))
        probe.until_event("start", "deaf")
        probe.release()
        probe.assert_clean()
