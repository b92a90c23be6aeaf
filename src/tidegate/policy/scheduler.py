"""Every change of a request's state.

    NEW ──────────────────────▶ STARTED ──▶ ENDED
     ├──▶ QUEUED ──▶ OFFERED ──▶ ┘
     └───────┴──────────┴──────▶ REFUSED

1. A request takes a free slot at once, unless another class has reserved it.
2. Otherwise it gets a start-by time: the end of its patience, or the last start that is worth the work.
3. If its predicted wait passes that time, it is refused now. Under a standing overload, it is also refused if the
   queue is long enough to keep the slots busy without it.
4. A freed slot goes to a class below its reserve, else to the highest class; within it, to the flow that holds
   the fewest slots; within that, to first attempts before retries, oldest first.
5. When the queue is full or its end has become hopeless, the lowest class's longest flow gives up its last
   waiters. A waiter also leaves at its start-by time, or when its caller does.

When a call decides the fate of a queued request, that request goes to `outbox`, so that its owner can be woken.
"""

from bisect import bisect_left
from collections.abc import Callable

from ..errors import Reason
from .flows import ENDED, OFFERED, QUEUED, REFUSED, STARTED, Flow, Lane, Request
from .forecast import Forecast
from .pool import Pool
from .rules import Rules
from .tally import (
    BOUNDS,
    LATE,
    LATE_SECONDS,
    RUNNING,
    SERVICE_SECONDS,
    SERVICES,
    SHED,
    WAIT_SECONDS,
    WAITS,
)

LONGEST_RETRY_AFTER = 60.0


