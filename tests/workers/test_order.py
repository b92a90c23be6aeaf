"""Who gets the slot that another worker frees."""

import pytest

TEN_MINUTES = 600


def test_a_high_waiter_elsewhere_goes_before_the_freeing_workers_own(site, kind):
    here, there = site.pair(kind)
    calls = [here.hold(name="holder"), here.queue(name="low1"), here.queue(name="low2")]
    calls.append(there.queue("/high", name="high"))
    here.until(all_waiting=3)
    site.release()
    assert [call.status for call in calls] == [200] * 4
    assert site.names("start") == ["holder", "high", "low1", "low2"]


@pytest.mark.parametrize(("kind", "clocks"), [("host", ["time"]), ("redis", ["time", "monotonic"])])
def test_waiters_start_oldest_first_though_clocks_are_ten_minutes_apart(site, kind, clocks):
    store = site.store(kind)
    skews = [{}, dict.fromkeys(clocks, TEN_MINUTES)]
    workers = [site.serve("uvicorn", 1, store, skew=skew).worker() for skew in skews]
    calls = [workers[0].hold()]
    for turn in (1, 0, 0, 1, 1, 0):
        calls.append(workers[turn].queue())
        workers[1 - turn].until(all_waiting=len(calls) - 1)
    site.release()
    assert [call.status for call in calls] == [200] * 7
    assert site.names("start") == [call.name for call in calls]
    assert site.peak() == 1
