"""What a worker does on a shared store beyond the scheduler's own work. The store calls it."""

from .flows import NEW, PENDING, Request
from .scheduler import Scheduler


def confirm(scheduler: Scheduler, pending: list[Request]) -> None:
    """The store has granted these requests their slots."""
    for request in pending:
        if request.state == PENDING:
            scheduler.offer(request)
    scheduler.pending = [request for request in scheduler.pending if request.state == PENDING]


def retract(scheduler: Scheduler, now: float) -> None:
    """Every pending slot rests on rows that were out of date: decide them again."""
    pending = [request for request in scheduler.pending if request.state == PENDING]
    scheduler.pending = []
    for request in reversed(pending):
        if request.arrival.promised:
            request.keep_waiting(now)
        _give_back(scheduler, request)
    scheduler.dispatch(now)
    for request in pending:
        if request.state == NEW:
            scheduler.arrive(request, now)
        if request.state != PENDING:
            scheduler.outbox.append(request)


def review(scheduler: Scheduler, now: float) -> None:
    """Other workers' rows have changed: take what is ours, and give up what no longer fits."""
    pool, peers = scheduler.pool, scheduler.peers
    scheduler.dispatch(now)
    pool.caps_lowered = pool.caps_lowered and pool.is_over_a_cap()
    news, peers.has_news = peers.has_news, False
    if pool.waiting == peers.waiting or pool.caps_lowered:
        return
    for request_class in reversed(pool.classes):
        while request_class.waiting > request_class.rules.max_waiting or (
            request_class.waiting and pool.waiting > pool.rules.max_waiting
        ):
            last = peers.last_waiter(request_class, agreed=True)
            if not isinstance(last, Request):
                # Without news, two workers that disagreed would wake each other for ever.
                if last and news:
                    peers.to_wake.add(last.worker)
                return
            if last.arrival.promised:
                return
            scheduler.displace(last, now)
            news = True
    scheduler.trim(pool.classes, now, changed=news)


def revoke_untaken(scheduler: Scheduler, now: float) -> None:
    """A blocked event loop cannot start its waiters, so let other workers have the slots that they were offered."""
    pool = scheduler.pool
    if scheduler.peers.waiting and scheduler.peers.have_waiters():
        overdue = now - scheduler.peers.keep_slot_for()
        for request in list(pool.offered):
            if request.started < overdue and request.has_queued():
                _give_back(scheduler, request)
                scheduler.responsive = False


def _give_back(scheduler: Scheduler, request: Request) -> None:
    scheduler.pool.release(request)
    request.state = NEW
    if request.has_queued():
        scheduler.enqueue(request, first=True)
