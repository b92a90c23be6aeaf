"""The other workers. Their rows are added into the pool's counts, so the rest of the policy sees one queue."""

from collections.abc import Hashable, Iterator
from math import inf

from .flows import Flow, Request, Route
from .lanes import Claim, Lane, claim
from .pool import Pool
from .rows import SURPLUS, Entry, read_row
from .strain import MOST_STRAIN

# How long a free slot is kept for another worker's waiter.
TURN = 0.1

Worker = Hashable
# Lower is better: not below the class's reserve, the class's rank, the flow's claim, and the arrival.
_Claim = tuple[bool, int, Claim, float]


class Peers:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.workers = 1
        self.held = 0
        self.waiting = 0
        # Workers that have something to do: a slot to take, or a waiter to give up.
        self.to_wake: set[Worker] = set()
        self.queue_grew = False  # elsewhere, since we last looked for waiters that this has made hopeless
        self._rows: dict[Worker, list[tuple[Flow | None, Entry]]] = {}
        self._unresponsive: set[Worker] = set()
        self._yielding_since = inf

    def absorb(self, worker: Worker, row: object, shift: float = 0.0) -> None:
        """Take in a worker's row. Adding `shift` to its instants puts them on our clock. A bad row raises."""
        responsive, entries = read_row(row)
        if shift:
            entries = [entry.shifted(shift) for entry in entries]
        self._replace(worker, entries)
        (self._unresponsive.discard if responsive else self._unresponsive.add)(worker)

    def forget(self, worker: Worker) -> None:
        self._replace(worker, [])
        del self._rows[worker]
        self._unresponsive.discard(worker)
        self.workers = 1 + len(self._rows)

    def forget_all(self) -> None:
        for worker in list(self._rows):
            self.forget(worker)

    def let_pass(self, request: Request, now: float) -> bool:
        """Whether `request` may take a free slot, or must leave it to better waiters elsewhere."""
        own = self._claim(request.flow, request.is_retry, request.arrived, request.route.lane.routes_giving_way())
        ahead = [(worker, entry.waiting) for other, worker, entry in self._claims() if other < own]
        if sum(waiting for _, waiting in ahead) < self._pool.room(request.route.lane):
            return True
        if not self._pool.last_start < self._yielding_since <= now:
            self._yielding_since = now
        elif now - self._yielding_since > TURN:
            # They count again when they next write their rows.
            self._unresponsive.update(worker for worker, _ in ahead)
            return True
        return False

    def offer(self) -> None:
        """Wake the worker with the best claim to a free slot."""
        best = min(self._claims(), key=lambda each: each[0], default=None)
        if best:
            self.to_wake.add(best[1])

    def have_waiters(self) -> bool:
        """Whether a worker that could use a slot waits for one."""
        return any(True for _ in self._queues(responsive=True))

    def longest_flow(self, lane: Lane, *, here: bool = False) -> Flow | None:
        """The lane's longest flow. Ties go the same way in every worker. `here` limits it to our own waiters."""
        if not lane.waiting:
            return None
        if not self.waiting:
            return next(reversed(lane.longest_flows()))
        flows = lane.queued_flows if here else lane.longest_flows()
        # A sum of many flows is no long flow.
        named = [flow for flow in flows if flow.tenant != SURPLUS] or lane.queued_flows
        return max(named, key=lambda flow: (flow.waiting, self._last(flow)[0]), default=None)

    def last_waiter(self, flow: Flow) -> Request | None:
        """The flow's last waiter, unless it is another worker's."""
        return flow.tail() if not self.waiting or self._last(flow)[1] is None else None

    def wake_owner_of_last(self, flow: Flow) -> None:
        self.to_wake.add(self._last(flow)[1])

    def _last(self, flow: Flow) -> tuple[tuple[bool, float], Worker]:
        tail = flow.tail()
        last: tuple[tuple[bool, float], Worker] = ((tail.is_retry, tail.arrived) if tail else (False, -inf), None)
        for worker, other, entry in self._queues(responsive=False):
            if other is flow and (place := (entry.retries > 0, entry.tail_arrived)) > last[0]:
                last = place, worker
        return last

    def _queues(self, responsive: bool) -> Iterator[tuple[Worker, Flow, Entry]]:
        for worker, row in self._rows.items():
            if not (responsive and worker in self._unresponsive):
                for flow, entry in row:
                    if flow and entry.waiting:
                        yield worker, flow, entry

    def _claims(self) -> Iterator[tuple[_Claim, Worker, Entry]]:
        giving_way = {route for lane in self._pool.lanes for route in lane.routes_giving_way()}
        for worker, flow, entry in self._queues(responsive=True):
            if self._pool.room(flow.route.lane) > 0:
                yield self._claim(flow, entry.head_is_retry, entry.head_arrived, giving_way), worker, entry

    def _claim(self, flow: Flow, is_retry: bool, arrived: float, giving_way: set[Route]) -> _Claim:
        lane = flow.route.lane
        unreserved = lane.held >= self._pool.reserves.get(lane, 0)
        return unreserved, lane.rank, claim(flow.rank_with(is_retry, arrived), flow.route in giving_way), arrived

    def _replace(self, worker: Worker, entries: list[Entry]) -> None:
        row: list[tuple[Flow | None, Entry]] = []
        waiting = self.waiting
        # Add before subtracting, so that a flow that stays busy never looks idle.
        for entry in entries:
            flow = self._flow(entry)
            row.append((flow, entry))
            self._count(flow, entry, 1)
        for flow, entry in self._rows.get(worker, ()):
            self._count(flow, entry, -1)
        self._rows[worker] = row
        self.queue_grew |= self.waiting > waiting
        self.workers = 1 + len(self._rows)

    def _flow(self, entry: Entry) -> Flow | None:
        """Slots of a class that we do not know count against the limit. Its waiters have no rank here."""
        pool = self._pool
        lane = pool.lanes_by_name.get(entry.class_name)
        if lane is None:
            return None
        route = lane.route(entry.route)
        flow = route.flows.get(entry.tenant) or pool.open_flow(route, entry.tenant)
        # Strain passes on from whoever started the flow's last run.
        if entry.served_at > flow.served_at + 1e-4:
            flow.served_at = entry.served_at
            flow.strain, route.strain = entry.strain * MOST_STRAIN, entry.route_strain * MOST_STRAIN
            pool.last_start = max(pool.last_start, entry.served_at)
        return flow

    def _count(self, flow: Flow | None, entry: Entry, sign: int) -> None:
        self.held += sign * entry.held
        if flow is None:
            self._pool.held += sign * entry.held
        else:
            self.waiting += sign * entry.waiting
            self._pool.count_elsewhere(flow, sign * entry.held, sign * entry.waiting, sign * entry.retries)
