"""The other workers. Their rows are added into the pool's counts, so the rest of the policy sees one queue."""

from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from math import inf
from typing import Any, NamedTuple

from . import order, queues
from .flows import ClassState, Flow, Request
from .plans import Page, Plan, Transcript
from .pool import Pool
from .rows import MOST_FLOWS, SURPLUS, Entry, read_entry, read_row

# A free slot is kept for another worker's waiter for this long, in which a busy worker wakes, and some round trips:
# it must hear of the slot, finish the commands that it has under way, charge a rate, and write.
KEEP_SLOT_FOR = 0.1
_ROUND_TRIPS = 5

Worker = Hashable
# Lower is better: not below the class's reserve, the class's rank, and the place in the class.
_Rank = tuple[bool, int, order.Key]


class Elsewhere(NamedTuple):
    """A waiter in another worker, which alone can shed it."""

    worker: Worker


class Peers:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.workers = 1
        self.held = 0
        self.waiting = 0
        # Workers that have something to do: a slot to take, or a waiter to give up.
        self.to_wake: set[Worker] = set()
        self.has_news = False  # the queue has grown elsewhere, or runs were timed there, since we last trimmed ours
        self._rows: dict[Worker, dict[object, tuple[Flow | None, Entry]]] = {}  # by the fields as they came
        self.plans: dict[Worker, Transcript] = {}
        self._unresponsive: set[Worker] = set()
        self._yielding_since = inf
        # Seconds to the store and back, as this worker and each of the others have measured them.
        self.round_trip = 0.0
        self.round_trips: dict[Worker, float] = {}

    def absorb(self, worker: Worker, row: object, now: float, shift: float = 0.0) -> None:
        """Take in a worker's row. Adding `shift` to its instants puts them on our clock. A bad row raises."""
        try:
            responsive, entries, plans, quotas = read_row(row)
            self._replace(worker, entries, shift)
            if plans.number and worker not in self.plans:
                self.plans[worker] = Transcript(partial(_count_plan, self._pool))
            if worker in self.plans:
                self.plans[worker].follow(plans)
            for ledger in self._pool.demand.ledgers if self._pool.demand else ():
                ledger.hear(worker, quotas.get(ledger.name, ()), shift, now)
        except (TypeError, OverflowError):
            raise ValueError("not a row") from None
        (self._unresponsive.discard if responsive else self._unresponsive.add)(worker)

    def forget(self, worker: Worker) -> None:
        self._replace(worker, set(), 0.0)
        if transcript := self.plans.pop(worker, None):
            transcript.follow(Page())
        for ledger in self._pool.demand.ledgers if self._pool.demand else ():
            ledger.forget(worker)
        del self._rows[worker]
        self._unresponsive.discard(worker)
        self.round_trips.pop(worker, None)
        self.workers = 1 + len(self._rows)

    def forget_all(self) -> None:
        for worker in list(self._rows):
            self.forget(worker)

    def keep_slot_for(self, workers: Iterable[Worker] = ()) -> float:
        """The seconds that a hand-over to one of these workers may take, or without any, to a waiter of our own."""
        farthest = max((self.round_trips.get(worker, 0.0) for worker in workers), default=0.0)
        return KEEP_SLOT_FOR + _ROUND_TRIPS * (self.round_trip + farthest)

    def let_pass(self, request: Request, now: float) -> bool:
        """Whether `request` may take a free slot, or must leave it to better waiters elsewhere."""
        favour = order.favour_among(request.route.request_class.backlogged_routes)
        own = self._rank(request.flow, request.is_retry, request.arrived, favour)
        ahead = [
            (worker, _starts_before(request, flow, entry))
            for other, worker, flow, entry in self._ranks_elsewhere()
            if other < own
        ]
        if sum(waiting for _, waiting in ahead) < self._pool.room(request.route.request_class):
            return True
        if not self._pool.last_start < self._yielding_since <= now:
            self._yielding_since = now
        elif now - self._yielding_since > self.keep_slot_for(worker for worker, _ in ahead):
            # They count again when they next write their rows.
            self._unresponsive.update(worker for worker, _ in ahead)
            return True
        return False

    def offer(self) -> None:
        """Wake the worker whose waiter is next for a free slot."""
        best = min(self._ranks_elsewhere(), key=lambda each: each[0], default=None)
        if best:
            self.to_wake.add(best[1])

    def have_waiters(self, request_class: ClassState | None = None) -> bool:
        """Whether a worker that could use a slot waits for one."""
        return any(
            flow.owner.room() > 0 and request_class in (None, flow.route.request_class)
            for _, flow, _ in self._queues(responsive=True)
        )

    def arrived_before(self, waiter: Request) -> int:
        """About how many of its flow's waiters in other workers are older."""
        queues = self._queues(responsive=False)
        return sum(_older_than(waiter, entry) for _, flow, entry in queues if flow is waiter.flow)

    def last_waiter(
        self, request_class: ClassState, arrival: Request | None = None, *, here: bool = False, agreed: bool = False
    ) -> Request | Elsewhere | None:
        """The class's waiter that is the first to be shed, which may be an `arrival` that has not queued yet.

        `here` leaves other workers' waiters out. With `agreed`, every worker gives the same answer.
        """
        agreed = agreed and self.waiting > 0
        routes, own = request_class.backlogged_routes, request_class.queued_flows
        if arrival and routes and arrival.route not in routes:
            routes = {**routes, arrival.route: None}
        favour = order.favour_among(routes)
        places: list[tuple[Flow, bool, float, Request | Elsewhere | None]] = [
            (flow, *flow.last_place(), flow.tail())
            # Beyond what a row names, the others know only the last of each route.
            for flow in (own if agreed and len(own) <= MOST_FLOWS else queues.last_flows(request_class))
        ]
        if self.waiting and not here:
            places += [
                (flow, entry.retries > 0, entry.tail_arrived, Elsewhere(worker))
                for worker, flow, entry in self._queues(responsive=False)
                # A sum of many flows is no long flow.
                if flow.route.request_class is request_class and flow.tenant != SURPLUS
            ]
        last, last_key = None, None
        for flow, is_retry, arrived, waiter in places:
            arriving = arrival is not None and arrival.flow.owner is flow.owner
            key = order.to_shed(flow, is_retry, arrived, favour, agreed, arriving)
            if last_key is None or key < last_key:
                last, last_key = waiter, key
        if arrival:
            key = order.to_shed(arrival.flow, arrival.is_retry, inf, favour, agreed, arriving=True)
            if last_key is None or key < last_key:
                return arrival
        return last

    def _queues(self, responsive: bool) -> Iterator[tuple[Worker, Flow, Entry]]:
        for worker, row in self._rows.items():
            if not (responsive and worker in self._unresponsive):
                for flow, entry in row.values():
                    if flow and entry.waiting:
                        yield worker, flow, entry

    def _ranks_elsewhere(self) -> Iterator[tuple[_Rank, Worker, Flow, Entry]]:
        """Of each flow that could start in another worker, its rank first."""
        favours = {each: order.favour_among(each.backlogged_routes) for each in self._pool.classes}
        for worker, flow, entry in self._queues(responsive=True):
            request_class = flow.route.request_class
            if self._pool.room(request_class) > 0 and flow.owner.room() > 0:
                rank = self._rank(flow, entry.head_is_retry, entry.head_arrived, favours[request_class])
                yield rank, worker, flow, entry

    def _rank(self, flow: Flow, is_retry: bool, arrived: float, favour: order.Favour) -> _Rank:
        request_class = flow.route.request_class
        unreserved = request_class.held >= self._pool.reserves.get(request_class, 0)
        return unreserved, request_class.rank, order.to_start(flow, is_retry, arrived, favour)

    def _replace(self, worker: Worker, entries: set[tuple[Any, ...]], shift: float) -> None:
        row, waiting = self._rows.setdefault(worker, {}), self.waiting
        self.workers = 1 + len(self._rows)
        new = [(fields, read_entry(fields)) for fields in entries if fields not in row or row[fields][0] is None]
        # An entry of an unknown class is read again, because `configure` may have added that class.
        gone = [row.pop(fields) for fields in row.keys() - entries] + [row.pop(each) for each, _ in new if each in row]
        # Add before subtracting, so that a flow that stays busy never looks idle.
        for fields, entry in new:
            flow = self._flow(entry := entry.shifted(shift) if shift else entry)
            row[fields] = flow, entry
            self._count(flow, entry, 1)
        for flow, entry in gone:
            self._count(flow, entry, -1)
        self.has_news |= self.waiting > waiting

    def _flow(self, entry: Entry) -> Flow | None:
        """Slots of a class that we do not know count against the limit. Its waiters have no rank here."""
        pool = self._pool
        request_class = pool.classes_by_name.get(entry.class_name)
        if request_class is None:
            return None
        route = request_class.route(entry.route)
        flow = route.flows.get(entry.tenant) or pool.open_flow(route, entry.tenant)
        if entry.served_at > flow.owner.served_at + 1e-4:
            flow.owner.served_at = entry.served_at
            flow.owner.recent_sheds //= 2
            request_class.burst.note_start(entry.served_at, request_class.cap, route.distribution().capped_mean)
            pool.last_start = max(pool.last_start, entry.served_at)
            # The slot that we left free may have been taken before we did so, with the news still on its way.
            self._yielding_since = inf
        return flow

    def _count(self, flow: Flow | None, entry: Entry, sign: int) -> None:
        self.held += sign * entry.held
        if flow is None:
            self._pool.held += sign * entry.held
        else:
            self.waiting += sign * entry.waiting
            self._pool.count_elsewhere(flow, sign * entry.held, sign * entry.waiting, sign * entry.retries)


