"""Who stands in front of the service. Settings are in agent time and for 16 workers; depths scale with the pool."""

import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tests.support.programs import require
from tests.support.redis_server import redis_server, url_of
from tests.support.servers import launch

from ..proxy_model import BACKGROUND_PRIORITY, CONNECTIONS_PER_PRIORITY, RETRY_PRIORITY, TUNINGS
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
        config = (_HAPROXY + (_RULES_PER_FLOW if tuning.per_flow else _RULES_FOR_ALL)).format(
            port=address[1],
            service_port=service.port,
            workers=stage.workload.workers,
            timeout=max(1, round(tuning.timeout / stage.speed * 1000)),
            depth=_scaled(tuning.depth, stage),
            background_depth=_scaled(tuning.background_depth, stage),
            connections_per_priority=CONNECTIONS_PER_PRIORITY,
            retry_priority=RETRY_PRIORITY,
            background_priority=BACKGROUND_PRIORITY,
        )
        (directory / "haproxy.cfg").write_text(config)
        return [require("haproxy"), "-db", "-f", directory / "haproxy.cfg"]

    return stage.enter_context(launch("haproxy", command))


def envoy(stage, depth):
    service = stage.serve()

    def command(address, directory):
        config = _envoy_config(address[1], service.port, stage.workload.workers, _scaled(depth, stage))
        (directory / "envoy.json").write_text(json.dumps(config))
        options = ["--disable-hot-restart", "--concurrency", 1, "--log-level", "error"]
        return [require("envoy"), "--config-path", directory / "envoy.json", *options]

    return stage.enter_context(launch("envoy", command))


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


HAPROXY_TUNINGS = {
    f"haproxy-{name}": Contender(f"HAProxy {name}", partial(haproxy, tuning=tuning), needs=("haproxy",))
    for name, tuning in TUNINGS.items()
}
# The semaphore's timeout and uvicorn's depth are those that put most tasks on time over the standard workloads.
PEERS = {
    "no-limit": Contender("no limit", no_limit),
    "semaphore": Contender("semaphore", partial(semaphore, timeout=5)),
    # Idle connections would count against uvicorn's limit.
    "uvicorn": Contender("uvicorn limit", partial(uvicorn_limit, depth=8), keep_alive=False),
    "envoy": Contender("Envoy", partial(envoy, depth=16), needs=("envoy",)),
    **HAPROXY_TUNINGS,
}
CONTENDERS = {
    **PEERS,
    "tidegate": Contender("tidegate", tidegate),
    "host": Contender("4 workers, host", partial(tidegate, processes=4)),
    "redis": Contender("4 workers, Redis", partial(tidegate_on_redis, processes=4), needs=("redis-server",)),
    "cheap-mode": Contender("tidegate, cheap mode", partial(tidegate, degraded_work=0.25)),
}
PEERS_AND_GATE = (*PEERS, "tidegate")


def _scaled(depth, stage):
    return -(-depth * stage.workload.workers // WORKERS)


def _envoy_config(port, service_port, connections, pending_requests):
    """Envoy opens no admin port unless its configuration asks for one."""

    def loopback(port):
        return {"socket_address": {"address": "127.0.0.1", "port_value": port}}

    def extension(name, type_name, **settings):
        type_url = f"type.googleapis.com/envoy.extensions.filters.{name}.v3.{type_name}"
        return {"name": f"envoy.filters.{name}", "typed_config": {"@type": type_url, **settings}}

    # As behind the other peers, only the caller's deadline ends a run.
    route = {"match": {"prefix": "/"}, "route": {"cluster": "service", "timeout": "0s"}}
    proxy = extension(
        "network.http_connection_manager",
        "HttpConnectionManager",
        stat_prefix="agent",
        route_config={"virtual_hosts": [{"name": "agent", "domains": ["*"], "routes": [route]}]},
        http_filters=[extension("http.router", "Router")],
    )
    listener = {"address": loopback(port), "enable_reuse_port": False, "filter_chains": [{"filters": [proxy]}]}
    endpoint = {"endpoint": {"address": loopback(service_port)}}
    cluster = {
        "name": "service",
        "load_assignment": {"cluster_name": "service", "endpoints": [{"lb_endpoints": [endpoint]}]},
        "circuit_breakers": {
            "thresholds": [{"max_connections": connections, "max_pending_requests": pending_requests}]
        },
    }
    return {"static_resources": {"listeners": [listener], "clusters": [cluster]}}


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
    server service 127.0.0.1:{service_port} maxconn {workers}
"""
_RULES_FOR_ALL = """
    http-request return status 503 if {{ queue(agent) ge {depth} }}
    http-request return status 503 if background {{ queue(agent) ge {background_depth} }}
    http-request set-priority-class int({retry_priority}) if retry
    http-request set-priority-class int({background_priority}) if background
"""
_RULES_PER_FLOW = """
    stick-table type string len 64 size 10k expire 1m store conn_cur
    http-request set-header x-flow %[req.hdr(x-tenant)]%[path]
    http-request track-sc0 req.hdr(x-flow)
    http-request return status 429 if background {{ queue(agent) ge {background_depth} }}
    http-request return status 429 if {{ sc_conn_cur(0) gt {depth} }}
    http-request set-priority-class sc_conn_cur(0),div({connections_per_priority})
    http-request set-priority-class sc_conn_cur(0),div({connections_per_priority}),add({retry_priority}) if retry
    http-request set-priority-class int({background_priority}) if background
"""
