"""RQ and Celery backlogs on a real Redis, with real workers."""

import asyncio
import gc
import json
import os
import signal
import subprocess
import threading
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import flask
import pytest
import redis
import rq
from celery import Celery, group
from celery.exceptions import TaskRevokedError
from fastapi import FastAPI
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

from tests.support.programs import require
from tests.support.redis_server import redis_server, url_of
from tests.support.servers import PATIENCE, until
from tidegate import DeadlineExceeded, Gate, Overloaded, Ticket, protect
from tidegate._report import prometheus as metrics
from tidegate.integrations.backlog import Backlog
from tidegate.integrations.celery import CeleryBacklog
from tidegate.integrations.rq import RQBacklog

from .job_queues import Agent, CeleryJobs, RQJobs, note_success, work, work_async, work_on_second_try, wrong_clock

BOTH = pytest.mark.parametrize("library", [RQJobs, CeleryJobs])


@pytest.fixture(scope="module")
def server():
    with redis_server() as server:
        yield server
        gc.collect()  # Celery's results unsubscribe when they are freed, and retry for long if Redis has gone


@pytest.fixture
def url(server):
    with redis.Redis.from_url(url_of(server)) as client:
        client.flushall()
    return url_of(server)


def samples(text, backlog="jobs"):
    return {
        each.labels.get("reason") or each.name.removeprefix("tidegate_backlog_"): each.value
        for family in text_string_to_metric_families(text)
        for each in family.samples
        if each.labels.get("backlog") == backlog
    }


def scraped(backlog, scrape=lambda: metrics.scrape().decode()):
    """On a busy machine, a read can miss the scrape that began it."""
    return until(lambda: (figures := samples(scrape(), backlog.name))["up"] and figures)


def refused(offer, times=1):
    reasons = []
    for _ in range(times):
        try:
            offer()
        except Overloaded as error:
            reasons.append(error.reason)
    return reasons


def wait_on_redis_clock(jobs, seconds):
    def now():
        return float("{}.{:06}".format(*jobs.redis.time()))

    end = now() + seconds
    until(lambda: now() > end)


@BOTH
def test_ten_times_the_bound_leaves_memory_flat(library, url, caplog, record_property):
    jobs, bound = library(url), 100
    backlog = jobs.backlog(max_depth=bound)

    def offer():
        jobs.offer(backlog, "job", os.urandom(10_000).hex())

    def memory():
        # Clients' buffers come and go by themselves.
        info = jobs.redis.info("memory")
        return info["used_memory"] - info["mem_clients_normal"]

    empty = memory()
    assert refused(offer, bound) == []
    full, keys = memory(), jobs.redis.dbsize()
    assert refused(offer, 9 * bound) == ["queue_full"] * 9 * bound
    record_property("memory", f"filling {full - empty}, refusing {memory() - full}")
    assert memory() - full < (full - empty) / 4
    assert (jobs.depth(), jobs.redis.dbsize()) == (bound, keys + 1)  # the one key counts the refusals
    assert "shed: reason=queue_full gate='jobs' class='jobs' route='work'" in caplog.text
    assert scraped(backlog).items() >= {"depth": bound, "queue_full": 9 * bound}.items()


@pytest.mark.parametrize(
    ("library", "kind"),
    [(RQJobs, "Worker"), (RQJobs, "SimpleWorker"), *((CeleryJobs, pool) for pool in ("prefork", "threads", "solo"))],
)
def test_returning_workers_run_no_expired_job(library, kind, url):
    jobs = library(url)
    backlog = jobs.backlog(max_depth=20)
    options = {"retry": rq.Retry(3)} if library is RQJobs else {"ignore_result": False}
    jobs.offer(backlog, "first")  # connecting must not use up a short deadline
    expired = [jobs.offer(backlog, "expired", deadline=0.5, **options) for _ in range(10)]
    timed = jobs.offer(backlog, "timed", deadline=600, **options)
    with Ticket(0):
        outliving = jobs.offer(backlog, "outliving", **options)
    wait_on_redis_clock(jobs, 0.5)
    with jobs.worker(kind):
        assert [jobs.outcome(each) for each in expired] == ["dropped"] * 10
        assert 400 < jobs.outcome(timed) < 599.5
        assert jobs.outcome(outliving) is None
        if library is CeleryJobs:
            backlog.enqueue(jobs.app.tasks["second_try"].s(), deadline=600)
            assert 400 < float(until(lambda: jobs.redis.get("left"))) < 600
            with pytest.raises(DeadlineExceeded, match="dropped unrun"):
                expired[0].get(PATIENCE)
    assert sorted(jobs.ran()) == ["first", "outliving", "timed"]
    assert scraped(backlog).items() >= {"depth": 0, "oldest_age_seconds": 0, "dropped_total": 10}.items()


