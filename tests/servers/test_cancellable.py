"""A run of a cancellable class ends at its deadline or when its caller leaves, and keeps its slot until it has."""

from http.client import IncompleteRead

import pytest

from tests.support.servers import ASGI, until

from .probe import CANCELLABLE, WATCHFUL, both_installs, on, without

SOON = {"X-Deadline-Ms": 300}


@on(*ASGI)
@both_installs
def test_the_deadline_cancels_the_handler(probe, install):
    probe.install(classes=CANCELLABLE, install=install)
    assert probe.send(name="run", held=1, headers=SOON).status == 504
    assert probe.names("end") == ["run"]
    probe.assert_clean()


@on(*ASGI, "nginx>uvicorn")
@pytest.mark.parametrize("body", [b"", bytes(9000)], ids=["get", "post"])
def test_a_hang_up_cancels_the_handler(probe, body):
    probe.install(classes=CANCELLABLE)
    probe.hold(name="run", body=body).hang_up()
    probe.until_event("end", "run")
    probe.assert_clean()


@on(*without(WATCHFUL, *ASGI), "gunicorn-sync")
def test_after_a_hang_up_a_thread_finds_its_time_is_up(probe):
    probe.install(classes=CANCELLABLE)
    probe.hold("/ceiling", name="run").hang_up()
    probe.until_event("end", "run")
    probe.until_gauges(running=0)


@on(*WATCHFUL)
def test_the_deadline_breaks_a_stream_off(probe):
    probe.install(classes=CANCELLABLE)
    call = probe.send("/endless", name="stream", pause=0.05, headers={"X-Deadline-Ms": 500})
    with pytest.raises((IncompleteRead, ConnectionResetError)):
        call.response.read()
    probe.assert_clean()


def assert_slot_is_kept_past_the_deadline(probe):
    waiter = probe.queue(name="next")
    until(lambda: probe.figures()["oldest_waiting"] > 0.5 or waiter.answered())
    assert probe.names("end") == []
    assert not waiter.answered()
    probe.release()
    assert waiter.status == 200
    assert probe.peak() == 1


@on(*ASGI)
def test_a_background_task_is_left_alone(probe):
    probe.install(classes=CANCELLABLE, install="plain")
    call = probe.hold("/afterwards", headers=SOON)
    assert (call.status, call.body) == (200, b"")
    call.hang_up()
    assert_slot_is_kept_past_the_deadline(probe)


def assert_work_outlasts_the_hang_up(probe, call):
    call.hang_up()
    assert_slot_is_kept_past_the_deadline(probe)
    assert probe.names("background") == ["done"]


@on(*without(ASGI, "granian"))  # which sends the headers only with the body
@pytest.mark.parametrize(
    "answer",
    [
        {"status": 200, "length": 0},
        {"status": 200, "length": 5, "text": "whole"},
        {"status": 200, "length": 5, "method": "HEAD"},
        {"status": 204},
        {"status": 304},
    ],
    ids=["empty", "declared-length", "head", "204", "304"],
)
def test_a_caller_who_has_the_whole_answer_may_leave_before_the_last_message(probe, answer):
    probe.install(classes=CANCELLABLE, install="plain")
    call = probe.send("/whole-early", **answer)
    assert (call.status, call.body.decode()) == (answer["status"], answer.get("text", ""))
    assert_work_outlasts_the_hang_up(probe, call)


@on(*ASGI)
@pytest.mark.parametrize("length", [{"length": 6}, {}], ids=["a-byte-short", "no-length"])
def test_a_caller_who_leaves_with_part_of_the_answer_cancels_the_run(probe, length):
    probe.install(classes=CANCELLABLE, install="plain")
    call = probe.send("/whole-early", status=200, text="whole", **length)
    assert call.response.read(5) == b"whole"
    call.hang_up()
    probe.until_event("end", "answered")
    assert probe.names("background") == []


@on(*without(WATCHFUL, *ASGI))
@pytest.mark.parametrize("path", ["/whole-early", "/afterwards"])
def test_a_thread_keeps_its_time_once_its_caller_has_the_whole_answer(probe, path):
    probe.install(classes=CANCELLABLE, install="plain")
    call = probe.send(path)
    assert (call.status, call.body) == (200, b"whole")
    assert_work_outlasts_the_hang_up(probe, call)
    assert probe.events("background")[0]["remaining"] is None


@on(*ASGI)
def test_a_def_endpoint_keeps_its_slot_until_its_thread_ends(probe):
    probe.install(classes=CANCELLABLE)
    call = probe.hold("/thread", headers=SOON)
    assert_slot_is_kept_past_the_deadline(probe)
    assert call.status == 504


@on("uvicorn")
@pytest.mark.parametrize("hang_up", [False, True], ids=["deadline", "hang-up"])
def test_an_async_django_view_is_cancelled(probe, hang_up):
    probe.install(classes=CANCELLABLE, install="django")
    call = probe.hold("/async/run", name="view", headers={} if hang_up else SOON)
    if hang_up:
        call.hang_up()
    else:
        assert call.status == 504
    probe.until_event("end", "view")
    probe.assert_clean()


@on("uvicorn")
@pytest.mark.parametrize("hang_up", [False, True], ids=["deadline", "hang-up"])
def test_a_sync_django_view_keeps_its_slot_until_its_thread_ends(probe, hang_up):
    probe.install(classes=CANCELLABLE, install="django")
    call = probe.hold("/run", headers={} if hang_up else SOON)
    if hang_up:
        call.hang_up()
    assert_slot_is_kept_past_the_deadline(probe)
