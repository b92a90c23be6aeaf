"""One lane for each class: its waiters, and which of them is next."""

from collections import OrderedDict
from math import inf

from .flows import ANY_ROUTE, NESTED_ROUTE, Flow, Rank, Request, Route
from .rules import ClassRules
from .tally import OLDEST_ARRIVAL, WAITING, WAITING_RETRIES, new_tally

# A route is slower than another when its runs take this many times as long.
SLOWER = 2

# A flow's claim to its class's next slot, best first: its rank, with whether its route gives way before the turn.
Claim = tuple[int, bool, bool, float]


def claim(rank: Rank, gives_way: bool) -> Claim:
    held, is_retry, since = rank
    return held, is_retry, gives_way, since


class Lane:
    """One class: its limits, its routes, and its backlogged flows filed by length."""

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
        self.resting: dict[Flow, None] = {}  # have fallen idle under strain, since slots were last spare
        self.backlogged = 0
        self.backlogged_routes: dict[Route, None] = {}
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
        bests = [filed for route in self.backlogged_routes if (filed := route.best_filed())]
        flow = min(bests)[2]
        if len(bests) > 1 and flow.route.held and flow.route in (giving_way := self.routes_giving_way()):
            flow = min(bests, key=lambda filed: claim(filed[0], filed[2].route in giving_way))[2]
        return flow

    def routes_giving_way(self) -> set[Route]:
        """Those that hold slots, and no fewer than a quicker route with waiters.

        Among many tenants most flows hold equally few slots. By turns alone, a slow route would end up with them all.
        """
        slower: set[Route] = set()
        if len(self.backlogged_routes) > 1:
            quickest = inf
            means = {route: route.usual_times().curve.mean for route in self.backlogged_routes}
            for route in sorted(means, key=lambda route: (route.held, means[route])):
                if route.held and means[route] >= SLOWER * quickest:
                    slower.add(route)
                quickest = min(quickest, means[route] or inf)
        return slower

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
        flow.route.backlogged_held += held - flow.filed_held
        flow.filed_waiting, flow.filed_held = waiting, held

        head = flow.head()
        rank = flow.rank_with(head.is_retry, head.arrived) if head else None
        if rank != flow.rank:
            flow.route.file(flow, rank)

    def _move(self, flow: Flow, was: int, waiting: int) -> None:
        if was:
            del self._by_length[was][flow]
            if not self._by_length[was]:
                del self._by_length[was]
        if waiting:
            self._by_length.setdefault(waiting, {})[flow] = None
            self._longest = max(self._longest, waiting)
        change = bool(waiting) - bool(was)
        self.backlogged += change
        flow.route.backlogged += change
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
