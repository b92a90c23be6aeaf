"""Who may wait, who gives way, and when the others should come back. Nothing here moves a request."""

from collections.abc import Callable

from ..errors import Reason
from .flows import Flow, Request
from .forecast import Forecast
from .lanes import Lane
from .peers import Peers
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
        flow, route = request.flow, request.route
        patient_until = request.patient_until()
        if request.crowded and self._pool.room(route.lane) > 0:
            request.start_by = max(patient_until, now)
            return None
        place = 1 + flow.waiting - (0 if request.is_retry else flow.retries)
        request.estimated_wait = wait = self.forecast.wait(flow, place, now)
        if patient_until <= now:
            return Reason.QUEUE_FULL
        if request.parent or not (route.held or route.waiting):
            # A child can count on its parent's slot, whatever the queue. An idle route may always queue one probe,
            # or a bad estimate could lock it out for good.
            request.start_by = min(patient_until, request.deadline)
            return None
        if not self.forecast.is_worth_waiting(request, patient_until - now, now):
            return Reason.WAIT_TOO_LONG
        request.start_by = min(patient_until, self.forecast.last_useful_start(request, now))
        return Reason.DEADLINE_TOO_CLOSE if now + wait > request.start_by else None

    def is_full(self, request: Request) -> bool:
        pool, lane = self._pool, request.route.lane
        return request.crowded or lane.waiting >= lane.rules.max_waiting or pool.waiting >= pool.rules.max_waiting

    def gives_way_to(self, request: Request) -> Flow | None:
        """The flow that gives up its last waiter for `request` in a full queue, if any."""
        own, own_lane = request.flow, request.route.lane
        lanes = [own_lane] if own_lane.waiting >= own_lane.rules.max_waiting else self._pool.lanes[own_lane.rank :]
        for lane in reversed(lanes):
            # Only one of this worker's own waiters can free one of its threads.
            flow = self._peers.longest_flow(lane, here=request.crowded)
            if flow is None:
                continue
            if lane is not own_lane or flow.waiting > own.waiting + 1:
                return flow
            if own.retries and not request.is_retry:
                last = own.tail()
                return own if not request.crowded or (last and last.is_retry) else None
        return None

    def hopeless(self, flow: Flow | None, now: float) -> Request | None:
        """The flow's last waiter, if it is this worker's and can no longer expect to start in time."""
        last = flow and self._peers.last_waiter(flow)
        if flow is None or not last or last.parent or (flow.route.waiting == 1 and not flow.route.held):
            return None
        return last if now + self.forecast.wait(flow, flow.waiting, now) > last.start_by else None

    def outlook(self, lane: Lane, now: float) -> tuple[bool, float]:
        """Whether a first attempt that arrived now would be accepted on `lane`'s busiest route, and its wait."""
        if self._pool.room(lane) > 0:
            return True, 0.0
        route = max(lane.routes.values(), key=lambda route: (route.waiting, route.held))
        request = Request(route, None, now, now + lane.deadline)
        request.flow = route.flows.get(None) or Flow(route, None)
        refusal = self.judge(request, now) or (self.is_full(request) and not self.gives_way_to(request))
        return not refusal, request.estimated_wait

    def tell_when_to_return(self, request: Request, now: float, *, at_door: bool) -> None:
        """Wait out the queue, and the callers who were told to return before this one."""
        flow = request.flow
        place = flow.waiting + 1
        # At the door, `judge` has just estimated this very wait, unless the request would have passed retries.
        if not (at_door and request.estimated_wait) or flow.retries:
            request.estimated_wait = self.forecast.wait(flow, place, now)
        wait = request.estimated_wait
        # Every worker makes promises of its own.
        promised = max(flow.promised_until - now, 0.0) + wait / place * self._peers.workers
        # The more run times vary, the longer until a slot is likely free.
        likely = max(wait, promised) * (1 + min(1.0, flow.route.run_times.curve.spread))
        if flow.is_overloaded():
            # Promises pile up without end, and only the overload's end brings a turn. So the caller stays away for
            # as long as it could have waited here.
            max_wait = flow.route.lane.max_wait
            affordable = min(max_wait, self.forecast.last_useful_start(request, now) - now)
            likely = max(wait, min(likely, affordable / _JITTER))
            promised = min(promised, max_wait)
        flow.promised_until = now + min(promised, LONGEST_RETRY_AFTER)
        # Without evidence, a second is the least that every client understands.
        soonest = min(likely or 1.0, LONGEST_RETRY_AFTER / _JITTER)
        request.retry_after = soonest * (1 + self._random() * (_JITTER - 1))
