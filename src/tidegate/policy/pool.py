"""The slots, the lanes that share them, and the books on both."""

from math import ceil, inf

from .flows import Flow, Request, Route, Tenant
from .lanes import Lane
from .rules import Rules


class Pool:
    def __init__(self, rules: Rules) -> None:
        self.lanes: list[Lane] = []  # highest first
        self.held = 0
        self.waiting = 0
        self.holding: dict[Flow, None] = {}
        self.last_start = -inf
        self.changes = 0  # to this worker's own slots and waiters
        self.caps_lowered = False  # below the number of waiters, who keep their places all the same
        self._bounds: dict[str, int] = {}
        self._flows = 0
        self.configure(rules)

    def configure(self, rules: Rules) -> None:
        """Apply new rules. Lanes stay, with their requests, and the lanes of dropped classes rank last."""
        self.rules = rules
        old = {lane.name: lane for lane in self.lanes}
        self.lanes = []
        for each in rules.classes:
            lane = old.pop(each.name, None) or Lane(each)
            lane.follow(each)
            self.lanes.append(lane)
        for lane in old.values():
            lane.rules = lane.rules._replace(reserved=0, patterns=())
            self.lanes.append(lane)
        for rank, lane in enumerate(self.lanes):
            lane.rank = rank
        self.lanes_by_name = {lane.name: lane for lane in self.lanes}
        self._share_out()

    def bound(self, cause: str, most: int | None) -> None:
        """Keep the limit at `most` or below, until the same `cause` lifts that with None."""
        if most != self._bounds.pop(cause, None) or most is not None:
            self._bounds.update({} if most is None else {cause: most})
            self._share_out()

    def room(self, lane: Lane) -> int:
        """How many more slots `lane` could take now."""
        free = self.limit - self.held
        for other, reserved in self.reserves.items():
            if other is not lane and other.held < reserved:
                free -= reserved - other.held
        return min(free, lane.cap - lane.held)

    def ahead_of(self, lane: Lane) -> list[Lane]:
        """The classes whose waiters take the slots that `lane` waits for. A reserve or a cap keeps classes apart."""
        if self.reserves.get(lane):
            return []
        return [higher for higher in self.lanes[: lane.rank] if higher.held < higher.cap or higher.cap == self.limit]

    def is_over_a_cap(self) -> bool:
        return self.waiting > self.rules.max_waiting or any(
            lane.waiting > lane.rules.max_waiting for lane in self.lanes
        )

    def open_flow(self, route: Route, tenant: str | None) -> Flow:
        # Busy flows are bounded by the limits, and idle ones are kept only for their history.
        if self._flows > 1000 + 2 * (self.held + self.waiting):
            self._forget_idle_flows()
        self._flows += 1
        flow = route.flows[tenant] = Flow(route, tenant)
        route.lane.tenants[tenant] = flow.owner
        return flow

    def hold(self, request: Request, now: float) -> None:
        flow = request.flow
        route, owner = flow.route, flow.owner
        lane = route.lane
        flow.holders[request] = None
        flow.held += 1
        owner.held += 1
        route.held += 1
        lane.held += 1
        self.held += 1
        self.changes += 1
        self.holding[flow] = None
        request.started = owner.served_at = self.last_start = now
        if owner.recent_sheds:
            owner.recent_sheds = owner.recent_sheds // 2 if request.has_queued() else 0
        if owner.waiting:
            lane.refile(flow)

    def release(self, request: Request) -> None:
        flow = request.flow
        route, owner = flow.route, flow.owner
        del flow.holders[request]
        flow.held -= 1
        owner.held -= 1
        route.held -= 1
        route.lane.held -= 1
        self.held -= 1
        self.changes += 1
        if not flow.held:
            del self.holding[flow]
        if owner.waiting:
            route.lane.refile(flow)

    def enqueue(self, request: Request, *, first: bool = False) -> None:
        request.route.lane.add(request, first)
        self.waiting += 1
        self.changes += 1

    def dequeue(self, request: Request) -> None:
        request.route.lane.remove(request)
        self.waiting -= 1
        self.changes += 1

    def count_elsewhere(self, flow: Flow, held: int, waiting: int, retries: int) -> None:
        """Add to, or take from, the flow's requests in other workers."""
        route = flow.route
        counted: Flow | Tenant | Route | Lane | Pool
        for counted in (flow, flow.owner, route, route.lane, self):
            counted.held += held
            counted.waiting += waiting
        flow.retries += retries
        if flow.held:
            self.holding[flow] = None
        else:
            self.holding.pop(flow, None)
        if flow.owner.waiting or waiting:
            route.lane.refile(flow)

    def _share_out(self) -> None:
        """Below the configured concurrency, reserves and classes' caps shrink in proportion."""
        self.limit = limit = min([self.rules.concurrency, *self._bounds.values()])
        scale = limit / self.rules.concurrency
        self.reserves = {lane: int(lane.rules.reserved * scale) for lane in self.lanes if lane.rules.reserved}
        self.unreserved = limit - sum(self.reserves.values())
        for lane in self.lanes:
            cap = ceil(lane.rules.cap * scale) if lane.rules.cap else limit
            lane.cap = max(1, min(cap, self.unreserved + self.reserves.get(lane, 0)))
        # While fewer slots than this are held, any class can take one.
        self.room_for_all = min(self.unreserved, *(lane.cap for lane in self.lanes))

    def _forget_idle_flows(self) -> None:
        self._flows = 0
        for lane in self.lanes:
            lane.tenants = {}
            for route in lane.routes.values():
                route.flows = {key: flow for key, flow in route.flows.items() if flow.held or flow.waiting}
                lane.tenants.update((key, flow.owner) for key, flow in route.flows.items())
                self._flows += len(route.flows)
