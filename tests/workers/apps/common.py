"""The gate, and what a test can ask of a worker without passing it."""

import ctypes
import json
import logging
import os
import signal

from .setup import SETUP, is_released, make_gate, note

logging.basicConfig(format="%(process)d %(levelname)s %(name)s %(message)s")
logging.getLogger("tidegate").setLevel(logging.DEBUG)
gate = make_gate()
_arrived = {}

if SETUP.get("use_at_import"):
    with gate.slot():
        gate.snapshot()
if SETUP.get("use_in_thread"):
    import threading

    _thread = threading.Thread(target=gate.snapshot)
    _thread.start()
    _thread.join()
if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
    from prometheus_client import Counter

    Counter("app_boots", "Workers that have loaded the app.").inc()


def intercept(path, query):
    """The status and body for a request that does not go on to the gate, or None."""
    if "worker" in query:
        # The kernel picks the worker, so a test sends copies of a request until the right one has taken one.
        if int(query["worker"]) != os.getpid() or _arrived.setdefault(query["name"], query) is not query:
            _make_way()
            return 421, b""
        note("arrive", f"{query['name']}/{query['copy']}")
    if path.startswith("/control/"):
        answer = _CONTROLS[path.removeprefix("/control/")]()
        return 200, answer if isinstance(answer, bytes) else json.dumps(answer).encode()
    return None


def block_until_released(name):
    """Stop this thread, with its event loop or its greenlets."""
    while not is_released(name):
        ctypes.CDLL(None).usleep(5000)


def fork(name):
    """Leave a child that lives until it is released. The one called `user` takes a slot of its own."""
    if os.fork() == 0:
        try:
            note("forked", name)
            if name == "user":
                import threading

                # A thread of its own, because a plain `with` does not wait on an event loop.
                thread = threading.Thread(target=_run_in_child)
                thread.start()
                thread.join()
            block_until_released(name)
        finally:
            os._exit(0)


def _run_in_child():
    with gate.slot():
        note("start", "child")
        note("end", "child")


def _make_way():
    # With the GIL held, so that another worker accepts the next connection.
    ctypes.PyDLL(None).usleep(2000)


def _pid():
    _make_way()
    return os.getpid()


def _state():
    snapshot, scheduler = gate.snapshot(), gate._engine.scheduler
    return {
        **{name: getattr(snapshot, name) for name in ("scope", "store_up", "running", "waiting")},
        "text": repr(snapshot),
        # What this worker knows of all who share the store. A snapshot covers only its own server.
        "all_running": scheduler.pool.held,
        "all_waiting": scheduler.pool.waiting,
        "limit": scheduler.pool.limit,
        "workers": scheduler.peers.workers,
    }


def _block():
    note("blocked", "loop")
    block_until_released("loop")


def _stop_with_the_lock():
    store = gate._engine.store
    while True:
        with store.transaction:
            if store._locked:
                note("stopping", "lock")
                os.kill(os.getpid(), signal.SIGSTOP)
                return


def _own_registry():
    from prometheus_client import CollectorRegistry, generate_latest
    from prometheus_client.multiprocess import MultiProcessCollector

    from tidegate.metrics import GateCollector

    registry = CollectorRegistry()
    MultiProcessCollector(registry)
    registry.register(GateCollector())
    return generate_latest(registry)


_CONTROLS = {"pid": _pid, "state": _state, "block": _block, "stop": _stop_with_the_lock, "registry": _own_registry}
