"""How much work is ahead of a request, and how much of it the slots will get through in time."""

from math import inf, sqrt
from typing import NamedTuple

from . import order
from .flows import ClassState, Flow, Request, Route
from .pool import Pool
from .rows import SURPLUS
from .run_times import NEWEST, Distribution, RunTimes

# A queue may be this many standard deviations longer than the starts that are expected in time.
_LUCK = 3.0
# The share of its chance to finish that a waiter keeps. A poor chance is better than an idle slot, but in a lasting
# overload there is always a newer request for the slot.
_KEEP = 0.2
_KEEP_OVERLOADED = 0.95
# Of more runs on one route, a sample tells as much.
_MOST_RUNS_READ = 128
# For each so many runs, what was read of them is kept for at least this many seconds.
_KEEP_FOR = 0.005


class Work(NamedTuple):
    """Requests that have yet to start."""

    starts: float
    mean: float  # of their run times, in seconds
    variance: float  # of their run times, over the square of the mean
    evidence: float  # the number of runs that those two rest on
    least_mean: float = 0.0  # the mean, if a slow spell that has just begun ends now


class _Slots(NamedTuple):
    """What the runs in progress will leave to a class within its horizon."""

    total: int
    ends: float  # the number of runs that are expected to end
    free: float  # the seconds for which their slots will then be free, in all
    share: float  # of both, that is left by higher classes
    stale_at: float
    changes: int


