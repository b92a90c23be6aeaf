"""How long a request would wait, and how long it can afford to."""

from math import exp, inf, sqrt

from .flows import Flow, Request, Route
from .lanes import SLOWER, Lane
from .pool import Pool
from .run_times import Curve

# The share of its chance to finish that a request keeps: in a burst, and under a standing overload.
KEEP_CALM = 0.8
KEEP_OVERLOADED = 0.97
# At a strain of 1, a request waits for as long as the pool takes to free this many slots.
QUEUE_TURNS = 6.5
# No strain refuses a wait that is below this share of the request's patience.
STANDING_PATIENCE = 0.05
# A request is refused unless its patience outlasts its predicted wait by this many standard errors.
CAUTION = 1.5


class Forecast:
    """Reads the pool. Costly estimates are made when first needed, and kept until they are out of date."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._running_mean = 0.0
        self._lane_means: dict[Lane, float] = {}
        self._slowness = 1.0
        self._measure_at = -inf
        self._measured_start = -inf

    def curve(self, route: Route, now: float, cheap: bool | None = None) -> Curve:
        """Of full or of degraded runs, or else of those that a waiter can count on."""
        times = route.usual_times() if cheap is None else route.cheap_times if cheap else route.run_times
        if now >= times.refit_at or times.unread > len(times.runs) >> 4:
            cheap = times is route.cheap_times
            flows = (flow for flow in self._pool.holding if flow.route is route)
            ages = [now - holder.started for flow in flows for holder in flow.holders if holder.cheap == cheap]
            times.refit(ages, None if route.cheap_times.runs else route.lane.rules.service_time)
            # Ages matter while there are few runs to go by.
            times.refit_at = now + times.curve.mean * (1 + len(times.runs)) / 8
        return times.curve

    def is_worth_waiting(self, request: Request, patience: float, now: float) -> bool:
        """Whether the request's predicted wait is likely to end within `patience`, and serves a purpose."""
        wait = request.estimated_wait
        gap = self._running_mean * self._slowness / self._pool.limit
        # The first few waiters are worth a risk, because without them a freed slot would stand idle.
        error = self.curve(request.route, now).spread * max(0.0, sqrt(wait * gap) - 1.5 * gap)
        if wait + CAUTION * error > patience:
            return False
        flow = request.flow
        # First attempts would overtake it until it gave up.
        if request.is_retry and flow.is_overloaded():
            return False
        # A queue that keeps the slots busy is long enough, and the harder the overload, the shorter that is.
        return wait * flow.total_strain() <= QUEUE_TURNS * gap or wait <= STANDING_PATIENCE * patience

    def blames_the_queue(self, request: Request, now: float) -> bool:
        """Whether losing this request says that the flow is overloaded, and not that its caller asked too much."""
        if request.is_retry or request.patience < request.route.lane.max_wait / 2:
            return False
        curve = self.curve(request.route, now)
        return request.deadline > request.arrived and (
            not curve.times or curve.chance(request.deadline - request.arrived) >= curve.finished[-1] / 2
        )

    def last_useful_start(self, request: Request, now: float) -> float:
        """The deadline, less the time that the request's route needs."""
        if request.deadline == inf:
            return inf
        keep = KEEP_OVERLOADED if request.flow.is_overloaded() else KEEP_CALM
        return request.deadline - self.curve(request.route, now).needs(request.deadline - now, keep)

    def wait(self, flow: Flow, place: int, now: float, cheap: bool | None = None) -> float:
        """The time until the waiter at `place` (from 1) in `flow` starts."""
        pool = self._pool
        route = flow.route
        lane = route.lane
        curve = self.curve(route, now, cheap)
        mean = curve.mean
        if now >= self._measure_at or (self._slowness > 1.5 and pool.last_start != self._measured_start):
            self._measure_running(now)
        running_mean = self._lane_means.get(lane, mean) if lane.held >= lane.cap else self._running_mean
        if not running_mean:
            return 0.0
        mean = mean or running_mean

        starts, work = self.ahead(flow, place, now, mean)
        wait = _drain_time(starts, work / starts, running_mean, lane.cap)
        if reserved := pool.reserves.get(lane):
            wait = min(wait, place * mean * (lane.backlogged + (not flow.waiting)) / reserved)
        # Later arrivals may overtake, so the flow may have fewer slots to drain it than the queue suggests.
        wait = max(wait, (place - 1) * mean / self._share(flow, mean, now))
        if route.waiting > flow.waiting and lane.held > route.held:
            # Other routes' arrivals may overtake the whole route, whose other tenants then have only its share.
            slots = max(1, route.held, lane.held / max(2, len(lane.backlogged_routes)))
            wait = max(wait, (_starts_on_route(flow, place) - place) * mean / slots)
        # Where run times vary, a few long waits lift the mean above the usual wait by a third of a turn.
        return wait * (1 - min(1.0, curve.spread) / (3 * starts)) * self._slowness

    def ahead(self, flow: Flow, place: int, now: float, mean: float | None = None) -> tuple[float, float]:
        """The starts up to and including that of the waiter at `place` in `flow`, and the work in them."""
        pool, lane = self._pool, flow.route.lane
        mean = mean or self.curve(flow.route, now).mean or 1.0
        starts = own_starts = _starts_on_route(flow, place)
        work = starts * mean
        turns = place + flow.held
        for rival in lane.backlogged_routes:
            if rival is not flow.route:
                rival_mean = self.curve(rival, now).mean or self._running_mean or mean
                ahead: float = turns * rival.backlogged
                if rival.held:
                    lead = own_starts + flow.route.held - rival.held
                    ahead = _starts_on_rival(rival, turns, lead, mean / rival_mean)
                if ahead > rival.waiting:
                    ahead = rival.waiting
                starts += ahead
                work += ahead * rival_mean
        for higher in pool.lanes[: lane.rank]:
            if higher.waiting and higher.held < higher.cap:
                starts += higher.waiting
                work += self._queued_work(higher, now)
        return starts, work

    def _queued_work(self, lane: Lane, now: float) -> float:
        work = 0.0
        for route in lane.backlogged_routes:
            work += route.waiting * (self.curve(route, now).mean or self._running_mean)
        return work

    def _share(self, flow: Flow, mean: float, now: float) -> float:
        """The slots that drain `flow`: all that it may use at first, then what it is seen to get."""
        pool = self._pool
        lane = flow.route.lane
        seen = float(lane.cap)
        if flow.waiting:
            higher_held = sum(higher.held for higher in pool.lanes[: lane.rank]) if lane.rank else 0
            contenders = max(lane.backlogged, 1 + (lane.held > flow.held))
            seen = max(flow.held, min(pool.limit - higher_held, lane.cap) / contenders, 0.01)
        if flow.share > lane.cap:
            flow.share = lane.cap
        elif now > flow.share_at:
            flow.share = seen + (flow.share - seen) * exp((flow.share_at - now) / mean)
        flow.share_at = now
        return flow.share

    def _measure_running(self, now: float) -> None:
        """Find the mean run time of the work in progress, and how far stuck runs slow the pool down."""
        pool = self._pool
        lanes: dict[Lane, tuple[int, float]] = {}
        slowed_by = 0.0
        for flow in pool.holding:
            route = flow.route
            runs, rate = lanes.get(route.lane, (0, 0.0))
            full = self.curve(route, now, False)
            cheap = self.curve(route, now, True) if route.cheap_times.runs else full
            for holder in flow.holders:
                curve = cheap if holder.cheap else full
                if curve.mean > 0:
                    runs, rate = runs + 1, rate + 1 / curve.mean
                    if (overdue := now - holder.started - curve.longest) > 0:
                        slowed_by += 1 / curve.mean - 1 / (curve.mean + overdue)
            elsewhere, mean = flow.held - len(flow.holders), (cheap if route.cheap_share > 0.5 else full).mean
            if elsewhere and mean > 0:
                runs, rate = runs + elsewhere, rate + elsewhere / mean
            if runs:
                lanes[route.lane] = runs, rate
        self._lane_means = {lane: runs / rate for lane, (runs, rate) in lanes.items()}
        usual_rate = sum(rate for _, rate in lanes.values())
        self._running_mean = mean = sum(runs for runs, _ in lanes.values()) / usual_rate if lanes else 0.0
        rate = usual_rate - slowed_by
        # If even the newest run has outlasted the mean, runs now take at least that long.
        self._slowness = max(usual_rate / rate, (now - pool.last_start) / mean) if rate > 0 else 1.0
        self._measure_at = now + mean / 16
        self._measured_start = pool.last_start


