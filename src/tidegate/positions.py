"""Where one request stands, whichever worker it waits in.

A worker lists its requests, so that any other can find one and count who is ahead of it. A listing is searched and
never parsed, because it is out of date after a few questions. Its lines are:

    the worker's clock
    [class, route, tenant, is a retry], a record for the flow's turn, and one for each waiter, first in line first
    [class] and a record for each of its flows' turns, earliest first
    a record for each run that has an id

A record has a fixed width: a tab, which JSON never holds, an id's digest or blanks, and an instant. A flow's turn is
the instant since which it has waited for its next slot.
"""

import json
from bisect import bisect_left
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from .policy import order
from .policy.flows import Flow, Request
from .policy.lanes import Lane

if TYPE_CHECKING:
    from .engine import Engine

_RECORD = "\t%24s%20.6f"
_WIDTH = len(_RECORD % ("", 0))
_INSTANT_AT = _WIDTH - 20
# A worker's row tells about this many flows apart, and lumps the others together.
_FLOWS_IN_A_ROW = 32


class Position(NamedTuple):
    state: str  # "waiting", "running", or "unknown" before it has arrived and after it has been answered
    position: int | None = None  # from 1
    estimated_wait: float | None = None


class _Waiter(NamedTuple):
    class_name: str
    route: str
    tenant: str | None
    is_retry: bool
    arrived: float  # on our clock
    turn: float
    ahead: int  # in its own worker's queue


@dataclass
class _Counts:
    """Of one waiter, added up worker by worker."""

    place: int  # in its own flow, from 1
    rivals: int = 0  # the other flows of its class that have waiters
    earlier: int = 0  # those whose turn comes first
    lumped: bool = False  # the pool knows of fewer flows than there are


class _Listing:
    def __init__(self, text: bytes, made_at: float) -> None:
        self._text = text
        self._to_our_clock = made_at - float(text[: text.index(b"\n")])

    def find(self, wait_id: str) -> _Waiter | Position | None:
        text = self._text
        if (at := text.find(b"\t%24b" % wait_id.encode())) < 0:
            return None
        line = text.rindex(b"\n", 0, at) + 1
        first = text.index(b"\t", line)
        if first == line:
            return Position("running")
        class_name, route, tenant, is_retry = json.loads(text[line:first])
        ahead = (at - first) // _WIDTH - 1
        return _Waiter(class_name, route, tenant, is_retry, self._instant(at), self._instant(first), ahead)

    def queue(self, waiter: _Waiter, is_retry: bool) -> range:
        return self._records(_heading(waiter.class_name, waiter.route, waiter.tenant, is_retry))[1:]

    def turns(self, class_name: str) -> range:
        return self._records(_heading(class_name))

    def count_before(self, instant: float, records: range) -> int:
        return bisect_left(records, instant, key=self._instant)

    def _records(self, heading: str) -> range:
        """Where each record of that line starts."""
        if (at := self._text.find(heading.encode())) < 0:
            return range(0)
        return range(at + len(heading), self._text.index(b"\n", at + 1), _WIDTH)

    def _instant(self, record: int) -> float:
        return float(self._text[record + _INSTANT_AT : record + _WIDTH]) + self._to_our_clock


def list_requests(engine: "Engine", now: float) -> bytes:
    pool = engine.scheduler.pool
    # Admissions wait for this lock, so it is held only to copy.
    with engine.lock:
        running = [holder for flow in pool.holding for holder in flow.holders]
        turns = {lane: _turns(lane) for lane in pool.lanes}
        queues = [
            (turn, list(queue))
            for lane in pool.lanes
            for flow, turn in zip(lane.queued_flows, turns[lane], strict=True)
            for queue in flow.queues
            if queue
        ]
    parts = [repr(now)]
    for turn, queue in queues:
        head = queue[0]
        parts.append(_heading(head.route.lane.name, head.route.name, head.flow.tenant, head.is_retry))
        parts.append(_RECORD % ("", turn))
        for waiter in queue:
            parts.append(_RECORD % (getattr(waiter, "wait_id", None) or "", waiter.arrived))
    for lane, instants in turns.items():
        parts += [_heading(lane.name), *(_RECORD % ("", turn) for turn in sorted(instants))]
    parts.append("\n")
    parts += [_RECORD % (wait_id, 0) for holder in running if (wait_id := getattr(holder, "wait_id", None))]
    return "".join(parts).encode()


