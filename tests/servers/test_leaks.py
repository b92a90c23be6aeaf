"""However a request ends, its slot or its place comes back: once, and not before the work has ended."""

import uuid

import pytest

from tests.support.servers import ASGI, until

from .probe import CONCURRENT, CONCURRENT_WSGI, PROXIED, WATCHFUL, both_installs, on


@on(*CONCURRENT, *PROXIED)
@both_installs
def test_an_abandoned_stream_frees_its_slot(probe, install):
    probe.install(2, install=install)
    call = probe.send("/endless", name="stream", pause=0.01)
    assert call.response.read(1)
    assert probe.snapshot()["running"] == 1
    call.hang_up()
    probe.assert_clean()


@on(*CONCURRENT)
@pytest.mark.parametrize("where", ["before", "middle", "close"])
def test_an_exception_frees_the_slot_and_reaches_the_server(probe, where):
    probe.install(2)
    name = uuid.uuid4().hex
    probe.send(f"/bare/{where}", name=name)
    probe.until_logged(f"RuntimeError: {name}")
    probe.assert_clean()


@on("gunicorn-sync")
@pytest.mark.parametrize("path", ["/endless", "/bare/before", "/bare/middle", "/bare/close", "/bare/silent"])
def test_a_sync_worker_frees_its_slot_however_the_request_ends(probe, path):
    probe.install()
    call = probe.send(path, name="ended")
    until(call.answered)
    call.hang_up()
    assert probe.send().status == 200
    assert probe.figures()["admitted"] == 2


@on(*CONCURRENT)
def test_returning_without_an_answer_frees_the_slot(probe):
    probe.install(2)
    probe.send("/bare/silent", name="silent")
    until(lambda: probe.figures()["admitted"])
    probe.assert_clean()


@on(*WATCHFUL, "gunicorn-gthread+unix", "uwsgi+unix", *PROXIED)
@pytest.mark.parametrize("body", [b"", bytes(9000)], ids=["get", "post"])
def test_a_waiter_that_hangs_up_leaves_and_never_runs(probe, body):
    probe.install()
    holder = probe.hold()
    probe.queue(name="gone", body=body).hang_up()
    probe.until_event("shed", "abandoned")
    assert probe.snapshot()["waiting"] == 0
    assert not holder.answered()
    probe.release()
    probe.assert_clean()
    assert "gone" not in probe.names("start")


# Granian passes a hang-up on from threads of its own, so no round trip shows that it has arrived.
@on(*(server for server in WATCHFUL if server != "granian"))
def test_a_waiter_that_hangs_up_just_before_its_turn_never_runs(probe):
    probe.install()
    probe.hold()
    call = probe.queue(name="gone")
    call.hang_up()
    # A round trip, so that an event loop has seen the hang-up. A thread has probably not looked yet.
    probe.snapshot()
    probe.release()
    probe.assert_clean()
    assert "gone" not in probe.names("start")


@on(*ASGI, "gunicorn-gevent")
def test_a_waiter_whose_task_is_cancelled_leaves(probe):
    probe.install()
    holder = probe.hold()
    call = probe.queue(name="cancelled", cancel=1)
    probe.release("cancel")
    assert call.status == 500
    assert probe.snapshot()["waiting"] == 0
    assert not holder.answered()
    probe.release()
    probe.assert_clean()
    assert "cancelled" not in probe.names("start")


@on(*CONCURRENT_WSGI)
@both_installs
def test_closing_twice_frees_one_slot(probe, install):
    probe.install(2, install=install)
    probe.hold()
    for index in range(3):
        probe.release(f"stream{index}")
    assert probe.send("/stream", name="stream", close_twice=1).body.count(b"\n") == 3
    probe.until_gauges(running=1)
    probe.hold()
    assert not probe.queue().answered()


@on(*CONCURRENT)
def test_a_hang_up_at_the_finish_frees_one_slot(probe):
    probe.install(2)
    probe.hold()
    for index in range(10):
        call = probe.hold("/run", name=f"run{index}")
        probe.release(f"run{index}")
        call.hang_up()
    probe.until_gauges(running=1)
    probe.release()
    probe.assert_clean()
    assert probe.peak() == 2
    assert probe.names("shed") == []


@on(*CONCURRENT)
def test_a_thread_that_outlives_its_deadline_and_its_caller_keeps_the_slot(probe):
    assert_slot_is_kept_for_the_thread(probe, "/thread")


@on(*ASGI)
def test_a_thread_under_a_ceiling_keeps_the_slot(probe):
    assert_slot_is_kept_for_the_thread(probe, "/thread-under-ceiling")


def assert_slot_is_kept_for_the_thread(probe, path):
    probe.install()
    probe.hold(path, name="thread", headers={"X-Deadline-Ms": 300}).hang_up()
    waiter = probe.queue(name="next")
    until(lambda: probe.figures()["oldest_waiting"] > 0.4 or waiter.answered())
    probe.release()
    assert waiter.status == 200
    assert probe.peak() == 1
    assert probe.figures()["late"] == 1


@on(*CONCURRENT)
@both_installs
def test_work_after_the_response_keeps_the_slot(probe, install):
    probe.install(install=install)
    probe.hold("/afterwards", name="afterwards")
    waiter = probe.queue(name="next")
    probe.release()
    assert waiter.status == 200
    assert probe.peak() == 1