def test_an_rq_job_with_a_deadline_keeps_rqs_features(url):
    jobs = RQJobs(url)
    backlog = jobs.backlog(max_depth=20, deadline=600)
    by_name = backlog.enqueue(f"{work.__module__}.work", "name", payload="x", job_timeout=77)
    others = [
        backlog.enqueue(work, args=["explicit"], description="mine", on_success=rq.Callback(note_success)),
        backlog.enqueue(work_async, "async"),
        backlog.enqueue(Agent().run, label="method"),
        backlog.enqueue(work_on_second_try, "retried", retry=rq.Retry(1)),
    ]
    assert (by_name.description, by_name.timeout) == (f"{work.__module__}.work('name', payload='x')", 77)
    assert others[0].description == "mine"
    with jobs.worker("SimpleWorker"):
        until(lambda: others[-1].get_status() == "finished")
        assert all(400 < jobs.outcome(job) < 600 for job in [by_name, *others])
    assert jobs.ran() == ["name", "explicit", "async", "method", "retried"]
    assert jobs.redis.get("succeeded") == b"explicit"


def test_an_rq_job_with_a_deadline_can_be_json(url):
    queue = rq.Queue(connection=redis.Redis.from_url(url), serializer=rq.serializers.JSONSerializer)
    job = RQBacklog(queue, max_depth=1, deadline=600).enqueue("builtins.max", 1, 2)
    assert queue.fetch_job(job.id).perform() == 2


def test_a_celery_task_sent_by_name_expires_whatever_its_class(url):
    jobs = CeleryJobs(url)
    del jobs.app.tasks["plain_work"]
    backlog = jobs.backlog(max_depth=5)
    timely = backlog.enqueue(jobs.app.signature("plain_work", ["timely"]), deadline=600)
    expired = backlog.enqueue(jobs.app.signature("plain_work", ["expired"]), deadline=0.5)
    wait_on_redis_clock(jobs, 0.5)
    with jobs.worker("solo"):
        jobs.outcome(timely)
        with pytest.raises(TaskRevokedError):
            expired.get(PATIENCE)
    assert jobs.ran() == ["timely"]


@pytest.mark.parametrize(("library", "kind"), [(RQJobs, "SimpleWorker"), (CeleryJobs, "solo")])
def test_a_producers_wrong_clock_changes_no_age_or_deadline(library, kind, url, monkeypatch):
    jobs = library(url)
    backlog = jobs.backlog(max_age=600, deadline=600)
    with wrong_clock(monkeypatch, -3600):
        job = jobs.offer(backlog, **{} if library is RQJobs else {"ignore_result": False})
    assert 0 < scraped(backlog)["oldest_age_seconds"] < 600
    with jobs.worker(kind):
        assert 400 < jobs.outcome(job) < 600


@BOTH
def test_producers_overshoot_by_less_than_their_number(library, url, record_property):
    jobs, producers, bound = library(url), 8, 20
    backlog, together = jobs.backlog(max_depth=bound), threading.Barrier(producers)

    def produce(_):
        together.wait(PATIENCE)
        return len(refused(lambda: jobs.offer(backlog), bound))

    with ThreadPoolExecutor(producers) as pool:
        refusals = sum(pool.map(produce, range(producers)))
    record_property("overshoot", jobs.depth() - bound)
    assert bound <= jobs.depth() <= bound + producers - 1
    assert jobs.depth() + refusals == producers * bound


