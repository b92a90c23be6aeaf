"""One lane for each class: its waiters, and which of them is next."""

from collections import OrderedDict
from math import inf

from . import order
from .burst import Burst
from .correction import Correction
from .flows import ANY_ROUTE, NESTED_ROUTE, Flow, Request, Route, Tenant
from .rules import ClassRules
from .tally import OLDEST_ARRIVAL, WAITING, WAITING_RETRIES, new_tally


class Lane:
    """One class: its limits, its routes, and its queue."""

    def __init__(self, rules: ClassRules) -> None:
        self.name = rules.name
        self.follow(rules)
        self.cap = 0
        self.rank = 0
        self.routes: dict[str, Route] = {}
        self.tenants: dict[str | None, Tenant] = {}
        self.any_route = self.route(ANY_ROUTE)
        self.nested_route = self.route(NESTED_ROUTE)
        self.tally = new_tally()
        self.held = 0
        self.waiting = 0
        self.waiters: OrderedDict[Request, None] = OrderedDict()
        self.queued_flows: dict[Flow, None] = {}
        self.backlogged_routes: dict[Route, None] = {}
        self.queued_since = -inf  # when its queue formed
        self.correction = Correction()
        self.burst = Burst()

    def follow(self, rules: ClassRules) -> None:
        self.rules = rules
        self.max_wait = rules.max_wait
        self.deadline = rules.deadline
        self.cancellable = rules.cancellable
        # How far forecasts look ahead. The bounds only keep their arithmetic finite.
        self.horizon = min(max(rules.max_wait, 1e-9), 1e9)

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
        self.queued_flows[flow] = flow.owner.queued_flows[flow] = None
        self._count(request, 1)

    def remove(self, request: Request) -> None:
        flow = request.flow
        del flow.queues[request.is_retry][request]
        del self.waiters[request]
        if not any(flow.queues):
            del self.queued_flows[flow], flow.owner.queued_flows[flow]
            flow.route.to_start.remove(flow)
            flow.route.to_shed.remove(flow)
        self._count(request, -1)

    def next_flow(self) -> Flow:
        """The flow whose first waiter starts next, of those that have one in this worker."""
        flows = [flow for route in self.backlogged_routes if (flow := route.to_start.first())]
        if len(flows) == 1:
            return flows[0]
        favoured = order.favoured_routes(self.backlogged_routes)

        def place(flow: Flow) -> order.Key:
            is_retry, arrived = flow.first_place()
            return order.to_start(flow, is_retry, arrived, flow.route in favoured)

        return min(flows, key=place)

    def last_flows(self) -> list[Flow]:
        """On each route, the flow of this worker whose last waiter is the first to be shed."""
        return [flow for route in self.backlogged_routes if (flow := route.to_shed.first())]

    def refile(self, flow: Flow) -> None:
        """Bring the indexes up to date after a change to a flow whose tenant has, or had, waiters."""
        route, has_waiters = flow.route, flow.waiting > 0
        held = flow.held if has_waiters else 0
        route.backlogged += has_waiters - flow.is_counted
        route.backlogged_held += held - flow.counted_held
        flow.is_counted, flow.counted_held = has_waiters, held
        if route.waiting:
            self.backlogged_routes[route] = None
        else:
            self.backlogged_routes.pop(route, None)
        for each in flow.owner.queued_flows:
            each.route.to_start.put(each, order.to_start(each, *each.first_place()))
            each.route.to_shed.put(each, order.to_shed(each, *each.last_place()))

    def _count(self, request: Request, change: int) -> None:
        flow, tally = request.flow, self.tally
        flow.waiting += change
        flow.owner.waiting += change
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