def _starts_on_route(flow: Flow, place: int) -> float:
    """The waiter's place, and the starts of the other tenants for as long as they hold no more slots than its own."""
    route = flow.route
    if route.waiting == flow.waiting:
        return place
    rivals = route.backlogged - bool(flow.waiting)
    turns = rivals * (place + flow.held) - (route.backlogged_held - flow.filed_held)
    return place + min(route.waiting - flow.waiting, max(0, turns))


def _starts_on_rival(rival: Route, level: int, route_lead: float, pace: float) -> float:
    """The starts of a route whose runs end `pace` times as often as the waiter's, until the waiter starts.

    By then the waiter's flow will hold `level` slots, and its route `route_lead` more than the rival does now.
    """
    flows = rival.backlogged
    turns = max(0.0, level - rival.backlogged_held / flows)
    per_turn = flows * pace if rival.backlogged_held >= flows else flows
    if pace * SLOWER > 1:
        return turns * per_turn
    # In the last turn its flows hold as many slots as the waiter's, so it gives way unless the route holds fewer.
    return min(turns * per_turn, max((turns - 1) * per_turn, route_lead * pace, 0.0))


def _drain_time(starts: float, queued_mean: float, running_mean: float, slots: int) -> float:
    """The time until `starts` slots have come free: first from the work in progress, then from queued work."""
    wait = (min(starts, slots) * running_mean + max(0.0, starts - slots) * queued_mean) / slots
    if queued_mean < 0.9 * running_mean:
        # Each slot that passes to quicker work comes free again sooner, so the rate of starts grows.
        growth = 1 / queued_mean - 1 / running_mean
        gap = running_mean / slots
        ramp = (sqrt(1 + 2 * growth * gap * (starts - 1)) - 1) / growth
        wait = min(wait, gap + max(ramp, (starts - 1) * queued_mean / slots))
    return wait