@BOTH
@pytest.mark.parametrize("through_backlog", [True, False])
def test_an_old_head_closes_the_queue_until_it_is_taken(library, through_backlog, url):
    jobs = library(url)
    backlog = jobs.backlog(max_age=0.1)
    jobs.offer(backlog) if through_backlog else jobs.bypass()
    if not through_backlog:
        scraped(backlog)  # a Celery message has no timestamp, so it ages from when it is first seen
    wait_on_redis_clock(jobs, 0.11)
    assert refused(lambda: jobs.offer(jobs.backlog(max_age=0.1))) == ["wait_too_long"]
    jobs.take()
    assert refused(lambda: jobs.offer(backlog)) == []


@pytest.mark.parametrize("survivors", [0, 1])
def test_rq_jobs_past_their_ttl_still_count_and_age(survivors, url):
    jobs = RQJobs(url)
    roomy = jobs.backlog(max_depth=100)
    # With a survivor, nothing has read the queue before: only the job behind the heads can tell their age.
    gone = [jobs.bypass() if survivors else jobs.offer(roomy) for _ in range(7)]
    for _ in range(survivors):
        jobs.bypass()
    wait_on_redis_clock(jobs, 0.11)
    for job in gone:
        jobs.redis.pexpire(job.key, 0)
    assert refused(jobs.backlog(max_age=0.1).admit) == ["wait_too_long"]
    assert refused(jobs.backlog(max_depth=7).admit) == ["queue_full"]
    assert jobs.depth() == 7 + survivors


@pytest.mark.parametrize("options", [{}, {"global_keyprefix": "app:", "sep": ":", "priority_steps": list(range(10))}])
def test_celerys_priority_lists_all_count(options, url):
    jobs = CeleryJobs(url, **options)
    backlog = jobs.backlog(max_depth=4)
    jobs.offer(backlog, priority=9)
    wait_on_redis_clock(jobs, 0.1)
    for priority in (0, 4, 6):
        jobs.offer(backlog, priority=priority)
    assert refused(backlog.admit) == ["queue_full"]
    assert scraped(backlog)["oldest_age_seconds"] >= 0.1
    assert all(key.startswith(options.get("global_keyprefix", "").encode()) for key in jobs.redis.keys())


def test_a_celery_retry_is_not_as_old_as_its_first_try(url):
    jobs = CeleryJobs(url)
    jobs.task.apply_async(["job"], queue="jobs", retries=1, headers={"tidegate_enqueued_at": 1.0}, ignore_result=True)
    assert refused(jobs.backlog(max_age=600).admit) == []


def test_celery_mistakes_name_their_mend(url):
    jobs = CeleryJobs(url)
    backlog = jobs.backlog(max_depth=5, deadline=60)
    with pytest.raises(ValueError, match="set a Redis broker"):
        CeleryBacklog(Celery(broker="memory://", set_as_current=False), max_depth=5)
    with pytest.raises(TypeError, match=r"call admit\(jobs\) first"):
        backlog.enqueue(group(jobs.task.s("job")))
    with pytest.raises(ValueError, match="leave it out"):
        backlog.enqueue(jobs.task.s("job"), queue="other")
    with pytest.raises(TypeError, match="base=DeadlineTask"):
        backlog.enqueue(jobs.app.tasks["plain_work"].s("job"))
    assert jobs.depth() == 0


def test_the_users_own_meta_and_headers_are_kept(url):
    on_rq, on_celery = RQJobs(url), CeleryJobs(url)
    job = on_rq.offer(on_rq.backlog(max_depth=1), meta={"user": "ann"})
    on_celery.offer(on_celery.backlog(max_depth=1), headers={"user": "ann"})
    assert on_rq.queue.fetch_job(job.id).meta["user"] == "ann"
    assert b'"user": "ann"' in on_celery.redis.lindex("jobs", 0)


