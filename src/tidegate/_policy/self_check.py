"""Finds out whether refusals were needless or late, and tells each class's `Correction`."""

from . import queues
from .flows import ClassState, Request
from .forecast import Forecast
from .peers import Peers
from .pool import Pool
from .tally import LATE_REFUSALS, NEEDLESS_REFUSALS


class SelfCheck:
    """A tenant at its cap could not have used a free slot, so its refusals say nothing about the class's queue."""

    def __init__(self, pool: Pool, peers: Peers, forecast: Forecast) -> None:
        self._pool, self._peers, self._forecast = pool, peers, forecast
        # Classes that have refused requests, until it is clear whether they had to.
        self.in_doubt: dict[ClassState, None] = {}

    def note_early_refusal(self, request: Request, now: float) -> None:
        if request.flow.owner.room() > 0 and (until := self._could_wait_until(request, now)) > now:
            request_class = request.route.request_class
            request_class.correction.note_refusal(until, request.attempt)
            self.in_doubt[request_class] = None

    def note_time_out(self, request: Request, now: float) -> None:
        request_class = request.route.request_class
        request_class.tally[LATE_REFUSALS] += 1.0
        if request.flow.owner.room() > 0:
            request_class.correction.note_time_out(self._peers.workers)
            if (until := self._could_wait_until(request, now)) > now:
                request_class.correction.remember(until)
            self.in_doubt[request_class] = None

    def _could_wait_until(self, request: Request, now: float) -> float:
        """Its latest start, had the gate allowed it a poor chance to finish, and let its first attempt wait."""
        request_class, until = request.route.request_class, request.start_by
        if until < (waits_until := request.waits_until()) and request_class.is_in_lasting_overload(now):
            until = min(waits_until, self._forecast.last_useful_start(request, now, overloaded=False))
        if request.attempt > 1 and request_class.correction.has_refused():
            until += request_class.max_wait
        return until

    def note_free_slot(self, now: float) -> None:
        """If the slot is about to pass a class by, a request that the class refused could have had it."""
        pool = self._pool
        if pool.demand is not None:
            pool.demand.review(pool.classes, now)
        for request_class in list(self.in_doubt):
            if request_class.quota_is_busy:
                continue  # its tokens keep for the next run
            this_and_higher = pool.classes[: request_class.rank + 1]
            if (room := pool.room(request_class)) > 0 and not any(map(self._could_use_a_slot, this_and_higher)):
                busy = sum(each.held for each in this_and_higher)
                unused = max(room, min(request_class.cap - request_class.held, pool.limit - busy)) / request_class.cap
                correction = request_class.correction
                request_class.tally[NEEDLESS_REFUSALS] += correction.note_free_slot(now, unused, self._peers.workers)
                if not correction.is_overloaded():
                    del self.in_doubt[request_class]

    def _could_use_a_slot(self, request_class: ClassState) -> bool:
        if not (request_class.waiting and self._pool.counts_more_than_slots):
            return request_class.waiting > 0
        return queues.next_flow(request_class) is not None or self._peers.have_waiters(request_class)