class Scheduler:
    def __init__(self, rules: Rules, random: Callable[[], float]) -> None:
        self.pool = Pool(rules)
        self.forecast = Forecast(self.pool)
        self.outbox: list[Request] = []
        self._random = random

    def arrive(self, request: Request, now: float) -> None:
        """Start, queue or refuse a new request."""
        pool = self.pool
        route = request.route
        lane = route.lane
        request.flow = route.flows.get(request.tenant) or pool.open_flow(route, request.tenant)
        if request.deadline <= now:
            self.refuse(request, Reason.EXPIRED, now)
        elif request.backlog > lane.max_wait:
            self.refuse(request, Reason.WAIT_TOO_LONG, now)
        elif (
            # Nobody who could use a free slot is waiting, because freed slots are handed on at once.
            ((pool.held < pool.unreserved and lane.held < lane.cap) or pool.room(lane) > 0) and not request.crowded
        ):
            pool.hold(request, now)
            self._start(request, now)
        else:
            self._queue_or_refuse(request, now)

    def resume(self, request: Request, now: float) -> None:
        """The owner of a queued or offered request has woken, by itself or because it was in `outbox`."""
        if request.state == OFFERED:
            if request.deadline <= now:
                self.leave(request, Reason.EXPIRED, now)
            else:
                self._start(request, now)
        elif request.state == QUEUED and request.start_by <= now:
            self.leave(request, self._too_late(request), now)

    def leave(self, request: Request, reason: Reason, now: float) -> None:
        """Withdraw a request, unless it has started or has been refused already."""
        if request.state == QUEUED:
            self.pool.dequeue(request)
            self.refuse(request, reason, now)
        elif request.state == OFFERED:
            self.pool.release(request)
            self.refuse(request, reason, now)
            self.dispatch(now)

    def finish(self, request: Request, complete: bool, now: float) -> None:
        """End a run and hand its slot on. Only a `complete` run shows how long the work takes."""
        if request.state != STARTED:
            return
        request.state = ENDED
        route = request.route
        seconds = now - request.started
        tally = route.lane.tally
        tally[RUNNING] -= 1.0
        tally[SERVICES + bisect_left(BOUNDS, seconds)] += 1.0
        tally[SERVICE_SECONDS] += seconds
        if now >= request.deadline:
            tally[LATE] += 1.0
            tally[LATE_SECONDS] += seconds
            if request.started > request.arrived:
                request.flow.note_loss()
        times = route.run_times
        if complete:
            times.runs.append((seconds, True))
            times.unread += 1
        else:
            times.add_unfinished(seconds)
        pool = self.pool
        pool.release(request)
        if pool.waiting:
            self.dispatch(now)

    def dispatch(self, now: float) -> None:
        """Offer every free slot that a waiter may take."""
        pool = self.pool
        while pool.held < pool.limit and (lane := self._next_lane()):
            request = lane.next_flow().head()
            assert request is not None
            pool.dequeue(request)
            if request.start_by < now:
                self.refuse(request, self._too_late(request), now)
            else:
                pool.hold(request, now)
                request.state = OFFERED
            self.outbox.append(request)

    def refuse(self, request: Request, reason: Reason, now: float, retry_after: float | None = None) -> None:
        """Shed a request that neither waits nor holds a slot."""
        request.state = REFUSED
        request.reason = reason
        route = request.route
        route.lane.tally[SHED[reason]] += 1.0
        if retry_after is not None:
            request.retry_after = request.estimated_wait = retry_after
        elif reason is not Reason.ABANDONED:
            if request.deadline > request.arrived:
                request.flow.note_loss()
            self._tell_when_to_return(request, now)

    def outlook(self, lane: Lane, now: float) -> tuple[bool, float]:
        """Whether a first attempt that arrived now would be accepted on `lane`'s busiest route, and its wait."""
        pool = self.pool
        if pool.room(lane) > 0:
            return True, 0.0
        route = max(lane.routes.values(), key=lambda route: (route.waiting, route.held))
        request = Request(route, None, now, now + lane.deadline)
        request.flow = route.flows.get(None) or Flow(route, None)
        refusal = self._judge(request, now) or (self._is_full(request) and not self._loser_to(request))
        return not refusal, request.estimated_wait

    def _start(self, request: Request, now: float) -> None:
        request.state = STARTED
        request.started = now
        waited = now - request.arrived
        tally = request.route.lane.tally
        tally[RUNNING] += 1.0
        if waited:
            tally[WAITS + bisect_left(BOUNDS, waited)] += 1.0
            tally[WAIT_SECONDS] += waited
        else:
            tally[WAITS] += 1.0

    def _queue_or_refuse(self, request: Request, now: float) -> None:
        pool = self.pool
        request.is_retry = request.attempt > 1 and pool.rules.retries_last
        reason = self._judge(request, now)
        if reason is None and self._is_full(request):
            if loser := self._loser_to(request):
                self._displace(loser, now)
            else:
                reason = Reason.QUEUE_FULL
        if reason:
            self.refuse(request, reason, now)
            return
        request.state = QUEUED
        pool.enqueue(request)
        if request.crowded:
            self.dispatch(now)
        self._displace_hopeless(request, now)

    def _judge(self, request: Request, now: float) -> Reason | None:
        """Set the request's predicted wait and start-by time, and say why it should not wait, if so."""
        flow, route = request.flow, request.route
        patient_until = request.arrived + min(route.lane.max_wait, request.patience)
        if request.crowded and self.pool.room(route.lane) > 0:
            request.start_by = max(patient_until, now)
            return None
        place = 1 + flow.waiting - (0 if request.is_retry else flow.retries)
        request.estimated_wait = wait = self.forecast.wait(flow, place, now)
        if patient_until <= now:
            return Reason.QUEUE_FULL
        if not (route.held or route.waiting):
            # An idle route may always queue one probe, or a bad estimate could lock it out for good.
            request.start_by = min(patient_until, request.deadline)
            return None
        if not self.forecast.is_worth_waiting(request, patient_until - now, now):
            return Reason.WAIT_TOO_LONG
        request.start_by = min(patient_until, self.forecast.last_useful_start(request, now))
        return Reason.DEADLINE_TOO_CLOSE if now + wait > request.start_by else None

    def _is_full(self, request: Request) -> bool:
        pool, lane = self.pool, request.route.lane
        return request.crowded or lane.waiting >= lane.rules.max_waiting or pool.waiting >= pool.rules.max_waiting

    def _loser_to(self, request: Request) -> Request | None:
        """The waiter that gives way to `request` in a full queue, if any."""
        own, own_lane = request.flow, request.route.lane
        lanes = [own_lane] if own_lane.waiting >= own_lane.rules.max_waiting else self.pool.lanes[own_lane.rank :]
        for lane in reversed(lanes):
            if lane.waiting:
                flow = lane.longest_flow()
                if lane is not own_lane or flow.waiting > own.waiting + 1:
                    return flow.tail()
                if own.retries and not request.is_retry:
                    return own.tail()
        return None

    def _displace_hopeless(self, arrival: Request, now: float) -> None:
        for lane in reversed(self.pool.lanes[arrival.route.lane.rank :]):
            while lane.waiting and self._displace_if_hopeless(lane.longest_flow(), arrival, now):
                pass
        while arrival.flow.retries and self._displace_if_hopeless(arrival.flow, arrival, now):
            pass

    def _displace_if_hopeless(self, flow: Flow, arrival: Request, now: float) -> bool:
        last = flow.tail()
        is_probe = flow.route.waiting == 1 and not flow.route.held
        if last is None or last is arrival or is_probe:
            return False
        if now + self.forecast.wait(flow, flow.waiting, now) <= last.start_by:
            return False
        self._displace(last, now)
        return True

    def _displace(self, request: Request, now: float) -> None:
        self.leave(request, Reason.DISPLACED, now)
        self.outbox.append(request)

    def _next_lane(self) -> Lane | None:
        pool = self.pool
        for lane, reserved in pool.reserves.items():
            if lane.waiters and lane.held < reserved:
                return lane
        for lane in pool.lanes:
            if lane.waiters and pool.room(lane) > 0:
                return lane
        return None

    def _too_late(self, request: Request) -> Reason:
        patient_until = request.arrived + min(request.route.lane.max_wait, request.patience)
        return Reason.EXPIRED if request.start_by < patient_until else Reason.WAIT_TOO_LONG

    def _tell_when_to_return(self, request: Request, now: float) -> None:
        """Wait out the queue, and the callers who were told to return before this one."""
        flow = request.flow
        place = flow.waiting + 1
        request.estimated_wait = wait = self.forecast.wait(flow, place, now)
        calm = 1 - flow.total_strain()
        # Under a standing overload newcomers take every slot, so there is no later turn to promise.
        promised = max(flow.promised_until - now, 0.0) + wait / place * calm
        flow.promised_until = now + min(promised, LONGEST_RETRY_AFTER)
        # The more run times vary, the longer until a slot is likely free.
        likely = max(wait, promised) * (1 + calm * min(1.0, flow.route.run_times.curve.spread) * 0.75)
        # Without evidence, a second is the least that every client understands.
        soonest = min(likely or 1.0, LONGEST_RETRY_AFTER / 1.5)
        request.retry_after = soonest * (1 + self._random() / 2)
