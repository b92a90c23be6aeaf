"""What a worker does on a shared store beyond the scheduler's own work. The store calls it."""

from .flows import CLAIMING, NEW, OFFERED, Request
from .peers import TURN
from .scheduler import Scheduler


def confirm(scheduler: Scheduler, claims: list[Request]) -> None:
    """The store has granted these claims."""
    for request in claims:
        if request.state == CLAIMING:
            request.state = OFFERED
            scheduler.outbox.append(request)


def retract(scheduler: Scheduler, now: float) -> None:
    """Every open claim rests on rows that were out of date: decide them again."""
    claims = [request for request in scheduler.claims if request.state == CLAIMING]
    scheduler.claims = []
    for request in reversed(claims):
        _give_back(scheduler, request)
    scheduler.dispatch(now)
    for request in claims:
        if request.state == NEW:
            scheduler.arrive(request, now)
        if request.state != CLAIMING:
            scheduler.outbox.append(request)


def review(scheduler: Scheduler, now: float) -> None:
    """Other workers' rows have changed: take what is ours, and give up what no longer fits."""
    pool, peers = scheduler.pool, scheduler.peers
    scheduler.dispatch(now)
    pool.caps_lowered = pool.caps_lowered and pool.is_over_a_cap()
    news, peers.has_news = peers.has_news, False
    if pool.waiting == peers.waiting or pool.caps_lowered:
        return
    for lane in reversed(pool.lanes):
        while lane.waiting > lane.rules.max_waiting or (lane.waiting and pool.waiting > pool.rules.max_waiting):
            last = peers.last_waiter(lane, agreed=True)
            if not isinstance(last, Request):
                # Without news, two workers that disagreed would wake each other for ever.
                if last and news:
                    peers.to_wake.add(last.worker)
                return
            scheduler.displace(last, now)
            news = True
    scheduler.trim(pool.lanes, now, changed=news)


def revoke_untaken(scheduler: Scheduler, now: float) -> None:
    """A blocked event loop cannot start its waiters, so let other workers have the slots that they were offered."""
    pool = scheduler.pool
    if scheduler.peers.waiting and scheduler.peers.have_waiters():
        offered = [each for flow in pool.holding for each in flow.holders if each.state == OFFERED]
        for request in offered:
            if now - request.started > TURN and request.has_queued():
                _give_back(scheduler, request)
                scheduler.responsive = False


def _give_back(scheduler: Scheduler, request: Request) -> None:
    scheduler.pool.release(request)
    request.state = NEW
    if request.has_queued():
        scheduler.enqueue(request, first=True)