def find(engine: "Engine", wait_id: str) -> Position:
    engine.open()
    found = _find_here(engine, wait_id)
    if isinstance(found, Position):
        return found
    is_ours, others = found is not None, []
    for text, made_at in engine.store.notices.read_queues() if engine.store.notices else ():
        with suppress(ValueError, TypeError):  # the listing of another release
            listing = _Listing(text, made_at)
            is_its_own = found is None and (found := listing.find(wait_id)) is not None
            if isinstance(found, Position):
                return found
            others.append((listing, is_its_own))
    if not isinstance(found, _Waiter):
        return Position("unknown")

    counts = _Counts(place=1 + found.ahead)
    for listing, is_its_own in others:
        with suppress(ValueError):
            queues, turns = [listing.queue(found, False), listing.queue(found, True)], listing.turns(found.class_name)
            counts.place += len(queues[0]) if found.is_retry else 0
            counts.place += 0 if is_its_own else listing.count_before(found.arrived, queues[found.is_retry])
            counts.rivals += len(turns) - any(queues)
            counts.earlier += listing.count_before(found.turn, turns)
            counts.lumped |= len(turns) > _FLOWS_IN_A_ROW
    return _forecast(engine, found, counts, is_ours)


def _find_here(engine: "Engine", wait_id: str) -> _Waiter | Position | None:
    pool = engine.scheduler.pool
    with engine.lock:
        if _with_id(wait_id, (holder for flow in pool.holding for holder in flow.holders)):
            return Position("running")
        for lane in pool.lanes:
            # An ordered dictionary is far quicker to walk as a plain one.
            if own := _with_id(wait_id, dict.keys(lane.waiters)):
                flow = own.flow
                ahead, turn = list(flow.queues[own.is_retry]).index(own), _turn(flow)
                return _Waiter(lane.name, own.route.name, flow.tenant, own.is_retry, own.arrived, turn, ahead)
    return None


def _forecast(engine: "Engine", waiter: _Waiter, counts: _Counts, is_ours: bool) -> Position:
    """Add this worker's waiters to `counts`, and ask the policy what they come to."""
    with engine.turn:
        lane = engine.scheduler.pool.lanes_by_name.get(waiter.class_name)
        if lane is None:
            return Position("unknown")
        route = lane.route(waiter.route)
        flow = route.flows.get(waiter.tenant) or Flow(route, waiter.tenant)
        place, turns = counts.place, _turns(lane)
        if flow.queues:
            place += len(flow.queues[0]) if waiter.is_retry else 0
            if not is_ours:
                place += bisect_left(list(flow.queues[waiter.is_retry]), waiter.arrived, key=lambda each: each.arrived)
        forecast, now = engine.scheduler.triage.forecast, engine.clock()
        starts, wait = forecast.ahead(flow, place, now).starts, forecast.wait(flow, place, now)
        higher = sum(each.waiting for each in engine.scheduler.pool.ahead_of(lane))
        rivals, is_next = counts.rivals + len(turns) - any(flow.queues), place == 1 and not flow.held
    engine.wake()

    # The policy forecasts for a newcomer, which every other flow is ahead of. One that has waited has passed some.
    others = starts - place - higher
    if counts.lumped:
        others = max(others, rivals)
    if is_next and rivals and not waiter.is_retry:
        others *= min(1, (counts.earlier + bisect_left(sorted(turns), waiter.turn)) / rivals)
    position = place + higher + others
    return Position("waiting", round(position), wait * position / starts)


def _turns(lane: Lane) -> list[float]:
    return [_turn(flow) for flow in lane.queued_flows]


def _turn(flow: Flow) -> float:
    return order.waiting_since(flow, flow.first_place()[1])


def _with_id(wait_id: str, requests: Iterable[Request]) -> Request | None:
    for request in requests:
        if getattr(request, "wait_id", None) == wait_id:
            return request
    return None


@lru_cache(maxsize=4096)
def _heading(*names: str | bool | None) -> str:
    return "\n" + json.dumps(names)
