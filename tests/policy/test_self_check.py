"""The gate counts its needless and late refusals, and corrects the length of its queue by them."""

import pytest

from tidegate import RequestClass
from tidegate._policy.flows import STARTED
from tidegate._policy.tally import LATE_REFUSALS, NEEDLESS_REFUSALS

from .rig import Rig, queued, reasons


def counts(rig):
    tally = rig.pool.classes[0].tally
    return tally[NEEDLESS_REFUSALS], tally[LATE_REFUSALS]


def taught(concurrency=1, **settings):
    rig = Rig(concurrency, max_wait=5.5, **settings)
    rig.learn(1, times=400)
    return rig


def serve(rig, seconds):
    while running := rig.having(STARTED):
        rig.advance(seconds)
        for request in running:
            rig.finish(request)


@pytest.mark.parametrize(("seconds", "needless"), [(0.5, 1), (1, 0)])
def test_a_refusal_is_needless_only_if_a_slot_goes_idle_while_it_could_have_waited(seconds, needless):
    rig = taught()
    assert len(reasons(rig.settled_burst(10))) == 4
    serve(rig, seconds)
    assert counts(rig) == (needless, 0)


def test_one_refusal_is_needless_once():
    rig = taught()
    assert len(reasons(rig.settled_burst(7))) == 1
    serve(rig, 0.1)
    rig.learn(0.1, times=5)
    assert counts(rig) == (1, 0)


def test_a_slot_that_goes_to_a_lower_class_counts_as_idle():
    rig = taught(classes=[RequestClass("high"), RequestClass("low", max_wait=100)])
    rig.settled_burst(10, "high")
    low = rig.arrive("low")
    for _ in range(6):
        rig.advance(0.5)
        rig.finish(rig.having(STARTED)[0])
    assert (low.state, counts(rig)) == (STARTED, (1, 0))


def test_a_caller_who_would_not_wait_is_not_refused_needlessly():
    rig = taught()
    rig.burst(5, max_wait=0)
    serve(rig, 0.1)
    assert counts(rig) == (0, 0)


def test_each_waiter_that_times_out_is_a_late_refusal():
    rig = taught()
    waiters = queued(rig.settled_burst(10))
    rig.advance(6)
    assert counts(rig) == (0, waiters)


def test_a_needless_refusal_lengthens_the_queue():
    rig = taught()
    before = queued(rig.settled_burst(20))
    serve(rig, 0.5)
    rig.learn(1, times=400)
    assert queued(rig.settled_burst(20)) >= before + 5


def test_late_refusals_shorten_the_queue():
    rig = taught()
    rig.arrive()
    for _ in range(20):
        rig.burst(2)
        rig.advance(6)
    assert rig.pool.classes[0].correction.factor < 1
