"""Who holds slots and who waits: requests, in flows, on routes, in classes.

Counts named `held` and `waiting` include other workers' requests. The collections hold this worker's alone.
Dictionaries stand in for sets, so that a seeded simulation repeats exactly.
"""

from collections import OrderedDict
from math import inf
from typing import Final, NamedTuple

from .._config.errors import Reason
from .._config.rules import ClassRules
from .._config.tenants import Tenant
from .burst import Burst
from .correction import Correction
from .lazy_heap import LazyHeap
from .run_times import WINDOW, Distribution, RunTimes
from .tally import new_tally

# A request's states. A pending request holds a slot unless the store says otherwise. An offered one does hold it,
# but has not woken to take it yet.
NEW: Final = 0
QUEUED: Final = 1
PENDING: Final = 2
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

NO_CAP: Final = 2**62

_FOR_GOOD = 1e9  # seconds, but finite, so that a timer takes it
_ENOUGH_CHEAP_RUNS = 4
# A few time-outs after a burst do not shorten a queue to this share of the estimate.
_CLEARLY_SHORTER = 0.9
_DISPLACED = Reason.DISPLACED


class Arrival(NamedTuple):
    """All that is known about a piece of work when it comes to the gate. Instants are on the gate's clock."""

    route: "Route"  # which also gives its class
    tenant: str | None
    arrived: float
    deadline: float
    deadline_source: str | None = None  # the header that set it
    attempt: int = 1
    max_wait: float = inf  # how long its caller will wait for a start
    wait_id: str | None = None  # a digest of the id by which its caller asks about it
    backlog: float = 0.0  # how long it sat in the server's own queue
    on_last_thread: bool = False  # the server has no thread to spare for it
    plan: Tenant | None = None  # if the tenant was given as one
    later_deadline: float | None = None  # takes the place of `deadline` if the response begins in time
    promised: bool = False  # a reservation: once it is queued, only its deadline ends its wait
    parent: "Request | None" = None  # the run that it was made inside, whose slot it may borrow
    optional: bool = False  # it wants a slot only if one is spare, and a no is not a shed
    refusal: tuple[Reason, float] | None = None  # the reason and the Retry-After, if it is known that it must not run
    degraded: bool = False  # it must do the cheap version of its work


class Request:
    """An arrival, and what has become of it."""

    __slots__ = (
        *("arrival", "route", "tenant", "arrived", "started", "deadline", "attempt", "state", "flow", "cheap"),
        *(
            "is_retry",
            "start_by",
            "reprieved_until",
            "estimated_wait",
            "place",
            "reason",
            "retry_after",
            "overloaded_backend",
        ),
        *("parent", "lender", "borrower", "waiting_children"),
    )
    flow: "Flow"

    def __init__(self, arrival: Arrival) -> None:
        self.arrival = arrival
        self.route = arrival.route
        self.tenant = arrival.tenant
        self.arrived = self.started = arrival.arrived
        self.deadline = arrival.deadline
        self.attempt = arrival.attempt
        self.state = NEW
        self.is_retry = self.overloaded_backend = False
        self.start_by = inf
        self.reprieved_until = inf  # the estimate would have refused it, and it will be judged again then
        self.reason = _DISPLACED  # why it was refused, or why it will be if the queue is too long for it
        self.estimated_wait = self.place = self.retry_after = 0.0
        self.cheap = False  # it has been told to do the cheap version of its work
        # A request made inside another may run on that one's slot, one child at a time.
        self.parent = arrival.parent
        self.lender: Request | None = None
        self.borrower: Request | None = None
        self.waiting_children: dict[Request, None] | None = None

    def waits_until(self) -> float:
        return self.arrived + min(self.route.request_class.max_wait, self.arrival.max_wait)

    def wake_at(self) -> float:
        """When a waiter must call `resume`, unless it is woken first."""
        return min(self.start_by, self.reprieved_until)

    def keep_waiting(self, now: float) -> None:
        """Keep the promise of a reservation."""
        self.start_by = min(self.deadline, now + _FOR_GOOD)

    def has_queued(self) -> bool:
        return self.start_by != inf


class TenantState:
    """One tenant's use of one class, on all of its routes."""

    plan: Tenant | None = None  # that of its latest request in this worker
    weight = 1.0
    cap = inf
    # Each start adds the inverse of its weight. It stays 0 unless its class counts starts.
    virtual_time = 0.0
    held_elsewhere = 0  # the part of `held` that is in other workers
    reported = 0  # the same from their plans, which unlike their flows are never summed up
    withheld = 0  # around an outage, the part of its cap that is left to other workers

    def __init__(self, request_class: "ClassState", name: str | None) -> None:
        self.name = name
        self.cap = request_class.rules.per_tenant or inf
        self.held = 0
        self.waiting = 0
        self.served_at = NEVER
        self.recent_sheds = 0
        self.queued_flows: dict[Flow, None] = {}
        self.backlogged_flows: dict[Flow, None] = {}  # with waiters in any worker

    def room(self) -> float:
        """How many more slots its cap allows."""
        return self.cap - self.held - max(0, self.reported - self.held_elsewhere, self.withheld - self.held_elsewhere)


