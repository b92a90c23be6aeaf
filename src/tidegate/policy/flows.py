"""Who holds slots and who waits: requests, in flows, on routes, in one lane per class.

Counts named `held` and `waiting` include other workers' requests. The collections hold this worker's alone.
Dictionaries stand in for sets, so that a seeded simulation repeats exactly.
"""

from collections import OrderedDict
from heapq import heapify, heappop, heappush
from math import inf
from typing import Final

from ..errors import Reason
from .rules import ClassRules
from .run_times import WINDOW, RunTimes
from .strain import STANDING, Strained
from .tally import OLDEST_ARRIVAL, WAITING, WAITING_RETRIES, new_tally

# A request's states. A claiming request holds a slot unless the store says otherwise. An offered one holds it for
# certain, but has not woken to take it yet.
NEW: Final = 0
QUEUED: Final = 1
CLAIMING: Final = 2
OFFERED: Final = 3
STARTED: Final = 4
ENDED: Final = 5
REFUSED: Final = 6

# The route of work that no pattern names.
ANY_ROUTE: Final = "*"
# The route of slots that are opened inside others. Their work is not like their parents'.
NESTED_ROUTE: Final = "(nested)"

# Earlier than any instant, but finite, so that it can be written in a row.
NEVER: Final = -1e15

# A flow's claim to the next slot, best first: slots held, whether its head is a retry, and since when it waits.
Rank = tuple[int, bool, float]


class Request:
    """One piece of work. Instants are on the gate's clock."""

    flow: "Flow"
    reason: Reason
    # Most requests never wait, so these defaults stand here, where they cost nothing to set.
    is_retry = False
    patience = inf  # how long the caller will wait for a start
    start_by = inf
    estimated_wait = 0.0
    retry_after = 0.0
    optional = False  # it wants a slot only if one is spare, and a no is no shed
    overloaded_backend = False
    waiting_children: "dict[Request, None] | None" = None

    def __init__(self, route: "Route", tenant: str | None, arrived: float, deadline: float) -> None:
        self.route = route
        self.tenant = tenant
        self.arrived = self.started = arrived
        self.deadline = deadline
        self.state = NEW
        self.attempt = 1
        self.backlog = 0.0  # how long it sat in the server's own queue
        self.crowded = False  # the server has no thread to spare for it
        self.cheap = False  # it has been told to do the cheap version of its work
        # A request made inside another may run on that one's slot, one child at a time.
        self.parent: Request | None = None
        self.lender: Request | None = None
        self.borrower: Request | None = None

    def patient_until(self) -> float:
        return self.arrived + min(self.route.lane.max_wait, self.patience)

    def has_queued(self) -> bool:
        return self.start_by != inf


class Flow(Strained):
    """One tenant's requests on one route."""

    # The slots that have lately been draining its queue, as of an instant.
    share = inf
    share_at = -inf
    # When the callers that it has told to come back will have been served.
    promised_until = -inf
    # How the lane last filed it.
    rank: Rank | None = None
    filed_waiting = 0
    filed_held = 0

    def __init__(self, route: "Route", tenant: str | None) -> None:
        super().__init__()
        self.route = route
        self.tenant = tenant
        self.retries = 0
        self.served_at = NEVER
        self.holders: dict[Request, None] = {}
        self.queues: tuple[OrderedDict[Request, None], ...] = ()  # first attempts, then retries

    def total_strain(self) -> float:
        return max(self.strain, self.route.strain)

    def is_overloaded(self) -> bool:
        return self.total_strain() > STANDING

    def note_loss(self) -> None:
        self.lost += 1
        if not (self.held or self.waiting):
            self.route.lost += 1

    def head(self) -> Request | None:
        for queue in self.queues:
            if queue:
                return next(iter(queue))
        return None

    def tail(self) -> Request | None:
        for queue in self.queues[::-1]:
            if queue:
                return next(reversed(queue))
        return None


class Route(Strained):
    """The work behind one pattern, whose run times are learned together.

    It bears the strain of flows that have no other request present, as they keep no history of their own.
    """

    def __init__(self, lane: "Lane", name: str) -> None:
        super().__init__()
        self.lane = lane
        self.name = name
        self.flows: dict[str | None, Flow] = {}
        self.run_times = RunTimes()
        self.cheap_times = RunTimes()
        self.cheap_share = 0.0  # of the recent runs that asked whether to degrade
        self._cheap_streak = 0

    def learn(self, seconds: float, complete: bool, cheap: bool) -> None:
        if not cheap:
            self._cheap_streak = 0
            self.run_times.add(seconds, complete)
            return
        self.cheap_times.add(seconds, complete)
        self._cheap_streak += 1
        if self._cheap_streak == WINDOW:
            # Old evidence must not keep every run degraded for good.
            self.run_times.forget()


