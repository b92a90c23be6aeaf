"""Within a class, who starts first and who is shed first. The lowest key is the first in both orders.

Arrival order answers the most requests, so it holds unless one tenant or route takes more than its share.
"""

from collections.abc import Collection
from math import inf

from .flows import Flow, Route
from .lazy_heap import Key as Key

# A retry ranks as if its tenant held this share of the class's slots more.
_RETRY_HANDICAP = 0.25
# A route is about as quick as another if its runs take at most this many times as long.
_AS_QUICK = 1.25
# In a short queue, what a tenant has just been refused is all that shows how much it sends.
MOST_RECENT_SHEDS = 8


def to_start(flow: Flow, is_retry: bool, arrived: float, favoured: bool = False) -> Key:
    """The tenant that holds the fewest slots goes first. On a `favoured` route, only the slots there count."""
    held = 0 if _is_light(flow) else flow.held if favoured else flow.owner.held
    return held + _handicap(flow, is_retry), not favoured, waiting_since(flow, arrived), arrived


def to_shed(
    flow: Flow, is_retry: bool, arrived: float, favoured: bool = False, agreed: bool = False, arriving: bool = False
) -> Key:
    """The newest request of the tenant that asks for the most beyond one slot.

    An `agreed` key uses only what all workers know.
    """
    owner = flow.owner
    asked = max(owner.held - 1, 0) + owner.waiting + (0 if agreed else owner.recent_sheds)
    return favoured, -asked - _handicap(flow, is_retry) - arriving, -arrived


def waiting_since(flow: Flow, arrived: float) -> float:
    # Tenants that hold as many slots alternate, or with one slot the longest queue would always win.
    return arrived if _is_light(flow) else max(arrived, flow.owner.served_at)


def favoured_routes(routes: Collection[Route]) -> Collection[Route]:
    """Of routes with waiters, those that hold no more slots than another and are at least about as quick.

    A slow route is never favoured over a quick one, because each of its runs would cost several answers.
    """
    if len(routes) < 2:
        return ()
    means = {route: route.distribution().mean for route in routes}
    favoured, slowest = [], -inf
    for route in sorted(routes, key=lambda route: (route.held, means[route]), reverse=True):
        if means[route] <= _AS_QUICK * slowest:
            favoured.append(route)
        if route.held:
            slowest = max(slowest, means[route] or inf)
    return favoured


def _is_light(flow: Flow) -> bool:
    """Whether the tenant has so little here that chance explains it."""
    owner = flow.owner
    return owner.waiting <= 2 and owner.held <= 1 and 2 * owner.held < flow.route.request_class.cap


def _handicap(flow: Flow, is_retry: bool) -> float:
    return 1 + _RETRY_HANDICAP * flow.route.request_class.cap if is_retry else 0
