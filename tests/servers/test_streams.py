"""The gate neither delays a response nor hides the caller from the app."""

import random

import pytest

from tests.support.servers import ASGI, WSGI

from .probe import CONCURRENT, PROXIED, both_installs, on, without


@on(*CONCURRENT, *PROXIED)
@both_installs
def test_each_chunk_arrives_when_sent_and_the_stream_keeps_its_slot_and_ticket(probe, install):
    probe.install(install=install)
    call = probe.send("/stream", name="chunk", headers={"X-Deadline-Ms": 60_000})
    for index in range(3):
        probe.until_gauges(running=1)
        probe.release(f"chunk{index}")
        number, remaining = call.response.readline().split()
        assert int(number) == index
        assert 0 < float(remaining) < 60
    assert call.body == b""
    probe.assert_clean()


# Granian and the WSGI servers keep the headers until the first chunk, with or without the gate.
@on(*without(ASGI, "granian"))
def test_the_headers_arrive_before_the_first_chunk(probe):
    probe.install()
    assert probe.send("/stream", name="chunk").status == 200


# Under trio `is_disconnected` sees nothing, with or without the gate.
@on(*without(ASGI, "hypercorn-trio"))
@pytest.mark.parametrize("queued", [False, True])
def test_a_handler_sees_its_caller_hang_up(probe, queued):
    probe.install()
    if queued:
        probe.hold(name="holder")
    call = (probe.queue if queued else probe.send)("/poll", name="poller")
    probe.release("holder")
    probe.until_event("polled", "poller")
    assert probe.events("polled")[0]["gone"] is False
    assert "poller" not in probe.names("end")
    call.hang_up()
    probe.until_event("end", "poller")


@on("uvicorn", "gunicorn-sync", "gunicorn-gevent")
@both_installs
def test_a_ticket_does_not_reach_the_next_request(probe, install):
    probe.install(routes=["/stream"], install=install)
    probe.release()
    call = probe.send("/stream", name="chunk", headers={"X-Deadline-Ms": 60_000})
    assert b"None" not in call.body
    # The same thread, greenlet or connection serves both.
    assert probe.send(over=None if call.response.will_close else call).json["remaining"] is None


@on(*ASGI, *WSGI)
@both_installs
def test_a_file_arrives_whole_and_frees_the_slot(probe, install):
    content = random.Random(0).randbytes(300_000)
    (probe.directory / "file").write_bytes(content)
    probe.install(install=install)
    assert probe.send("/file").body == content
    probe.until_gauges(running=0)
    assert probe.figures()["admitted"] == 1


# Waitress and gevent never use sendfile.
@on(*without(WSGI, "waitress", "gunicorn-gevent"))
@both_installs
def test_sendfile_is_kept(probe, install):
    (probe.directory / "file").write_bytes(bytes(300_000))
    probe.install(install=install)
    assert len(probe.send("/file").body) == 300_000
    probe.until_event("closed", "file")
    assert probe.names("copied") == []