class Flow:
    """One tenant's requests on one route."""

    # When the callers that it has told to come back will have been served.
    promised_until = -inf
    # What the route's counts of flows with waiters include for this one.
    counted_held = 0
    counted_weight = 0.0

    def __init__(self, route: "Route", tenant: str | None) -> None:
        self.route = route
        self.tenant = tenant
        self.owner = route.request_class.tenants.get(tenant) or TenantState(route.request_class, tenant)
        self.held = 0
        self.waiting = 0
        self.retries = 0
        self.holders: dict[Request, None] = {}
        self.queues: tuple[OrderedDict[Request, None], ...] = ()  # first attempts, then retries

    def head(self) -> Request | None:
        for queue in self.queues:
            if queue:
                return next(iter(queue))
        return None

    def first_place(self) -> tuple[bool, float]:
        """Whether this worker's first waiter is a retry, and when it arrived."""
        head = next(iter(self.queues[0] or self.queues[1]))
        return head.is_retry, head.arrived

    def last_place(self) -> tuple[bool, float]:
        tail = next(reversed(self.queues[1] or self.queues[0]))
        return tail.is_retry, tail.arrived

    def tail(self) -> Request | None:
        for queue in self.queues[::-1]:
            if queue:
                return next(reversed(queue))
        return None


class Route:
    """The work behind one pattern, whose run times are learned together."""

    spends_tokens = True  # until runs have ended and none has called a model

    def __init__(self, request_class: "ClassState", name: str) -> None:
        self.request_class = request_class
        self.name = name
        self.held = 0
        self.waiting = 0
        self.flows: dict[str | None, Flow] = {}
        self.run_times = RunTimes()
        self.cheap_times = RunTimes()
        self.cheap_share = 0.0  # of the recent runs that asked whether to degrade
        self._cheap_streak = 0
        self.backlogged = 0.0  # the weight of the flows with waiters
        self.backlogged_held = 0
        # This worker's flows that have waiters, in the orders of order.py. Those at their tenant's cap cannot start.
        self.to_start: LazyHeap[Flow] = LazyHeap()
        self.to_shed: LazyHeap[Flow] = LazyHeap()

    def times(self, cheap: bool | None = None) -> RunTimes:
        """Of degraded or of full runs, or else of those that a waiter can count on: it will degrade if it must."""
        if cheap is None:
            cheap = len(self.cheap_times.runs) >= _ENOUGH_CHEAP_RUNS
        return self.cheap_times if cheap else self.run_times

    def distribution(self, cheap: bool | None = None) -> Distribution:
        request_class = self.request_class
        return self.times(cheap).distribution(
            request_class.horizon, None if self.cheap_times.runs else request_class.rules.service_time
        )

    def learn(self, seconds: float, complete: bool, cheap: bool) -> None:
        if not cheap:
            self._cheap_streak = 0
            self.run_times.add(seconds, complete)
            return
        self.cheap_times.add(seconds, complete)
        self._cheap_streak += 1
        if self._cheap_streak == WINDOW // 2:
            # Old evidence must not keep every run degraded for good.
            self.run_times.forget()


class ClassState:
    """One class: its limits, its routes, and its queue."""

    # What the quotas allow: so many more runs now, or else the next after `quota_wait`, and then one so often.
    runs_allowed = inf
    quota_wait = 0.0
    seconds_per_run = 0.0
    quota_is_busy = False  # none of it is going unused
    outage_cap = NO_CAP  # around an outage, what this worker's share of its cap allows

    def __init__(self, rules: ClassRules) -> None:
        self.name = rules.name
        self.follow(rules)
        self.cap = 0
        self.rank = 0
        self.routes: dict[str, Route] = {}
        self.tenants: dict[str | None, TenantState] = {}
        self.any_route = self.route(ANY_ROUTE)
        self.nested_route = self.route(NESTED_ROUTE)
        self.tally = new_tally()
        self.held = self.held_elsewhere = 0
        self.waiting = 0
        self.waiters: OrderedDict[Request, None] = OrderedDict()
        self.queued_flows: dict[Flow, None] = {}
        self.backlogged_routes: dict[Route, None] = {}
        self.queued_since = -inf  # when its queue formed
        self.correction = Correction()
        self.burst = Burst()
        self.least_weight = 1.0
        self.counts_starts = False  # see `order.note_start`
        self.virtual_time = 0.0  # the highest of its tenants' at a start

    def follow(self, rules: ClassRules) -> None:
        self.rules = rules
        self.max_wait = rules.max_wait
        self.deadline = rules.deadline
        self.cancellable = rules.cancellable
        # How far forecasts look ahead. The bounds only keep their arithmetic finite.
        self.horizon = min(max(rules.max_wait, 1e-9), 1e9)

    def is_in_lasting_overload(self, now: float) -> bool:
        return self.correction.factor < _CLEARLY_SHORTER or (
            bool(self.waiters) and now - self.queued_since > self.horizon
        )

    def route(self, name: str) -> Route:
        route = self.routes.get(name)
        if route is None:
            route = self.routes[name] = Route(self, name)
        return route
