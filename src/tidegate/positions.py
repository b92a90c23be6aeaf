"""Where one request stands, whichever worker it waits in.

A worker lists its waiters' arrivals by flow, and the requests that have an id. Any worker can then count who is ahead.
"""

import json
from bisect import bisect_left
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from .gate_ticket import GateTicket
from .policy.flows import Flow, Request
from .policy.pool import Pool

if TYPE_CHECKING:
    from .engine import Engine


class Position(NamedTuple):
    state: str  # "waiting", "running", or "unknown" before it has arrived and after it has been answered
    position: int | None = None  # from 1
    estimated_wait: float | None = None


class _Listing(NamedTuple):
    """Instants are seconds before the listing was made."""

    flows: dict[str, tuple[list[float], list[float]]]  # first attempts and retries, oldest first
    ids: dict[str, tuple[str, bool, float] | None]  # the flow, whether it is a retry, and its arrival; None: running


def list_requests(pool: Pool, now: float) -> bytes:
    """Call with the lock held."""
    flows: dict[str, list[list[float]]] = {}
    ids: dict[str, object] = {}
    for flow in pool.holding:
        ids |= {wait_id: None for holder in flow.holders if (wait_id := _id_of(holder))}
    for lane in pool.lanes:
        for flow in lane.queued_flows:
            key = _key(flow)
            flows[key] = [[round(each.arrived - now, 6) for each in queue] for queue in flow.queues]
            for is_retry, queue in enumerate(flow.queues):
                for waiter, arrived in zip(queue, flows[key][is_retry], strict=True):
                    if wait_id := _id_of(waiter):
                        ids[wait_id] = key, is_retry, arrived
    return json.dumps([flows, ids], separators=(",", ":")).encode() if flows or ids else b""


def find(engine: "Engine", wait_id: str) -> Position:
    pool = engine.scheduler.pool
    engine.open()
    with engine.lock:
        running = [holder for flow in pool.holding for holder in flow.holders]
        waiting = [waiter for lane in pool.lanes for waiter in list(lane.waiters)]
    if any(_id_of(each) == wait_id for each in running):
        return Position("running")
    own = next((each for each in waiting if getattr(each, "wait_id", None) == wait_id), None)
    notices = engine.store.notices
    listings = [(_read(text), made_at) for text, made_at in notices.read_queues()] if notices else []
    if own:
        key, is_retry, arrived = _key(own.flow), own.is_retry, own.arrived
    else:
        listing, made_at = next((each for each in listings if wait_id in each[0].ids), (None, 0.0))
        if listing is None:
            return Position("unknown")
        if (found := listing.ids[wait_id]) is None:
            return Position("running")
        key, is_retry, arrived = found[0], found[1], found[2] + made_at

    place = 1
    for listing, made_at in listings:
        firsts, retries = listing.flows.get(key, ((), ()))
        place += len(firsts) * is_retry + bisect_left(retries if is_retry else firsts, arrived - made_at - 1e-7)
    class_name, route_name, tenant = json.loads(key)
    with engine.turn:
        lane = pool.lanes_by_name.get(class_name)
        if lane is None:
            return Position("unknown")
        route = lane.route(route_name)
        flow = route.flows.get(tenant) or Flow(route, tenant)
        if flow.queues:
            ahead = bisect_left(list(flow.queues[is_retry]), arrived, key=lambda waiter: waiter.arrived)
            place += len(flow.queues[0]) * is_retry + ahead
        forecast, now = engine.scheduler.triage.forecast, engine.clock()
        position = Position("waiting", round(forecast.ahead(flow, place, now)[0]), forecast.wait(flow, place, now))
    engine.wake()
    return position


def _id_of(request: Request) -> str | None:
    return request.wait_id if isinstance(request, GateTicket) else None


def _key(flow: Flow) -> str:
    return json.dumps([flow.route.lane.name, flow.route.name, flow.tenant])


@lru_cache(maxsize=64)
def _read(text: bytes) -> _Listing:
    try:
        parts: Any = json.loads(text)
        return _Listing(*map(dict, parts))
    except (ValueError, TypeError):
        return _Listing({}, {})
