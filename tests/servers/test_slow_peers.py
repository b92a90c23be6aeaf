"""A caller cannot keep a slot by sending or reading too slowly."""

import time
from contextlib import suppress
from hashlib import sha256

import pytest

from tests.support.servers import ASGI, until

from .probe import WATCHFUL, both_installs, on, without

# Waitress has the whole body before it calls the app.
READ_AS_IT_COMES = without(WATCHFUL, "waitress")


@on(*READ_AS_IT_COMES)
@both_installs
def test_an_upload_that_trickles_loses_its_slot_and_is_never_taken_for_whole(probe, install):
    def trickle():
        with suppress(OSError):
            call.connection.send(b"x")
        return "slow" in probe.names("end")

    probe.install(install=install, options={"stall_timeout": 0.2})
    call = probe.send(method="POST", headers={"Content-Length": 100_000}, name="slow", read=1)
    until(trickle)
    assert "slow" not in probe.names("read")
    probe.until_logged("cut off a slow caller")
    probe.assert_clean()


@on(*READ_AS_IT_COMES, "gunicorn-sync")
@both_installs
def test_an_upload_that_stops_gets_408(probe, install):
    probe.install(install=install, options={"stall_timeout": 0.2})
    call = probe.send(method="POST", headers={"Content-Length": 100_000}, read=1)
    assert call.status == 408
    assert "too slowly" in call.json["detail"]


@on("gunicorn-gthread", "gunicorn-gevent")
def test_the_connection_ends_quietly_with_an_upload_that_was_cut_off(probe):
    probe.install(options={"stall_timeout": 0.2})
    call = probe.send(method="POST", headers={"Content-Length": 100_000}, read=1)
    assert call.json["status"] == 408
    assert call.connection.recv(1) == b""
    assert "Traceback" not in probe.log()


@on("uvicorn", "hypercorn-trio", "gunicorn-gthread")
def test_a_steady_upload_may_outlast_the_stall_timeout(probe):
    probe.install(options={"stall_timeout": 1})
    call = probe.send(method="POST", headers={"Content-Length": 30 * 2000}, read=1)
    for _ in range(30):
        time.sleep(0.05)  # the pace of the upload
        call.connection.sendall(bytes(2000))
    assert call.json["digest"] == sha256(bytes(30 * 2000)).hexdigest()


@on(*WATCHFUL)
def test_a_reader_that_stops_loses_its_slot(probe):
    probe.install(options={"stall_timeout": 0.2})
    assert probe.send("/endless", name="stream").status == 200
    probe.until_logged("cut off a slow caller")
    probe.assert_clean()


@on(*without(WATCHFUL, *ASGI))
def test_a_reader_that_stops_loses_its_slot_when_the_app_calls_write(probe):
    probe.install(install="plain", options={"stall_timeout": 0.2})
    assert probe.send("/endless-write").status == 200
    probe.until_logged("cut off a slow caller")
    probe.assert_clean()


@on("uvicorn", "hypercorn-trio", "gunicorn-gthread")
def test_a_stream_that_is_read_may_outlast_the_stall_timeout(probe):
    probe.install(options={"stall_timeout": 0.2})
    call = probe.send("/endless", name="stream", pause=0.3)
    assert call.response.read(3 * 8192) == bytes(3 * 8192)
    assert "cut off" not in probe.log()


@on("uvicorn", "hypercorn", "hypercorn-trio")
def test_a_caller_that_asks_again_without_reading_loses_its_slot(probe):
    probe.install(options={"stall_timeout": 0.2})
    call = probe.send("/sized")
    call.connection.sendall(b"GET /sized HTTP/1.1\r\nHost: localhost\r\n\r\n" * 1000)
    probe.until_logged("cut off a slow caller")
    probe.assert_clean()


@on(*WATCHFUL)
def test_a_reader_that_stops_in_a_file_loses_its_slot(probe):
    with open(probe.directory / "file", "wb") as file:
        file.truncate(64 * 2**20)
    probe.install(options={"stall_timeout": 0.2})
    assert probe.send("/file").status == 200
    probe.assert_clean()


@on("uvicorn", "hypercorn-trio", "gunicorn-gthread")
@pytest.mark.parametrize("body", [b"", b"{}"], ids=["get", "post"])
def test_a_slow_handler_is_not_taken_for_a_slow_caller(probe, body):
    probe.install(options={"stall_timeout": 0.1})
    assert probe.send(body=body, read=1, seconds=0.5).status == 200
