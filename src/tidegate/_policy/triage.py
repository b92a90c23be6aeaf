"""Who may wait, who gives way, and when the others should come back. Nothing here moves a request."""

from collections.abc import Callable, Iterator
from math import inf

from .._config.errors import Reason
from .flows import QUEUED, Arrival, ClassState, Flow, Request
from .forecast import Forecast, Work
from .peers import Elsewhere, Peers
from .pool import Pool

LONGEST_RETRY_AFTER = 60.0
_JITTER = 1.5


class Triage:
    def __init__(self, pool: Pool, peers: Peers, random: Callable[[], float]) -> None:
        self._pool = pool
        self._peers = peers
        self._random = random
        self.forecast = Forecast(pool)

    def judge(self, request: Request, now: float) -> Reason | None:
        """Set the request's predicted wait and start-by time, and say why it should not wait, if so."""
        flow, route, forecast = request.flow, request.route, self.forecast
        request_class = route.request_class
        request.start_by = waits_until = max(request.waits_until(), now)
        if request.arrival.on_last_thread and self._pool.room(request_class) > 0 and flow.owner.room() > 0:
            return None
        place = 1 + flow.waiting - (0 if request.is_retry else flow.retries)
        ahead = forecast.ahead(flow, place, now)
        request.place, request.estimated_wait = ahead.starts, forecast.wait(flow, place, now, ahead=ahead)
        if waits_until == now:
            return Reason.QUEUE_FULL
        if request.parent or _is_probe(request):
            # A child can count on its parent's slot, whatever the queue.
            request.start_by = min(waits_until, request.deadline)
            return None
        overloaded = request_class.is_in_lasting_overload(now)
        request.start_by = min(waits_until, forecast.last_useful_start(request, now, overloaded=overloaded))
        if request_class.waiting == flow.waiting and not flow.retries and flow.owner.cap == inf:
            # The whole queue is ahead of it, so one test does for both.
            fits = request.start_by > now and self._fits(
                request_class, ahead, request.start_by - now, request_class.correction.factor, now
            )
        else:
            fits = self._may_start_in_time(request, place, ahead, now) and not self._is_surplus(request, now)
        if fits or (request.start_by > now and _deserves_its_whole_wait(request)):
            return None
        by_deadline = request.start_by < waits_until and now + request.estimated_wait <= waits_until
        reason = Reason.DEADLINE_TOO_CLOSE if by_deadline else Reason.WAIT_TOO_LONG
        return None if reprieve(request, reason, now) else reason

    def end_reprieves(self, request_class: ClassState, now: float) -> Iterator[Request]:
        """Judge the class's reprieved waiters by their present places. The caller sheds each that is given."""
        for flow in list(request_class.queued_flows):
            place = 1
            for waiter in [*flow.queues[0], *flow.queues[1]]:
                if waiter.reprieved_until != inf and burst_ends(waiter) <= now:
                    waiter.reprieved_until = inf
                    if not self._may_start_in_time(waiter, place, self.forecast.ahead(flow, place, now), now):
                        yield waiter
                place += waiter.state == QUEUED

    def surplus_waiter(self, request_class: ClassState, now: float) -> Request | Elsewhere | None:
        """The class's last waiter, if the queue is too long."""
        last = self._peers.last_waiter(request_class) if request_class.waiting > 0 else None
        if isinstance(last, Request):
            if last.parent or last.arrival.promised or _is_probe(last) or _deserves_its_whole_wait(last):
                return None
            seconds = last.start_by - now
        elif last:
            seconds = request_class.max_wait
        else:
            return None
        queue = self.forecast.whole_queue(request_class, now)
        return None if self._fits(request_class, queue, seconds, request_class.correction.factor, now) else last

    def is_full(self, request: Request) -> bool:
        pool, request_class = self._pool, request.route.request_class
        return (
            request.arrival.on_last_thread
            or request_class.waiting >= request_class.rules.max_waiting
            or pool.waiting >= pool.rules.max_waiting
        )

    def gives_way_to(self, request: Request) -> Request | Elsewhere | None:
        """The waiter that gives up its place for `request` in a full queue, if any."""
        own = request.route.request_class
        classes = [own] if own.waiting >= own.rules.max_waiting else self._pool.classes[own.rank :]
        for request_class in reversed(classes):
            # Only one of this worker's own waiters can free one of its threads.
            last = self._peers.last_waiter(
                request_class,
                request if request_class is own else None,
                here=request.arrival.on_last_thread,
                agreed=True,
            )
            if isinstance(last, Elsewhere) or (last and last is not request and not last.arrival.promised):
                return last
        return None

    def outlook(self, request_class: ClassState, now: float) -> tuple[bool, float]:
        """Whether a first attempt that arrived now would be accepted on the class's busiest route, and its wait."""
        if self._pool.room(request_class) > 0:
            return True, 0.0
        route = max(request_class.routes.values(), key=lambda route: (route.waiting, route.held))
        request = Request(Arrival(route, None, now, now + request_class.deadline))
        request.flow = route.flows.get(None) or Flow(route, None)
        refusal = self.judge(request, now) or (self.is_full(request) and not self.gives_way_to(request))
        return not refusal and request.reprieved_until == inf, request.estimated_wait

    def tell_when_to_return(self, request: Request, now: float, *, on_arrival: bool) -> None:
        """Wait out the queue, and the callers who were told to return before this one."""
        flow = request.flow
        place = flow.waiting + 1
        # On arrival, `judge` has just estimated this very wait, unless the request would have passed retries.
        if not (on_arrival and request.estimated_wait) or flow.retries:
            request.estimated_wait = self.forecast.wait(flow, place, now)
        wait = request.estimated_wait
        # Every worker makes promises of its own.
        promised = max(flow.promised_until - now, 0.0) + wait / place * self._peers.workers
        # The more run times vary, the longer until a slot is likely free.
        likely = max(wait, promised) * (1 + min(1.0, flow.route.distribution().spread))
        # A caller who stays away until too little of its deadline is left has no attempt at all.
        affordable = self.forecast.last_useful_start(request, now, overloaded=True) - now
        likely = max(wait, min(likely, affordable / _JITTER))
        flow.promised_until = now + min(promised, LONGEST_RETRY_AFTER)
        # Without evidence, a second is the least that every client understands.
        soonest = min(likely or 1.0, LONGEST_RETRY_AFTER / _JITTER)
        request.retry_after = soonest * (1 + self._random() * (_JITTER - 1))

    def _may_start_in_time(self, request: Request, place: int, ahead: Work, now: float) -> bool:
        request_class, seconds = request.route.request_class, request.start_by - now
        return (
            seconds > 0
            and self._fits(request_class, ahead, seconds, max(1.0, request_class.correction.factor), now)
            and self.forecast.fits_under_cap(request.flow, place, seconds, now)
        )

    def _is_surplus(self, arrival: Request, now: float) -> bool:
        """Whether the queue would be too long with `arrival`, and it would be the first to be shed."""
        request_class = arrival.route.request_class
        queue = self.forecast.whole_queue(request_class, now, arrival)
        fits = self._fits(request_class, queue, arrival.start_by - now, request_class.correction.factor, now)
        return not fits and self._peers.last_waiter(request_class, arrival) is arrival

    def _fits(self, request_class: ClassState, work: Work, seconds: float, factor: float, now: float) -> bool:
        # Without a waiter, the next free slot would stand idle.
        if work.starts <= 1:
            return True
        places = self.forecast.places(request_class, work, max(seconds, 0.0), now)
        if places != inf:
            request_class.correction.places = max(places, 1.0)
        return work.starts <= factor * places


