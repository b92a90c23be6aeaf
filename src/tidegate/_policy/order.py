"""Within a class, who starts first and who is shed first. The lowest key is the first in both orders.

Arrival order answers the most requests, so it holds unless one tenant or route takes more than its share.
"""

from collections.abc import Collection
from math import inf, sqrt
from typing import NamedTuple

from .flows import ClassState, Flow, Request, Route, TenantState
from .lazy_heap import Key as Key
from .run_times import NEWEST

# A retry ranks as if its tenant held this share of the class's slots more.
_RETRY_HANDICAP = 0.25
# A route is about as quick as another if its runs take at most this many times as long.
_AS_QUICK = 1.25
_CLEARLY_QUICKER = 2.0
# How far a tenant can fall behind and still catch up, in starts of the lightest tenant.
_CREDIT = 4.0
# Two tenants ask for as much if they differ by at most this many standard deviations.
_CHANCE = 2.0
# In a short queue, what a tenant has just been refused is all that shows how much it sends.
MOST_RECENT_SHEDS = 8


class Favour(NamedTuple):
    """Of routes with waiters, those that go before others."""

    routes: Collection[Route] = ()  # they hold no more slots than another, and are at least about as quick
    quick: Collection[Route] = ()  # those of them that are clearly quicker than that one

    def rank(self, route: Route) -> int:
        return 0 if route in self.quick else 1 if route in self.routes else 2


NO_FAVOUR = Favour()


def to_start(flow: Flow, is_retry: bool, arrived: float, favour: Favour = NO_FAVOUR) -> Key:
    """The tenant that holds the fewest slots for its weight goes first, and tenants that hold as many alternate.

    Favour decides only among one tenant's routes, or using more routes would win slots. But a quick route does not
    wait for slow work, because each slow run would cost several answers.
    """
    owner, route = flow.owner, flow.route
    held, since, is_quick, is_favoured = owner.held, waiting_since(flow, arrived), False, route in favour.routes
    if is_favoured:
        since = min(since, owner.served_at)
        if is_quick := route in favour.quick:
            held = held and sum(own.held for each in favour.quick if (own := each.flows.get(flow.tenant)))
    level = 0 if _is_light(flow) else held * route.request_class.least_weight // owner.weight
    return level + _handicap(flow, is_retry), not is_quick, owner.virtual_time, since, not is_favoured, arrived


def to_shed(
    flow: Flow,
    is_retry: bool,
    arrived: float,
    favour: Favour = NO_FAVOUR,
    agreed: bool = False,
    arriving: bool = False,
) -> Key:
    """The newest request of the tenant that asks for the most beyond one slot, for its weight.

    An `agreed` key uses only what all workers know. `arriving` says that the tenant asks for one more.
    """
    owner, route = flow.owner, flow.route
    asked = (max(owner.held, 1) + owner.waiting + arriving) / owner.weight + owner.virtual_time
    asked = (
        asked * route.request_class.least_weight
        + _handicap(flow, is_retry)
        + (0 if agreed or owner.virtual_time else owner.recent_sheds)
    )
    return route in favour.quick, -asked, route in favour.routes, -arrived


def overdue_before(first: Request, now: float) -> Request | None:
    """The class's oldest waiter, if half its wait is over and chance alone explains why `first` goes before it.

    Among equal tenants, taking turns would let some waiters time out while others had time to spare.
    """
    request_class = first.route.request_class
    oldest = next(iter(request_class.waiters))
    if oldest is first or now - oldest.arrived < oldest.start_by - now:
        return None
    if oldest.route is not first.route or oldest.is_retry or request_class.counts_starts:
        return None
    asked, asked_by_first = (owner.held + owner.waiting for owner in (oldest.flow.owner, first.flow.owner))
    is_chance = asked - asked_by_first <= _CHANCE * sqrt(asked + asked_by_first)
    return oldest if is_chance and oldest.flow.owner.room() > 0 else None


def freshest_beside(first: Request) -> Request:
    """While a quota is overloaded, the newest waiter of a flow starts, as it has the most time left.

    A run that reaches its deadline loses all the tokens that it has spent, and the longest runs have spent the most.
    """
    if first.deadline == inf or first.arrival.promised or not first.route.request_class.correction.is_overloaded():
        return first
    newest = next(reversed(first.flow.queues[first.is_retry]))
    return newest if newest.deadline > first.deadline else first


def waiting_since(flow: Flow, arrived: float) -> float:
    # Tenants that hold as many slots alternate, or with one slot the longest queue would always win.
    return arrived if _is_light(flow) else max(arrived, flow.owner.served_at)


def note_start(flow: Flow) -> None:
    """Slots held and arrival order are too coarse once tenants differ in weight, or wait on like routes.

    From then on their class counts starts as well, as in start-time fair queueing.
    """
    owner, request_class = flow.owner, flow.route.request_class
    catch_up(request_class, owner)
    request_class.virtual_time = max(request_class.virtual_time, owner.virtual_time)
    owner.virtual_time += 1 / owner.weight


def waits_on_like_routes(flow: Flow) -> bool:
    """Whether its tenant also waits on another route, and neither is clearly quicker."""
    if len(flows := flow.owner.backlogged_flows) < 2:
        return False
    own, *others = (each.route.distribution() for each in {flow: None, **flows})
    return any(
        min(own.count, other.count) >= NEWEST
        and max(own.mean, other.mean) < _CLEARLY_QUICKER * min(own.mean, other.mean)
        for other in others
    )


def catch_up(request_class: ClassState, tenant: TenantState) -> None:
    """A tenant that has been away cannot claim all the starts that it has missed."""
    tenant.virtual_time = max(tenant.virtual_time, request_class.virtual_time - _CREDIT / request_class.least_weight)


def favour_among(routes: Collection[Route]) -> Favour:
    if len(routes) < 2:
        return NO_FAVOUR
    means = {route: route.distribution().mean for route in routes}
    favoured: dict[Route, None] = {}
    quick: dict[Route, None] = {}
    slowest = -inf
    for route in sorted(routes, key=lambda route: (route.held, means[route]), reverse=True):
        if means[route] <= _AS_QUICK * slowest:
            favoured[route] = None
            if 0 < means[route] * _CLEARLY_QUICKER <= slowest:
                quick[route] = None
        if route.held:
            slowest = max(slowest, means[route] or inf)
    return Favour(favoured, quick)


def _is_light(flow: Flow) -> bool:
    """Whether the tenant has so little here that chance explains it."""
    owner = flow.owner
    return owner.waiting <= 2 and owner.held <= 1 and 2 * owner.held < flow.route.request_class.cap


def _handicap(flow: Flow, is_retry: bool) -> float:
    return 1 + _RETRY_HANDICAP * flow.route.request_class.cap if is_retry else 0