def _count_plan(pool: Pool, plan: Plan, sign: int) -> bool:
    request_class = pool.classes_by_name.get(plan.class_name)
    if request_class is None:
        return False
    tenant = request_class.tenants.get(plan.tenant) or pool.open_flow(request_class.any_route, plan.tenant).owner
    tenant.reported += sign * plan.held
    if sign > 0:
        tenant.virtual_time = max(tenant.virtual_time, plan.virtual_time)
        request_class.virtual_time = max(request_class.virtual_time, plan.virtual_time - 1 / plan.weight)
        request_class.counts_starts |= plan.virtual_time > 0
        # Our own requests may have a newer plan.
        if not tenant.queued_flows and tenant.held == tenant.held_elsewhere:
            pool.set_share(request_class, tenant, plan.weight, plan.cap or inf)
    queues.reorder(tenant)
    return True


def _starts_before(request: Request, flow: Flow, entry: Entry) -> float:
    """How many waiters of a better flow go before `request`. If all did, a round trip would start only one."""
    own, other = request.flow.owner, flow.owner
    most = min(entry.waiting, other.room())
    if flow.route is not request.route or request.is_retry:
        return most
    if other is own:
        return min(most, max(1, _older_than(request, entry)))
    return min(most, max(1, (own.held + 1) * other.weight / own.weight - other.held))


def _older_than(waiter: Request, entry: Entry) -> int:
    """A row tells only of the first and the last, so the others are taken to have come at an even pace."""
    if entry.head_arrived >= waiter.arrived:
        return 0
    span = max(entry.tail_arrived, waiter.arrived) - entry.head_arrived
    return 1 + int((entry.waiting - 1) * ((waiter.arrived - entry.head_arrived) / span))
