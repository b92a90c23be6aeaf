"""Who stands in front of the service. Settings are in agent time and for 16 workers; depths scale with the pool."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tests.support.programs import require
from tests.support.redis_server import redis_server, url_of
from tests.support.servers import launch

from ..proxy_model import TUNINGS
from ..workloads import MAX_WAITS, STANDARD, VARIED, WORKERS
from .callers import path_of


class Contender(NamedTuple):
    label: str
    start: Callable  # given a Stage, returns the server that callers talk to
    needs: tuple = ()  # programs, looked for before anything starts
    keep_alive: bool = True


def no_limit(stage):
    return stage.serve()


def semaphore(stage, timeout):
    return stage.serve(semaphore={"slots": stage.workload.workers, "timeout": timeout / stage.speed})


def uvicorn_limit(stage, depth):
    # uvicorn counts the connection that it is judging.
    return stage.serve(args=["--limit-concurrency", stage.workload.workers + _scaled(depth, stage) + 1])


def haproxy(stage, tuning):
    service = stage.serve()

    def command(address, directory):
        config = _HAPROXY.format(
            port=address[1],
            service_port=service.port,
            workers=stage.workload.workers,
            timeout=max(1, round(tuning.timeout / stage.speed * 1000)),
            depth=_scaled(tuning.depth, stage),
            background_depth=_scaled(tuning.background_depth, stage),
        )
        (directory / "haproxy.cfg").write_text(config)
        return [require("haproxy"), "-db", "-f", directory / "haproxy.cfg"]

    return stage.enter_context(launch("haproxy", command))


def tidegate(stage, *, processes=1, degraded_work=None, **gate_options):
    """`degraded_work` is the share of its work that a degraded run does. Without it the handler ignores the hint."""
    streams = [each for workload in (*STANDARD.values(), *VARIED.values(), stage.workload) for each in workload.streams]
    classes = [
        {
            "name": name,
            "max_wait": max_wait / stage.speed,
            "routes": sorted({f"POST {path_of(each)}" for each in streams if each.class_name == name}),
        }
        for name, max_wait in MAX_WAITS.items()
    ]
    gate = {"speed": stage.speed, "concurrency": stage.workload.workers, "classes": classes, **gate_options}
    return stage.serve(processes=processes, gate=gate, degraded_work=degraded_work)


def tidegate_on_redis(stage, **options):
    return tidegate(stage, store=url_of(stage.enter_context(redis_server())), **options)


# The semaphore's timeout and uvicorn's depth are those that put most tasks on time over the standard workloads.
CONTENDERS = {
    "no-limit": Contender("no limit", no_limit),
    "semaphore": Contender("semaphore", partial(semaphore, timeout=5)),
    # Idle connections would count against uvicorn's limit.
    "uvicorn": Contender("uvicorn limit", partial(uvicorn_limit, depth=8), keep_alive=False),
    "haproxy-patient": Contender("HAProxy patient", partial(haproxy, tuning=TUNINGS["patient"]), needs=("haproxy",)),
    "haproxy-short": Contender("HAProxy short", partial(haproxy, tuning=TUNINGS["short"]), needs=("haproxy",)),
    "tidegate": Contender("tidegate", tidegate),
    "host": Contender("4 workers, host", partial(tidegate, processes=4)),
    "redis": Contender("4 workers, Redis", partial(tidegate_on_redis, processes=4), needs=("redis-server",)),
    "cheap-mode": Contender("tidegate, cheap mode", partial(tidegate, degraded_work=0.25)),
}
PEERS_AND_GATE = tuple(CONTENDERS)[:6]


def _scaled(depth, stage):
    return -(-depth * stage.workload.workers // WORKERS)


_HAPROXY = """
global
    nbthread 1
    maxconn 2000
defaults
    mode http
    option abortonclose
    timeout queue {timeout}ms
    timeout connect 5s
    timeout client 1d
    timeout server 1d
listen agent
    bind 127.0.0.1:{port}
    http-reuse always
    acl background path_beg /background/
    acl retry req.hdr_val(x-envoy-attempt-count) gt 1
    http-request return status 503 if {{ queue(agent) ge {depth} }}
    http-request return status 503 if background {{ queue(agent) ge {background_depth} }}
    http-request set-priority-class int(1) if retry
    http-request set-priority-class int(2) if background
    server service 127.0.0.1:{service_port} maxconn {workers}
"""
