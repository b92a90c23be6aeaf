"""Workers that die, stop or block."""

import signal
import time

import pytest

from tests.support.servers import until

from .site import LEASE, SHORT_LEASE, as_shipped


@pytest.mark.parametrize(("kind", "name"), [("host", "uvicorn"), ("host", "gunicorn-gevent"), ("redis", "uvicorn")])
def test_the_slots_of_a_killed_worker_come_back_though_its_child_lives(site, kind, name):
    victim, survivor = site.pair(kind, 2, name, constants=SHORT_LEASE)
    victim.hold(fork="idle")
    victim.hold()
    site.until_event("forked", "idle")
    victim.queue()
    waiters = [survivor.queue(held=1) for _ in range(2)]
    victim.signal(signal.SIGKILL)
    survivor.until(running=2, waiting=0)
    site.release()
    assert [call.status for call in waiters] == [200, 200]
    site.assert_shared_and_clean([survivor], 2)


@pytest.mark.parametrize("name", ["uvicorn", "gunicorn-gevent"])
def test_a_run_that_blocks_its_loop_for_three_leases_keeps_its_slot(site, name):
    blocked, other = site.pair("redis", name=name, constants=SHORT_LEASE)
    calls = [blocked.hold(name="blocker", blocking=1), other.queue()]
    time.sleep(3 * LEASE)  # the passing of time is what is tested
    assert site.names("start") == ["blocker"]
    site.release()
    assert [call.status for call in calls] == [200, 200]


def test_the_waiters_of_a_blocked_loop_strand_no_slot(site, kind):
    blocked, other = site.pair(kind, constants=as_shipped("KEEP_SLOT_FOR"))
    holder = other.hold()
    stranded = [blocked.queue("/high") for _ in range(2)]
    other.until(all_waiting=2)
    behind = [other.queue() for _ in range(2)]
    blocked.send("/control/block")
    site.until_event("blocked", "loop")
    site.release(holder.name)
    assert [call.status for call in behind] == [200, 200]
    site.release("loop")
    assert [call.status for call in stranded] == [200, 200]
    assert site.peak() == 1
    site.assert_shared_and_clean([blocked, other], 1)


def test_the_waiters_of_a_stopped_worker_strand_no_slot(site, kind):
    stopped, other = site.pair(kind, constants=as_shipped("KEEP_SLOT_FOR", "_STUCK"))
    holder = other.hold()
    stranded = stopped.queue("/high")
    other.until(all_waiting=1)
    behind = [other.queue() for _ in range(2)]
    stopped.signal(signal.SIGSTOP)
    site.release(holder.name)
    assert [call.status for call in behind] == [200, 200]
    assert other.send().status == 200
    stopped.signal(signal.SIGCONT)
    assert stranded.status == 200
    site.assert_shared_and_clean([stopped, other], 1)


@pytest.mark.parametrize("end", [signal.SIGCONT, signal.SIGKILL], ids=["continued", "killed"])
def test_the_others_carry_on_while_a_stopped_worker_has_the_lock(site, end):
    stopped, other = site.pair("host", 6, constants=as_shipped("_STUCK"))
    stopped.state()
    other.until(workers=2)
    stopped.send("/control/stop")
    site.until_event("stopping", "lock")
    assert other.send().status == 200
    assert (other.scrape()["store_up"], other.state()["limit"]) == (0, 3)
    newcomer = site.serve("uvicorn", 6, site.store("host"), constants=as_shipped("_STUCK")).worker()
    assert newcomer.send().status == 200
    assert newcomer.state()["limit"] == 2
    stopped.signal(end)
    site.assert_shared_and_clean([other, newcomer, *([stopped] if end == signal.SIGCONT else [])], 6)
    until(lambda: "again" in other.app.warnings()[-1])
