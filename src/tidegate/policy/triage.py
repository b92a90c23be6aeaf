"""Who may wait, who gives way, and when the others should come back. Nothing here moves a request."""

from collections.abc import Callable, Iterator
from math import inf

from ..errors import Reason
from .flows import QUEUED, Flow, Request
from .forecast import Forecast, Work
from .lanes import Lane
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
        lane = route.lane
        request.start_by = patient_until = max(request.patient_until(), now)
        if request.crowded and self._pool.room(lane) > 0:
            return None
        ahead = forecast.ahead(flow, 1 + flow.waiting - (0 if request.is_retry else flow.retries), now)
        request.estimated_wait = forecast.time_for(route, ahead, now)
        if patient_until == now:
            return Reason.QUEUE_FULL
        if request.parent or not (route.held or route.waiting):
            # A child can count on its parent's slot, whatever the queue. An idle route may always queue one probe,
            # or a bad estimate could lock it out for good.
            request.start_by = min(patient_until, request.deadline)
            return None
        request.start_by = min(patient_until, forecast.last_useful_start(request, now))
        if lane.waiting == flow.waiting and not flow.retries:
            # The whole queue is ahead of it, so one test does for both.
            fits = request.start_by > now and self._fits(
                lane, ahead, request.start_by - now, lane.correction.factor, now
            )
        else:
            fits = self._may_start_in_time(request, ahead, now) and not self._is_surplus(request, now)
        if fits or (request.start_by > now and _deserves_its_whole_wait(request)):
            return None
        by_deadline = request.start_by < patient_until and now + request.estimated_wait <= patient_until
        reason = Reason.DEADLINE_TOO_CLOSE if by_deadline else Reason.WAIT_TOO_LONG
        return None if lane.burst.reprieve(request, reason, now) else reason

    def end_reprieves(self, lane: Lane, now: float) -> Iterator[Request]:
        """Judge the class's reprieved waiters by their present places. The caller sheds each that is given."""
        for flow in list(lane.queued_flows):
            place = 1
            for waiter in [*flow.queues[0], *flow.queues[1]]:
                if waiter.reprieved_until != inf and lane.burst.until(waiter) <= now:
                    waiter.reprieved_until = inf
                    if not self._may_start_in_time(waiter, self.forecast.ahead(flow, place, now), now):
                        yield waiter
                place += waiter.state == QUEUED

    def surplus_waiter(self, lane: Lane, now: float) -> Request | Elsewhere | None:
        """The class's last waiter, if the queue is too long."""
        last = self._peers.last_waiter(lane) if lane.waiting > 0 else None
        if isinstance(last, Request):
            if last.parent or _deserves_its_whole_wait(last) or (last.route.waiting == 1 and not last.route.held):
                return None
            seconds = last.start_by - now
        elif last:
            seconds = lane.max_wait
        else:
            return None
        return (
            None
            if self._fits(lane, self.forecast.whole_queue(lane, now), seconds, lane.correction.factor, now)
            else last
        )

    def is_full(self, request: Request) -> bool:
        pool, lane = self._pool, request.route.lane
        return request.crowded or lane.waiting >= lane.rules.max_waiting or pool.waiting >= pool.rules.max_waiting

    def gives_way_to(self, request: Request) -> Request | Elsewhere | None:
        """The waiter that gives up its place for `request` in a full queue, if any."""
        own = request.route.lane
        for lane in reversed([own] if own.waiting >= own.rules.max_waiting else self._pool.lanes[own.rank :]):
            # Only one of this worker's own waiters can free one of its threads.
            last = self._peers.last_waiter(lane, request if lane is own else None, here=request.crowded, agreed=True)
            if last is not None and last is not request:
                return last
        return None

    def outlook(self, lane: Lane, now: float) -> tuple[bool, float]:
        """Whether a first attempt that arrived now would be accepted on `lane`'s busiest route, and its wait."""
        if self._pool.room(lane) > 0:
            return True, 0.0
        route = max(lane.routes.values(), key=lambda route: (route.waiting, route.held))
        request = Request(route, None, now, now + lane.deadline)
        request.flow = route.flows.get(None) or Flow(route, None)
        refusal = self.judge(request, now) or (self.is_full(request) and not self.gives_way_to(request))
        return not refusal and request.reprieved_until == inf, request.estimated_wait

    def tell_when_to_return(self, request: Request, now: float, *, at_door: bool) -> None:
        """Wait out the queue, and the callers who were told to return before this one."""
        flow = request.flow
        place = flow.waiting + 1
        # On arrival, `judge` has just estimated this very wait, unless the request would have passed retries.
        if not (at_door and request.estimated_wait) or flow.retries:
            request.estimated_wait = self.forecast.wait(flow, place, now)
        wait = request.estimated_wait
        # Every worker makes promises of its own.
        promised = max(flow.promised_until - now, 0.0) + wait / place * self._peers.workers
        # The more run times vary, the longer until a slot is likely free.
        likely = max(wait, promised) * (1 + min(1.0, flow.route.distribution().spread))
        # A caller who stays away until too little of its deadline is left has no attempt at all.
        affordable = self.forecast.last_useful_start(request, now) - now
        likely = max(wait, min(likely, affordable / _JITTER))
        flow.promised_until = now + min(promised, LONGEST_RETRY_AFTER)
        # Without evidence, a second is the least that every client understands.
        soonest = min(likely or 1.0, LONGEST_RETRY_AFTER / _JITTER)
        request.retry_after = soonest * (1 + self._random() * (_JITTER - 1))

    def _may_start_in_time(self, request: Request, ahead: Work, now: float) -> bool:
        lane = request.route.lane
        factor = max(1.0, lane.correction.factor)
        return request.start_by > now and self._fits(lane, ahead, request.start_by - now, factor, now)

    def _is_surplus(self, arrival: Request, now: float) -> bool:
        """Whether the queue would be too long with `arrival`, and it would be the first to be shed."""
        lane = arrival.route.lane
        queue = self.forecast.whole_queue(lane, now, arrival)
        fits = self._fits(lane, queue, arrival.start_by - now, lane.correction.factor, now)
        return not fits and self._peers.last_waiter(lane, arrival) is arrival

    def _fits(self, lane: Lane, work: Work, seconds: float, factor: float, now: float) -> bool:
        # Without a waiter, the next free slot would stand idle.
        if work.starts <= 1:
            return True
        places = self.forecast.places(lane, work, max(seconds, 0.0), now)
        if places != inf:
            lane.correction.places = max(places, 1.0)
        return work.starts <= factor * places


def _deserves_its_whole_wait(request: Request) -> bool:
    """Quick refusals would use up a caller's attempts during a burst that it could have outlasted."""
    return request.attempt > 1 and not request.route.lane.correction.is_shortened()
