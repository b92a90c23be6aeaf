"""Many requests on one connection: each waits, leaves and is refused by itself."""

from hashlib import sha256

import pytest

from .http2 import Http2
from .probe import CANCELLABLE, on

HYPERCORN = ("hypercorn", "hypercorn-trio")
HTTP2 = (*HYPERCORN, "granian")


@pytest.fixture
def h2(probe):
    with probe.server.connect() as connection:
        yield Http2(connection)


@on(*HTTP2)
def test_streams_of_one_connection_run_wait_and_are_refused_apart(probe, h2):
    probe.install(2, max_waiting=2)
    admitted = [h2.send(held=1) for _ in range(4)]
    probe.until_gauges(running=2, waiting=2)
    assert h2.json(h2.send())["reason"] == "queue_full"
    assert h2.status(h2.send("/health")) == 200
    probe.release()
    assert [h2.status(stream) for stream in admitted] == [200] * 4
    assert probe.figures()["admitted"] == 4


@on(*HTTP2)
@pytest.mark.parametrize("body", [None, bytes(300_000)], ids=["get", "post"])
def test_a_waiter_whose_stream_is_reset_leaves_and_its_neighbour_stays(probe, h2, body):
    probe.install()
    probe.hold()
    gone, neighbour = h2.send(name="gone", body=body), h2.send(body=body, read=1)
    probe.until_gauges(waiting=2)
    h2.reset(gone)
    probe.until_event("shed", "abandoned")
    probe.release()
    assert h2.json(neighbour)["digest"] == sha256(body or b"").hexdigest()
    probe.assert_clean()
    assert "gone" not in probe.names("start")


@on(*HTTP2)
@pytest.mark.parametrize("size", [9000, 2 * 2**20])
def test_a_refused_upload_gets_a_whole_429_and_the_connection_works(probe, h2, size):
    probe.install(max_waiting=0)
    probe.hold()
    for _ in range(2):
        assert h2.json(h2.send(body=bytes(size)))["reason"] == "queue_full"
    assert h2.status(h2.send("/health")) == 200


@on(*HTTP2)
def test_an_upload_that_goes_on_after_its_refusal_spares_the_other_streams(probe, h2):
    probe.install(max_waiting=0)
    neighbour = h2.send(name="neighbour", held=1)
    probe.until_event("start", "neighbour")
    refused = h2.send(body=b"")
    assert h2.status(refused) == 429
    h2.upload(refused, bytes(100_000))
    assert h2.json(refused)["reason"] == "queue_full"
    probe.release()
    assert h2.status(neighbour) == 200


@on(*HTTP2)
def test_a_stream_that_is_reset_frees_its_slot(probe, h2):
    probe.install()
    stream = h2.send("/endless", name="stream", pause=0.05)
    probe.until_event("start", "stream")
    h2.reset(stream)
    probe.assert_clean()


@on(*HTTP2)
def test_a_reset_cancels_a_cancellable_run(probe, h2):
    probe.install(classes=CANCELLABLE)
    stream = h2.send(name="run", held=1)
    probe.until_event("start", "run")
    h2.reset(stream)
    probe.until_event("end", "run")
    probe.assert_clean()


@on(*HYPERCORN)
def test_a_reader_that_grants_no_window_loses_its_slot(probe, h2):
    (probe.directory / "file").write_bytes(bytes(2**16 + 1000))
    probe.install(options={"stall_timeout": 0.2})
    h2.send("/file")
    probe.until_logged("cut off a slow caller")
    probe.assert_clean()


@on("granian")
def test_an_endless_stream_that_gets_no_window_loses_its_slot(probe, h2):
    probe.install(options={"stall_timeout": 0.2})
    h2.send("/endless", name="stream")
    probe.until_logged("cut off a slow caller")
    probe.assert_clean()


# Only hypercorn has trailers and early hints.
@on(*HYPERCORN)
def test_trailers_pass(probe, h2):
    probe.install(install="plain")
    response = h2.response(h2.send("/trailers", headers={"te": "trailers"}))
    assert (response.body, response.trailers) == (b"whole", {"checksum": "7"})


@on(*HYPERCORN)
def test_an_early_hint_is_not_taken_for_the_end_of_the_response(probe, h2):
    probe.install(install="plain", classes=CANCELLABLE)
    response = h2.response(h2.send("/hint", body=b"x" * 100_000))
    assert (response.hints, response.body) == (["</style.css>; rel=preload"], b"x" * 100_000)
    assert h2.status(h2.send("/hint", held=1, headers={"x-deadline-ms": "300"})) == 504