class Forecast:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._slots: dict[ClassState, _Slots] = {}

    def last_useful_start(self, request: Request, now: float, *, overloaded: bool) -> float:
        """The deadline, less the time that the request's route needs."""
        if request.deadline == inf:
            return inf
        keep = _KEEP_OVERLOADED if overloaded else _KEEP
        return request.deadline - request.route.distribution().needs(request.deadline - now, keep)

    def places(self, request_class: ClassState, work: Work, seconds: float, now: float) -> float:
        """The most requests like `work` that could start within `seconds`, with luck."""
        if self._waits_for_tokens(request_class) and seconds < inf:
            # Runs differ about as much as they cost, and so do the corrections of what the running ones owe.
            expected = 1 + (seconds - request_class.quota_wait) / request_class.seconds_per_run
            return max(0.0, expected + _LUCK * sqrt(1 + max(expected, 0.0)))
        if not work.least_mean or seconds == inf:
            return inf
        slots = self._measure(request_class, now)
        scale = slots.share * seconds / request_class.horizon
        expected, ends = _expected_starts(slots, work.least_mean, work.variance) * scale, slots.ends * scale
        if not ends:
            return 0.0
        # Chance decides which runs end, though no more than all of them can.
        which_end = min(ends * (1 - ends / slots.total), ((slots.total / ends - 1) * expected / _LUCK) ** 2)
        # It also decides how long the next runs take, and how long the measured ones happened to take.
        how_long = work.variance * (expected - ends + expected * expected / (1 + work.evidence))
        return expected + _LUCK * sqrt(max(0.0, which_end) + how_long) + 0.5

    def wait(self, flow: Flow, place: int, now: float, cheap: bool | None = None, ahead: Work | None = None) -> float:
        """The time until the waiter at `place` (from 1) in `flow` starts."""
        wait = self._time_for(flow.route, ahead or self.ahead(flow, place, now, cheap), now)
        if flow.owner.cap == inf:
            return wait
        own = self._own_work(flow, place, now)
        # While the class has slots to spare, its other waiters are at their own caps and in nobody's way.
        wait = 0.0 if self._pool.room(flow.route.request_class) > 0 else wait
        return max(wait, own.starts * own.mean / flow.owner.cap)

    def fits_under_cap(self, flow: Flow, place: int, seconds: float, now: float) -> bool:
        """Whether enough of the tenant's own runs could end within `seconds`, with luck."""
        if flow.owner.cap == inf or not (own := self._own_work(flow, place, now)).mean:
            return True
        expected = flow.owner.cap * seconds / own.mean
        luck = _LUCK * sqrt(own.variance * (expected + expected * expected / (1 + own.evidence)))
        return own.starts <= flow.owner.cap + expected + luck

    def _waits_for_tokens(self, request_class: ClassState) -> bool:
        return request_class.quota_wait > 0 and self._pool.free_slots(request_class) > 0

    def _own_work(self, flow: Flow, place: int, now: float) -> Work:
        """The tenant's runs that must end before the waiter at `place` is below the cap."""
        owner, known = flow.owner, flow.route.distribution()
        ends = max(0.0, place + owner.waiting - flow.waiting - owner.room())
        if known.count:
            return Work(ends, known.capped_mean, known.spread**2, known.count)
        return Work(ends, min(now - owner.served_at, flow.route.request_class.horizon) if owner.held else 0.0, 1.0, 0)

    def _time_for(self, route: Route, work: Work, now: float) -> float:
        """The time until all of `work` has started."""
        request_class = route.request_class
        if self._waits_for_tokens(request_class):
            return request_class.quota_wait + (work.starts - 1) * request_class.seconds_per_run
        slots = self._measure(request_class, now)
        if not work.mean:
            return 0.0
        # Few runs may end within the horizon, and then it says little about the time between them.
        longest = max(request_class.horizon, route.distribution().mean / slots.total, now - self._pool.last_start)
        first = max(0.0, slots.total * request_class.horizon - slots.free) / (slots.ends * slots.total)
        each = request_class.horizon / _expected_starts(slots, work.mean, work.variance)
        return (min(first, longest) + (work.starts - 1) * min(each, longest)) / max(slots.share, 1 / slots.total)

    def ahead(self, flow: Flow, place: int, now: float, cheap: bool | None = None) -> Work:
        """The waiters that start before the one at `place` in `flow`, and that one."""
        route, owner = flow.route, flow.owner
        request_class = route.request_class
        counts: list[tuple[Route, float]] = [(route, place)]
        if request_class.waiting > flow.waiting:
            favour = order.favour_among({**request_class.backlogged_routes, route: None})
            for rival in request_class.backlogged_routes:
                if favour.rank(route) < favour.rank(rival):
                    continue
                own = rival.flows.get(flow.tenant)
                own_waiting, own_held = (own.waiting, own.counted_held) if own else (0, 0)
                # Other tenants go first for as long as they hold no more slots than this one will, for their weight.
                others = (rival.backlogged - (own.counted_weight if own else 0)) / owner.weight
                starts = others * (place + owner.held) - (rival.backlogged_held - own_held)
                starts = min(max(starts, 0), rival.waiting - own_waiting)
                counts.append((rival, starts + (own_waiting if rival is not route else 0)))
        return self._work(request_class, counts, now, cheap)

    def whole_queue(self, request_class: ClassState, now: float, arrival: Request | None = None) -> Work:
        counts: list[tuple[Route, float]] = [(route, route.waiting) for route in request_class.backlogged_routes]
        return self._work(request_class, [*counts, (arrival.route, 1)] if arrival else counts, now, None)

    def _work(
        self, request_class: ClassState, counts: list[tuple[Route, float]], now: float, cheap: bool | None
    ) -> Work:
        """Sum up so many waiters on each route, and the waiters of the classes that go before `request_class`."""
        pool = self._pool
        for higher in pool.ahead_of(request_class) if request_class.rank else ():
            counts += [(route, route.waiting) for route in higher.backlogged_routes]
        starts = seconds = least = squares = evidence = 0.0
        for route, count in counts:
            times, known = route.times(cheap), route.distribution(cheap)
            mean, spread = known.capped_mean / _speed_up(times, known), known.spread
            if route.held and not known.count:
                mean, spread = min(now - pool.last_start, request_class.horizon), 1.0
            starts += count
            seconds += count * mean
            least += count * times.quickest_lately(mean, known.horizon, now)
            squares += count * mean * mean * (1 + spread * spread)
            evidence += count * known.count
        if not seconds:
            return Work(starts, 0.0, 0.0, 0.0)
        variance = max(0.0, squares * starts / seconds / seconds - 1)
        return Work(starts, seconds / starts, variance, evidence / starts, least / starts)

    def _measure(self, request_class: ClassState, now: float) -> _Slots:
        """This reads every run in progress, so it is kept until a good part of them or of the time has changed."""
        pool = self._pool
        count = max(
            1,
            request_class.held
            if request_class.held >= request_class.cap
            else pool.held + max(0, pool.room(request_class)),
        )
        known = self._slots.get(request_class)
        if known and now < known.stale_at and pool.changes - known.changes + abs(count - known.total) <= count / 2:
            return known
        ends = free = higher = 0.0
        unseen, shortest = count, request_class.horizon if pool.holding else 0.0
        by_route: dict[Route, list[Flow]] = {}
        for flow in pool.holding:
            by_route.setdefault(flow.route, []).append(flow)
        for route, flows in by_route.items():
            if route.request_class is not request_class and request_class.held >= request_class.cap:
                continue
            unseen -= route.held
            higher += route.held if route.request_class.rank < request_class.rank else 0
            mean = route.distribution().capped_mean
            shortest = min(shortest, mean)
            holders = [holder for flow in flows for holder in flow.holders]
            sample = holders[:: 1 + len(holders) // _MOST_RUNS_READ]
            runs = [(len(holders) / len(sample), now - each.started, None if each.cheap else False) for each in sample]
            for flow in flows:
                if elsewhere := flow.held - len(flow.holders):
                    # Of runs in other workers, only the tenant's last start is known, and not even that of a sum.
                    last_start = pool.last_start if flow.tenant == SURPLUS else flow.owner.served_at
                    runs.append((elsewhere, now - last_start + mean / 2, None))
            for number, age, cheap in runs:
                times = route.distribution(cheap)
                speed = _speed_up(route.times(cheap), times)
                chance, seconds = times.ending(max(age, 0.0) * speed, request_class.horizon * speed)
                ends, free = ends + number * chance, free + number * seconds / speed
        # The other slots are on their way to a waiter, or belong to a class that only other workers know.
        ends, free = ends + unseen, free + unseen * request_class.horizon
        # Higher classes are expected to keep their slots for as long again as they have kept this one waiting.
        lasting = min(1.0, (now - request_class.queued_since) / request_class.horizon) if request_class.waiters else 0.0
        share = min(1 - lasting * higher / count, request_class.cap / count)
        stale_at = now + max(shortest / NEWEST, pool.held // _MOST_RUNS_READ * _KEEP_FOR)
        known = self._slots[request_class] = _Slots(count, ends, free, share, stale_at, pool.changes)
        return known


def _speed_up(times: RunTimes, known: Distribution) -> float:
    """After a slow spell, the newest runs show the recovery long before the whole window does."""
    slowest_now = times.pace(known.horizon) * (1 + _LUCK * known.spread / sqrt(NEWEST))
    return known.capped_mean / slowest_now if 0 < slowest_now < known.capped_mean else 1.0


def _expected_starts(slots: _Slots, mean: float, variance: float) -> float:
    """Each run that ends starts a waiter, and the time that it leaves free starts more."""
    runs = slots.free / mean / slots.ends
    # Renewal theory gives the first figure. The second is exact if equal runs start together.
    return slots.ends * (1 + max(runs + (variance - 1) / 2, runs // 1))