class Lane:
    """One class: its limits, its routes, and its backlogged flows filed by claim and by length."""

    def __init__(self, rules: ClassRules) -> None:
        self.name = rules.name
        self.rules = rules
        self.max_wait = rules.max_wait
        self.deadline = rules.deadline
        self.cancellable = rules.cancellable
        self.cap = 0
        self.rank = 0
        self.routes: dict[str, Route] = {}
        self.any_route = self.route(ANY_ROUTE)
        self.nested_route = self.route(NESTED_ROUTE)
        self.tally = new_tally()
        self.held = 0
        self.waiting = 0
        self.waiters: OrderedDict[Request, None] = OrderedDict()
        self.queued_flows: dict[Flow, None] = {}
        self.backlogged = 0
        self.backlogged_held = 0
        self.backlogged_routes: dict[Route, None] = {}
        self._claims: list[tuple[Rank, int, Flow]] = []
        self._by_length: dict[int, dict[Flow, None]] = {}
        self._longest = 0

    def route(self, name: str) -> Route:
        route = self.routes.get(name)
        if route is None:
            route = self.routes[name] = Route(self, name)
        return route

    def add(self, request: Request, first: bool) -> None:
        flow = request.flow
        if not flow.queues:
            flow.queues = (OrderedDict(), OrderedDict())
        for queue in (flow.queues[request.is_retry], self.waiters):
            queue[request] = None
            if first:
                queue.move_to_end(request, last=False)
        self.queued_flows[flow] = None
        self._count(request, 1)

    def remove(self, request: Request) -> None:
        flow = request.flow
        del flow.queues[request.is_retry][request]
        del self.waiters[request]
        if not any(flow.queues):
            del self.queued_flows[flow]
        self._count(request, -1)

    def next_flow(self) -> Flow:
        """The flow with the best claim among those that have a waiter in this worker."""
        claims = self._claims
        while claims[0][0] is not claims[0][2].rank:
            heappop(claims)
        return claims[0][2]

    def longest_flows(self) -> dict[Flow, None]:
        while self._longest not in self._by_length:
            self._longest -= 1
        return self._by_length[self._longest]

    def refile(self, flow: Flow) -> None:
        """Bring the indexes up to date after a change to a flow that has, or had, waiters."""
        was, waiting = flow.filed_waiting, flow.waiting
        if was != waiting:
            self._move(flow, was, waiting)
        held = flow.held if waiting else 0
        self.backlogged_held += held - flow.filed_held
        flow.filed_waiting, flow.filed_held = waiting, held

        head = flow.head()
        # Flows that hold as many slots take turns, or with one slot the longest queue would always win.
        rank = (flow.held, head.is_retry, max(head.arrived, flow.served_at)) if head else None
        if rank != flow.rank:
            flow.rank = rank
            if rank:
                heappush(self._claims, (rank, id(flow), flow))
            if len(self._claims) > 2 * self.backlogged + 16:
                self._claims = [claim for claim in self._claims if claim[0] is claim[2].rank]
                heapify(self._claims)

    def _move(self, flow: Flow, was: int, waiting: int) -> None:
        if was:
            del self._by_length[was][flow]
            if not self._by_length[was]:
                del self._by_length[was]
        if waiting:
            self._by_length.setdefault(waiting, {})[flow] = None
            self._longest = max(self._longest, waiting)
        self.backlogged += bool(waiting) - bool(was)
        if flow.route.waiting:
            self.backlogged_routes[flow.route] = None
        else:
            self.backlogged_routes.pop(flow.route, None)

    def _count(self, request: Request, change: int) -> None:
        flow, tally = request.flow, self.tally
        flow.waiting += change
        flow.route.waiting += change
        self.waiting += change
        tally[WAITING] += change
        if request.is_retry:
            flow.retries += change
        if request.attempt > 1:
            tally[WAITING_RETRIES] += change
        if self.waiters:
            tally[OLDEST_ARRIVAL] = next(iter(self.waiters)).arrived
        self.refile(flow)