def burst_ends(request: Request) -> float:
    return request.route.request_class.burst.until(request.route.distribution().capped_mean)


def reprieve(request: Request, reason: Reason, now: float) -> bool:
    """Put off a refusal for `reason` until the request is judged again, if its burst is that new."""
    if request.arrival.promised or not now < (until := burst_ends(request)) < request.start_by:
        return False
    if request.reprieved_until == inf:
        request.reprieved_until, request.reason = until, reason
    return True


def note_start(waiter: Request, now: float) -> None:
    request_class, times = waiter.route.request_class, waiter.route.distribution()
    request_class.burst.note_start(now, request_class.cap, times.capped_mean)
    whole = waiter.deadline - waiter.arrived
    if request_class.quota_is_busy and whole < inf:
        return request_class.correction.note_start_on_quota()
    least = min(waiter.deadline - waiter.start_by, max(whole / 2, whole - request_class.max_wait))
    request_class.correction.note_start(times, whole, waiter.deadline - now, least)


def _is_probe(request: Request) -> bool:
    """An idle route may queue one request, or a bad estimate could lock it out for good. A tenant gets one in all."""
    route, itself = request.route, request.state == QUEUED
    return (
        not route.held and route.waiting == itself and (request.tenant is None or request.flow.owner.waiting == itself)
    )


def _deserves_its_whole_wait(request: Request) -> bool:
    """Quick refusals would use up a caller's attempts during a burst that it could have outlasted."""
    is_shortened = request.route.request_class.correction.is_shortened()
    return request.attempt > 1 and not is_shortened and not request.arrival.promised
