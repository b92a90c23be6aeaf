"""The slots, the classes that share them, and the counts of both."""

from collections import deque
from collections.abc import Callable, Sequence
from math import ceil, inf

from .._config.rules import Rules
from .._config.tenants import Tenant
from . import order, queues
from .demand import Demand
from .flows import ClassState, Flow, Request, Route, TenantState
from .ledger import Ledger
from .plans import Journal

_FLOWS_AT_ONCE = 8


class Pool:
    demand: Demand | None = None  # if the gate has quotas
    # Around an outage: this worker's share of a tenant's cap, given the class, the tenant and the cap.
    _tenant_share: Callable[[str, str | None, int], int] | None = None
    journal: Journal | None = None  # once a row has had plans

    def __init__(self, rules: Rules) -> None:
        self.classes: list[ClassState] = []  # highest first
        self.held = 0
        self.waiting = 0
        self.holding: dict[Flow, None] = {}
        self.offered: dict[Request, None] = {}  # requests that have yet to wake and take their slots
        self.last_start = -inf
        self.changes = 0  # to this worker's own slots and waiters
        self.caps_lowered = False  # below the number of waiters, who keep their places all the same
        # True for good once there is a tenant's cap, a count of tenants' starts or a quota. Then a free slot is not
        # enough to decide on, so workers must hear of all of each other's changes.
        self.counts_more_than_slots = False
        self._bounds: dict[str, int] = {}
        self._flows = deque[Flow]()  # the next to be looked at comes first
        self.configure(rules)

    def configure(self, rules: Rules) -> None:
        """Apply new rules. Requests stay, and a class that was removed ranks last until its own have ended."""
        self.rules = rules
        old = {request_class.name: request_class for request_class in self.classes}
        self.classes = []
        for each in rules.classes:
            request_class = old.pop(each.name, None) or ClassState(each)
            request_class.follow(each)
            self.counts_more_than_slots |= each.per_tenant is not None
            for tenant in request_class.tenants.values():
                self.follow_plan(request_class, tenant, tenant.plan)
            self.classes.append(request_class)
        self.configured = {request_class.name: request_class for request_class in self.classes}
        for request_class in old.values():
            request_class.rules = request_class.rules._replace(reserved=0, patterns=())
            self.classes.append(request_class)
        for rank, request_class in enumerate(self.classes):
            request_class.rank = rank
        self.classes_by_name = {request_class.name: request_class for request_class in self.classes}
        self._share_out()

    def bound(self, cause: str, most: int | None) -> None:
        """Keep the limit at `most` or below, until the same `cause` lifts that with None."""
        if most != self._bounds.pop(cause, None) or most is not None:
            self._bounds.update({} if most is None else {cause: most})
            self._share_out()

    def share_tenants_caps(self, share: Callable[[str, str | None, int], int] | None) -> None:
        """Keep each tenant to this worker's share of its cap, until None lifts that."""
        if share != self._tenant_share:
            self._tenant_share = share
            for request_class in self.classes:
                for tenant in request_class.tenants.values():
                    self._withhold(request_class, tenant)

    def room(self, request_class: ClassState) -> int:
        """How many more runs `request_class` could start now."""
        slots = self.free_slots(request_class)
        return slots if slots <= request_class.runs_allowed else int(request_class.runs_allowed)

    def free_slots(self, request_class: ClassState) -> int:
        free = self.limit - self.held
        for other, reserved in self.reserves.items():
            if other is not request_class and other.held < reserved:
                free -= reserved - other.held
        return min(free, request_class.cap - request_class.held, request_class.outage_cap - request_class.held)

    def follow_quotas(self, ledgers: Sequence[Ledger]) -> None:
        self.demand = Demand(ledgers)
        self.counts_more_than_slots = True
        self._share_out()

    def unheard_workers(self) -> float:
        """In an outage, the number of workers that this one takes to be as busy as itself. Otherwise 1."""
        return max(1.0, self.rules.concurrency / max(1, self._bounds.get("outage", inf)))

    def ahead_of(self, request_class: ClassState) -> list[ClassState]:
        """The classes whose waiters take the slots that this one waits for. A reserve or a cap keeps classes apart."""
        if self.reserves.get(request_class):
            return []
        return [
            higher
            for higher in self.classes[: request_class.rank]
            if higher.held < higher.cap or higher.cap == self.limit
        ]

    def is_over_a_cap(self) -> bool:
        return self.waiting > self.rules.max_waiting or any(
            request_class.waiting > request_class.rules.max_waiting for request_class in self.classes
        )

    def open_flow(self, route: Route, tenant: str | None) -> Flow:
        # Busy flows are bounded by the limits, and idle ones are kept only for their history.
        if len(self._flows) > 1000 + 2 * (self.held + self.waiting):
            self._forget_idle_flows()
        flow = route.flows[tenant] = Flow(route, tenant)
        self._flows.append(flow)
        route.request_class.tenants[tenant] = flow.owner
        return flow

    def expect(self, plan: Tenant) -> None:
        """Call it before the transaction that admits the tenant, so that the store reads the rows that a cap needs."""
        if plan.concurrency:
            self.counts_more_than_slots = True

    def follow_plan(self, request_class: ClassState, tenant: TenantState, plan: Tenant | None) -> bool:
        """Returns whether the tenant's cap has risen."""
        tenant.plan, old_cap = plan, tenant.cap
        cap = (plan and plan.concurrency) or request_class.rules.per_tenant or inf
        self.set_share(request_class, tenant, plan.weight if plan else 1.0, cap)
        if self._tenant_share:
            self._withhold(request_class, tenant)
        order.catch_up(request_class, tenant)
        return cap > old_cap

    def set_share(self, request_class: ClassState, tenant: TenantState, weight: float, cap: float) -> None:
        if weight != tenant.weight or cap != tenant.cap:
            tenant.weight, tenant.cap = weight, cap
            request_class.least_weight = min(request_class.least_weight, weight)
            request_class.counts_starts |= weight != 1
            self.counts_more_than_slots = True
            queues.reorder(tenant)
            for route in request_class.routes.values():
                if flow := route.flows.get(tenant.name):
                    self._note_plan(flow)

    def hold(self, request: Request, now: float) -> None:
        flow = request.flow
        route, owner = flow.route, flow.owner
        request_class = route.request_class
        flow.holders[request] = None
        flow.held += 1
        owner.held += 1
        route.held += 1
        request_class.held += 1
        self.held += 1
        self.changes += 1
        self.holding[flow] = None
        request.started = owner.served_at = self.last_start = now
        if self.counts_more_than_slots:
            self._note_plan(flow)
            if self.demand is not None:
                self.demand.begin(request)
        if request_class.counts_starts:
            order.note_start(flow)
        if owner.recent_sheds:
            owner.recent_sheds = owner.recent_sheds // 2 if request.has_queued() else 0
        if owner.waiting:
            queues.refile(flow)

    def release(self, request: Request) -> None:
        flow = request.flow
        route, owner = flow.route, flow.owner
        del flow.holders[request]
        if self.offered:
            self.offered.pop(request, None)
        flow.held -= 1
        owner.held -= 1
        route.held -= 1
        route.request_class.held -= 1
        self.held -= 1
        self.changes += 1
        if self.counts_more_than_slots:
            self._note_plan(flow)
            if self.demand is not None:
                self.demand.end(request, None)
        if not flow.held:
            del self.holding[flow]
        if owner.waiting:
            queues.refile(flow)

    def enqueue(self, request: Request, *, first: bool = False) -> None:
        queues.add(request, first)
        request_class = request.route.request_class
        if request.tenant is not None and not request_class.counts_starts and order.waits_on_like_routes(request.flow):
            request_class.counts_starts = self.counts_more_than_slots = True
        self.waiting += 1
        self.changes += 1
        self._note_plan(request.flow)

    def dequeue(self, request: Request) -> None:
        queues.remove(request)
        self.waiting -= 1
        self.changes += 1

    def count_elsewhere(self, flow: Flow, held: int, waiting: int, retries: int) -> None:
        """Add to, or take from, the flow's requests in other workers."""
        route = flow.route
        counted: Flow | TenantState | Route | ClassState | Pool
        for counted in (flow, flow.owner, route, route.request_class, self):
            counted.held += held
            counted.waiting += waiting
        flow.retries += retries
        flow.owner.held_elsewhere += held
        route.request_class.held_elsewhere += held
        if flow.held:
            self.holding[flow] = None
        else:
            self.holding.pop(flow, None)
        if flow.owner.waiting or waiting:
            queues.refile(flow)

    def _withhold(self, request_class: ClassState, tenant: TenantState) -> None:
        withheld = 0
        if self._tenant_share and tenant.cap != inf:
            withheld = int(tenant.cap) - self._tenant_share(request_class.name, tenant.name, int(tenant.cap))
        if withheld != tenant.withheld:
            tenant.withheld = withheld
            queues.reorder(tenant)

    def _note_plan(self, flow: Flow) -> None:
        if self.journal is not None:
            self.journal.note(flow)

    def _share_out(self) -> None:
        """Below the configured concurrency, reserves and classes' caps shrink in proportion."""
        self.limit = limit = min([self.rules.concurrency, *self._bounds.values()])
        scale = limit / self.rules.concurrency
        self.reserves = {
            request_class: int(request_class.rules.reserved * scale)
            for request_class in self.classes
            if request_class.rules.reserved
        }
        self.unreserved = limit - sum(self.reserves.values())
        for request_class in self.classes:
            cap = ceil(request_class.rules.cap * scale) if request_class.rules.cap else limit
            request_class.cap = max(1, min(cap, self.unreserved + self.reserves.get(request_class, 0)))
        # While fewer slots than this are held, any class can take one.
        self.room_for_all = (
            0 if self.demand else min(self.unreserved, *(min(each.cap, each.outage_cap) for each in self.classes))
        )

    def _forget_idle_flows(self) -> None:
        """A few for each new flow, because looking at all of them would stall the caller."""
        for _ in range(_FLOWS_AT_ONCE):
            flow = self._flows.popleft()
            if flow.held or flow.waiting or flow.owner.reported:
                self._flows.append(flow)
                continue
            del flow.route.flows[flow.tenant]
            request_class = flow.route.request_class
            if not any(flow.tenant in route.flows for route in request_class.routes.values()):
                del request_class.tenants[flow.tenant]
