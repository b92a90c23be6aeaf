"""RQ and Celery behind one face, with the jobs that their real workers import."""

import os
import sys
import time
from contextlib import contextmanager
from datetime import timedelta

import redis
import rq
from celery import Celery, Task
from rq.results import Result

from tests.support.servers import launch, until
from tidegate import DeadlineExceeded, current_ticket
from tidegate.integrations.celery import CeleryBacklog, DeadlineTask
from tidegate.integrations.rq import RQBacklog

URL = "TIDEGATE_TEST_JOBS_URL"


def work(label, payload=""):
    """Note the run in Redis, and give the time left."""
    with redis.Redis.from_url(os.environ[URL]) as client:
        client.rpush("ran", label)
    return current_ticket().remaining()


async def work_async(label):
    return work(label)


class Agent:
    def run(self, label):
        return work(label)


def work_on_second_try(label):
    if rq.get_current_job().retries_left:
        raise ConnectionError
    return work(label)


def note_success(job, connection, result):
    connection.set("succeeded", job.args[0])


def celery_app(url, **transport_options):
    app = Celery(broker=url, backend=url, task_cls=DeadlineTask, set_as_current=False)
    app.conf.broker_transport_options = transport_options
    app.task(name="work", shared=False)(work)
    app.task(name="plain_work", base=Task, shared=False)(work)

    # It keeps no result, because Celery can write the first try's RETRY over the second's SUCCESS.
    @app.task(name="second_try", bind=True, shared=False, ignore_result=True)
    def second_try(self):
        if not self.request.retries:
            raise self.retry(countdown=0)
        with redis.Redis.from_url(url) as client:
            client.set("left", current_ticket().remaining())

    return app


def __getattr__(name):
    if name == "app":  # for `celery -A`
        return celery_app(os.environ[URL])
    raise AttributeError(name)


class Jobs:
    def __init__(self, url, name="jobs"):
        self.url, self.name, self.redis = url, name, redis.Redis.from_url(url)

    def ran(self):
        return [each.decode() for each in self.redis.lrange("ran", 0, -1)]

    @contextmanager
    def worker(self, kind):
        command = [sys.executable, "-m", *self.worker_command(kind)]
        with launch(kind, lambda *_: command, env={URL: self.url}, ready=lambda _: True) as self._worker:
            yield

    def outcome(self, job):
        """The job's return value, or the name of its exception."""
        return until(lambda: self.finished(job), explain=self._worker.log)[0]


class RQJobs(Jobs):
    def __init__(self, url, name="jobs"):
        super().__init__(url, name)
        self.queue = rq.Queue(name, connection=self.redis)

    def backlog(self, **options):
        return RQBacklog(self.queue, **options)

    def offer(self, backlog, *args, deadline=..., method="enqueue", **options):
        return getattr(backlog, method)(work, *args or ["job"], job_deadline=deadline, **options)

    def bypass(self, *args):
        return self.queue.enqueue(work, *args or ["job"])

    def depth(self):
        return self.queue.count

    def take(self):
        self.queue.pop_job_id()

    def worker_command(self, kind):
        return ["rq.cli", "worker", self.name, "--url", self.url, "-w", f"rq.{kind}"]

    def finished(self, job):
        if result := job.latest_result():
            if result.type == Result.Type.SUCCESSFUL:
                return [result.return_value]
            return ["dropped" if "DeadlineExceeded: the job was dropped" in result.exc_string else result.exc_string]


class CeleryJobs(Jobs):
    def __init__(self, url, name="jobs", **transport_options):
        super().__init__(url, name)
        self.app = celery_app(url, **transport_options)
        self.task = self.app.tasks["work"]

    def backlog(self, **options):
        return CeleryBacklog(self.app, self.name, **options)

    def offer(self, backlog, *args, method="enqueue", ignore_result=True, **options):
        # Otherwise Celery subscribes to each result, and Redis's memory shows that.
        return getattr(backlog, method)(self.task.s(*args or ["job"]), ignore_result=ignore_result, **options)

    def bypass(self, *args):
        return self.task.apply_async(args or ["job"], queue=self.name, ignore_result=True)

    def depth(self):
        return self.redis.llen(self.name)

    def take(self):
        self.redis.rpop(self.name)

    def worker_command(self, kind):
        quick = ["--without-mingle", "--without-gossip", "--without-heartbeat"]
        return ["celery", "-A", f"{__name__}:app", "worker", "-Q", self.name, "-P", kind, "-c", "2", *quick]

    def finished(self, job):
        meta = self.app.backend.get_task_meta(job.id)
        if meta["status"] in ("SUCCESS", "FAILURE"):
            return ["dropped" if isinstance(meta["result"], DeadlineExceeded) else meta["result"]]


@contextmanager
def wrong_clock(monkeypatch, seconds):
    """This process's wall clock is off, as far as tidegate and RQ's timestamps go."""
    real_time, real_now = time.time, rq.queue.now
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: real_time() + seconds)
        patch.setattr(rq.queue, "now", lambda: real_now() + timedelta(seconds=seconds))
        yield
