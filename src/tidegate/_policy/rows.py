"""A worker's row: all that the others need to know about its slots and waiters, as plain data.

Its flows are always written whole, so they cannot drift. It names its classes, so workers with different settings can
mix. Instants are on the writer's clock.
"""

import json
from collections.abc import Iterable
from itertools import chain
from math import isfinite
from typing import Any, Final, NamedTuple

from . import queues
from .flows import Flow
from .plans import Journal, Page
from .pool import Pool

FORMAT: Final = 1
# A row names this many flows, and sums up the rest.
MOST_FLOWS: Final = 32
# The tenant of the entry that sums up a class's unnamed flows.
SURPLUS: Final = "\0surplus"
# The class of a last entry whose route is a line of quotas and a page of plans. Release 0.1.0 skips it as unknown.
PLANS: Final = "\0plans"

# The format, whether the worker can start its waiters, and an `Entry` for each flow.
Row = tuple[int, bool, list[tuple[Any, ...]]]
IDLE_ROW: Final[Row] = (FORMAT, True, [])


class Entry(NamedTuple):
    class_name: str
    route: str
    tenant: str | None
    held: int
    served_at: float
    # Format 1 has two figures here, which are written as 0 and not read.
    unused_1: float
    unused_2: float
    waiting: int = 0
    retries: int = 0
    head_is_retry: bool = False
    head_arrived: float = 0.0
    tail_arrived: float = 0.0

    def shifted(self, seconds: float) -> "Entry":
        head, tail = self.head_arrived + seconds, self.tail_arrived + seconds
        return self._replace(served_at=self.served_at + seconds, head_arrived=head, tail_arrived=tail)


class Heard(NamedTuple):
    """A row, with its parts still unchecked, because most of them are as they were in the last."""

    responsive: bool
    entries: set[tuple[Any, ...]]
    plans: Page
    quotas: dict[str, Any]


def write_row(pool: Pool, responsive: bool, most_flows: int, now: float, *, with_plans: bool = True) -> Row:
    flows: Iterable[Flow] = pool.holding
    if pool.waiting:
        # The flows at both ends of each queue come first, so that they are never among the surplus.
        classes = [request_class for request_class in pool.classes if request_class.waiters]
        ends = [flow for each in classes for flow in (queues.next_flow(each), *queues.last_flows(each)) if flow]
        flows = chain(ends, pool.holding, *(request_class.queued_flows for request_class in classes))
    named: dict[Flow, tuple[Any, ...]] = {}
    surplus = []
    for flow in flows:
        is_queued = flow in flow.route.request_class.queued_flows
        if (flow.holders or is_queued) and flow not in named:  # else it is only other workers'
            if len(named) == most_flows:
                surplus = _surplus(pool, named)
                break
            route = flow.route
            entry = (
                route.request_class.name,
                route.name,
                flow.tenant,
                len(flow.holders),
                flow.owner.served_at,
                0.0,
                0.0,
            )
            named[flow] = entry + _queue(flow) if is_queued else entry
    entries = [*named.values(), *surplus]
    if pool.counts_more_than_slots and with_plans:
        pool.journal = pool.journal or Journal(pool.holding)
        text = f"{json.dumps(pool.demand.publish(now) if pool.demand else {})}\n{pool.journal.write(named, now).text()}"
        entries.append((PLANS, text, None, 0, 0.0, 0.0, 0.0))
    return FORMAT, responsive, entries


def read_row(row: Any) -> Heard:
    """It raises for anything but a row of this format. So does `read_entry`."""
    version, responsive, entries = row
    if version != FORMAT:
        raise ValueError(f"format {version!r:.20}, where this worker reads {FORMAT}")
    entries, quotas, plans = [*map(tuple, entries)], "{}", Page()
    if entries and entries[-1][:1] == (PLANS,):
        quotas, page = str.split(Entry(*entries.pop()).route, "\n", 1)
        plans = Page.read(page)
    # `int` refuses NaN and the infinities.
    return Heard(bool(responsive), set(entries), plans, dict(json.loads(quotas, parse_constant=int)))


def read_entry(fields: tuple[Any, ...]) -> Entry:
    name, route, tenant, held, served_at, _, _, waiting, retries, _, head, tail = entry = Entry(*fields)
    if not (
        type(name) is type(route) is str
        and (tenant is None or type(tenant) is str)
        and type(held) is type(waiting) is type(retries) is int
        and 0 <= held < 2**31
        and 0 <= retries <= waiting < 2**31
        and isfinite(served_at + head + tail)
    ):
        raise ValueError("a figure is out of range")
    return entry


def _queue(flow: Flow) -> tuple[int, int, bool, float, float]:
    head, tail = flow.head(), flow.tail()
    assert head and tail
    firsts, retries = map(len, flow.queues)
    return firsts + retries, retries, head.is_retry, head.arrived, tail.arrived


def _surplus(pool: Pool, named: dict[Flow, tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    left = {each: [each.held - each.held_elsewhere, len(each.waiters)] for each in pool.classes}
    for flow, entry in named.items():
        counts = left[flow.route.request_class]
        counts[0] -= entry[3]
        counts[1] -= entry[7] if len(entry) > 7 else 0
    surplus: list[tuple[Any, ...]] = []
    for request_class, (held, waiting) in left.items():
        if held or waiting:
            newest = next(reversed(request_class.waiters), None)
            route = newest.route if newest else max(request_class.routes.values(), key=lambda each: each.held)
            arrived = newest.arrived if newest else 0.0
            surplus.append(
                (request_class.name, route.name, SURPLUS, held, 0.0, 0.0, 0.0, waiting, 0, False, arrived, arrived)
            )
    return surplus
