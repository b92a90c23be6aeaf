"""When a run should do the cheap version of its work."""

from math import inf

from . import queues
from .flows import Flow, Request
from .forecast import Forecast
from .pool import Pool

# Above this share of degraded runs, full runs do not fit the capacity, and any queue is a reason to degrade.
_STANDING = 1 / 3
_MEMORY = 127 / 128


def decide(pool: Pool, forecast: Forecast, request: Request, now: float) -> bool:
    """Whether a full run would likely miss its deadline or get others shed. Asked once, by a started request."""
    route = request.route
    request.cheap = _would_be_late(request, now) or any(
        _is_at_risk(forecast, flow, route.cheap_share, now) for flow in _kept_waiting_by(pool, request)
    )
    route.cheap_share = route.cheap_share * _MEMORY + request.cheap * (1 - _MEMORY)
    return request.cheap


def _would_be_late(request: Request, now: float) -> bool:
    budget = request.deadline - now
    if budget == inf or request.route.run_times.newest_within(budget):
        return False
    full = request.route.distribution(cheap=False)
    return bool(full.times) and full.chance(budget) < 0.5


def _kept_waiting_by(pool: Pool, request: Request) -> list[Flow]:
    """A run owes nothing to a lower class, or to a flow that already holds more slots than its own."""
    own = request.flow
    if not pool.waiting:
        return [own]
    classes = [
        request_class for request_class in pool.classes[: request.route.request_class.rank + 1] if request_class.waiting
    ]
    last = [flow for request_class in classes for flow in queues.last_flows(request_class)]
    rivals = [flow for flow in last if flow.route.request_class is not own.route.request_class or flow.held <= own.held]
    return [own, *(flow for flow in rivals if flow is not own)]


def _is_at_risk(forecast: Forecast, flow: Flow, cheap_share: float, now: float) -> bool:
    if flow.owner.recent_sheds or (flow.waiting and cheap_share > _STANDING):
        return True
    last = flow.tail()
    return last is not None and now + forecast.wait(flow, flow.waiting, now, cheap=False) > last.start_by