@BOTH
def test_an_async_producer_waits_for_room(library, url):
    jobs = library(url)
    backlog = jobs.backlog(max_depth=1, max_wait=PATIENCE)
    jobs.bypass()
    jobs.redis.config_resetstat()

    async def main():
        waiting = asyncio.create_task(jobs.offer(backlog, method="enqueue_async"))
        while jobs.redis.info("commandstats").get("cmdstat_llen", {}).get("calls", 0) < 8 and not waiting.done():
            await asyncio.sleep(0.005)
        assert not waiting.done()
        jobs.take()
        await waiting

    asyncio.run(main())
    assert jobs.depth() == 1


@BOTH
@pytest.mark.parametrize(("framework", "status"), [("fastapi", 429), ("flask", 503)])
def test_a_handler_answers_with_the_usual_refusal(library, framework, status, url, monkeypatch, tmp_path):
    jobs = library(url)
    backlog = jobs.backlog(max_depth=1)

    async def in_fastapi():
        return {"id": (await jobs.offer(backlog, method="enqueue_async")).id}

    app = FastAPI() if framework == "fastapi" else flask.Flask(__name__)
    app.post("/jobs")(in_fastapi if framework == "fastapi" else lambda: {"id": jobs.offer(backlog).id})
    protect(app, Gate(4, routes=["POST /jobs"]), metrics_path="/metrics", status_code=status)
    client = TestClient(app) if framework == "fastapi" else app.test_client()

    assert client.post("/jobs").status_code == 200
    response = client.post("/jobs")
    assert response.status_code == status
    assert 1 <= int(response.headers["retry-after"]) <= 60
    assert '"reason": "queue_full"' in response.text

    if framework == "flask":
        monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    assert scraped(backlog, lambda: client.get("/metrics").text).items() >= {"depth": 1, "queue_full": 1}.items()


def test_promtool_accepts_the_metrics(url):
    backlog = RQJobs(url).backlog(max_depth=1)
    text = until(lambda: samples(text := metrics.scrape().decode(), backlog.name)["up"] and text)
    result = subprocess.run([require("promtool"), "check", "metrics"], input=text, text=True, capture_output=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_generic_backlogs_share_counts_and_a_clock_through_redis(url, monkeypatch):
    producer, worker = (Backlog(int, max_depth=1, name="any", redis=redis.Redis.from_url(url)) for _ in range(2))
    with wrong_clock(monkeypatch, -3600):
        deadline_at = producer.admit(deadline=600)
    assert 400 < worker.start(deadline_at).remaining() <= 600
    assert refused(lambda: producer.admit(deadline=0)) == ["expired"]
    assert scraped(worker)["expired"] == 1


@BOTH
def test_a_scrape_outlives_a_frozen_and_a_dead_redis(library):
    with redis_server() as server:
        jobs = library(url_of(server))
        backlog = jobs.backlog(max_depth=1)
        scraped(backlog)
        server.process.send_signal(signal.SIGSTOP)
        assert samples(metrics.scrape().decode()) == {"up": 0}
        server.process.send_signal(signal.SIGCONT)
        assert scraped(backlog)["depth"] == 0
    assert samples(metrics.scrape().decode()) == {"up": 0}
    with pytest.raises(redis.ConnectionError):
        jobs.offer(backlog)


@pytest.mark.parametrize(("library", "kind"), [(RQJobs, "SimpleWorker"), (CeleryJobs, "solo")])
def test_jobs_that_the_first_release_queued_keep_their_deadlines(library, kind, url):
    """One had a deadline of 28 years, and the other of a second."""
    stored, jobs = json.loads(Path(__file__).with_name("stored_by_0_1_0.json").read_text()), library(url)
    if library is RQJobs:
        for job_id, fields in stored["rq"].items():
            jobs.redis.hset(f"rq:job:{job_id}", mapping={name: b64decode(value) for name, value in fields.items()})
            jobs.queue.push_job_id(job_id)
        timed, expired = jobs.queue.jobs
    else:
        jobs.redis.lpush(jobs.name, *map(json.dumps, stored["celery"]))
        timed, expired = (jobs.app.AsyncResult(message["headers"]["id"]) for message in stored["celery"])
    with jobs.worker(kind):
        assert jobs.outcome(timed) > 0
        assert jobs.outcome(expired) == "dropped"
    assert jobs.ran() == ["timed"]
