"""Tenants' rates: which apply to a request, and what it is charged. The store keeps the counts."""

from functools import lru_cache
from typing import TYPE_CHECKING

from .._config.errors import Reason
from .._config.settings import TOKENS, Settings, parse_rate
from .._policy.flows import REFUSED, Request
from .._policy.scheduler import Scheduler
from .._stores.protocol import Store

if TYPE_CHECKING:
    from limits import RateLimitItem


@lru_cache(maxsize=256)
def reject_tokens(rate: object) -> None:
    """For a gate without quotas. A rate that has passed is remembered, as every request may bring its plan."""
    if any(each.namespace == TOKENS for each in parse_rate(str(rate))):
        raise ValueError(f"rate={rate!r} would limit nothing, as the gate sees no tokens: give it quotas=[...]")


def arrive(scheduler: Scheduler, store: Store, settings: Settings, request: Request, now: float) -> None:
    """Refuse it if its tenant has spent a rate, and else pass it to the scheduler. Called inside a transaction."""
    rates, parent = _rates_of(request, settings), request.parent
    # A run's children in its own class are part of the request that was charged.
    if not rates or (parent and parent.route.request_class is request.route.request_class):
        scheduler.arrive(request, now)
    elif blocked_for := store.rates.blocked_for(rates, request):
        scheduler.refuse(request, Reason.RATE_LIMITED, now, retry_after=blocked_for)
    else:
        scheduler.arrive(request, now)
        if request.state != REFUSED:
            store.rates.charge(rates, request)


def charge_tokens(store: Store, settings: Settings, run: Request, tokens: int) -> None:
    """Called inside a transaction."""
    if (rates := _rates_of(run, settings)) and any(rate.namespace == TOKENS for rate in rates):
        store.rates.charge(rates, run, tokens)


def _rates_of(request: Request, settings: Settings) -> "list[RateLimitItem] | None":
    plan = request.arrival.plan
    return parse_rate(str(plan.rate)) if plan and plan.rate else settings.rates.get(request.route.request_class.name)
