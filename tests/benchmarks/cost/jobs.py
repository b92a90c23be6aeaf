"""What a backlog adds to an enqueue on RQ and Celery, and what a refusal costs, on a loopback Redis."""

from contextlib import suppress
from functools import partial
from statistics import median
from time import perf_counter

from tests.integrations.job_queues import CeleryJobs, RQJobs
from tests.support.redis_server import redis_server, url_of
from tidegate import Overloaded
from tidegate.integrations.backlog import Backlog


def _refuse(offer):
    with suppress(Overloaded):
        offer()
        raise AssertionError("the backlog is full")


def _time_in_turns(calls, times):
    """The median seconds of each call. They take turns, so that all meet the same machine."""
    seconds = [[] for _ in calls]
    for _ in range(times):
        for call, results in zip(calls, seconds, strict=True):
            began = perf_counter()
            call()
            results.append(perf_counter() - began)
    return map(median, seconds)


def _row(what, seconds, against=""):
    return what, f"{seconds * 1e6:,.0f} µs", against, ""


def measure(times=1000):
    roomy, full = (Backlog(lambda: 1, max_depth=most, name="bench") for most in (2, 1))
    admitted, refused = _time_in_turns([roomy.admit, partial(_refuse, full.admit)], times)
    rows = [_row("any queue: `admit()`", admitted), _row("any queue: a refusal", refused)]
    with redis_server() as server:
        for name, library in (("RQ", RQJobs), ("Celery", CeleryJobs)):
            jobs = library(url_of(server))
            roomy = jobs.backlog(max_depth=10 * times, max_age=3600, deadline=3600)
            full = jobs.backlog(max_depth=1)
            jobs.offer(roomy)
            calls = [jobs.bypass, partial(jobs.offer, roomy), partial(_refuse, partial(jobs.offer, full))]
            bare, bounded, refused = _time_in_turns(calls, times)
            rows += [
                _row(f"{name}: its own enqueue", bare),
                _row(f"{name}: added by a backlog", bounded - bare, f"{bounded / bare - 1:.2f} of its own enqueue"),
                _row(f"{name}: a refusal", refused, f"{refused / bare:.2f} of its own enqueue"),
            ]
            jobs.redis.flushall()
            jobs.offer(roomy, "job", "x" * 1_000_000)
            (behind_large,) = _time_in_turns([roomy.admit], times)
            rows.append(_row(f"{name}: `admit()` behind a job of 1 MB", behind_large))
    return rows
