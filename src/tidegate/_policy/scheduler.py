"""Every change of a request's state.

    NEW ──────────────────────────────────────▶ STARTED ──▶ ENDED
     ├──▶ QUEUED ──▶ (PENDING) ───▶ OFFERED ──▶ ┘
     └───────┴───────────┴─────────────┴──────▶ REFUSED

1. A request takes a free slot at once, unless another class has reserved it, its tenant is at its cap, or the
   quotas have too few tokens for another run (demand.py).
2. Otherwise it gets a start-by time: the end of its allowed wait, or the last start that is worth the work.
3. It is refused early only if more work is ahead of it than could start by then, even with luck (triage.py).
4. A freed slot goes to a class below its reserve, else to the highest class, and there to the first in order.py.
5. When the queue is full or too long, the lowest class gives up the last in that order. A waiter also leaves at
   its start-by time, or when its caller does. A reservation is judged once, and then leaves only at its deadline.
6. One child at a time borrows its parent's slot, and further children compete for free ones. So fan-out narrows
   under pressure, and cannot deadlock.

When a call decides the fate of a queued request, that request goes to `outbox`, so that its owner can be woken.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from math import inf

from .._config.errors import Reason
from .._config.rules import Rules
from . import degrading, order, queues
from .adaptive import AdaptiveLimit
from .flows import ENDED, NEW, NO_CAP, OFFERED, PENDING, QUEUED, REFUSED, STARTED, ClassState, Flow, Request, Route
from .peers import Elsewhere, Peers
from .pool import Pool
from .self_check import SelfCheck
from .tally import (
    BOUNDS,
    DEGRADED,
    LATE,
    LATE_SECONDS,
    RETRIES,
    RUNNING,
    SERVICE_SECONDS,
    SERVICES,
    SHED,
    WAIT_SECONDS,
    WAITS,
    new_tally,
    note_wait,
)
from .triage import Triage, burst_ends, note_start, reprieve


class Scheduler:
    def __init__(self, rules: Rules, random: Callable[[], float]) -> None:
        self.pool = Pool(rules)
        self.peers = Peers(self.pool)
        self.triage = Triage(self.pool, self.peers, random)
        self.outbox: list[Request] = []
        self._self_check = SelfCheck(self.pool, self.peers, self.triage.forecast)
        # While other workers' rows may be out of date, a slot that is taken is pending until the store confirms it.
        self.rows_are_current = True
        self.pending: list[Request] = []
        # The store counts so many slots for this worker, which can use them unasked until that instant.
        self.granted, self.granted_until = 0, -inf
        # False while this worker's waiters do not wake to take their slots.
        self.responsive = True
        # Runs that other workers have yet to learn from, if there are any workers to tell.
        self.samples: deque[tuple[Route, float, bool, bool]] | None = None
        self.adaptive = AdaptiveLimit(self.pool, rules.min_concurrency) if rules.min_concurrency else None

    def configure(self, rules: Rules, now: float) -> None:
        """Runs and waiters stay, even above the new limits, and waiters keep their start-by times."""
        pool, limit = self.pool, self.pool.limit
        shrunk = self.adaptive is not None and limit < pool.rules.concurrency
        pool.bound("backend", None)
        pool.configure(rules)
        self.adaptive = AdaptiveLimit(pool, rules.min_concurrency) if rules.min_concurrency else None
        if self.adaptive and shrunk:
            self.adaptive.adopt(limit)
        pool.caps_lowered = pool.is_over_a_cap()
        self.dispatch(now)

    def arrive(self, request: Request, now: float) -> None:
        """Start, queue or refuse a new request."""
        pool = self.pool
        route = request.route
        request_class = route.request_class
        flow = request.flow = route.flows.get(request.tenant) or pool.open_flow(route, request.tenant)
        plan = request.arrival.plan
        if (plan or pool.counts_more_than_slots) and pool.follow_plan(request_class, flow.owner, plan):
            self.dispatch(now)
        if pool.demand is not None:
            # Time alone makes room in a quota, and those who wait for it come first.
            self.dispatch(now)
        if request.attempt > 1:
            request.is_retry = pool.rules.retries_last
        if request.deadline <= now:
            self.refuse(request, Reason.EXPIRED, now)
        elif request.arrival.backlog > request_class.max_wait:
            self.refuse(request, Reason.WAIT_TOO_LONG, now)
        elif request.parent is not None and _can_lend(request.parent, request):
            self.let_in(request, now)
        elif (
            # Nobody in this worker who could use a free slot is waiting, because freed slots are handed on at once.
            (pool.held < pool.room_for_all or self._has_room(request))
            and not request.arrival.on_last_thread
            and (not pool.counts_more_than_slots or flow.owner.room() > 0)
            and (not self.peers.waiting or self.peers.let_pass(request, now))
        ):
            pool.hold(request, now)
            if not (self.rows_are_current or self._is_still_ours(request, now)):
                self._ask_store(request)
            elif request.arrival.promised:
                self.offer(request)
            else:
                self._start(request, now)
        else:
            self._queue_or_refuse(request, now)

    def let_in(self, request: Request, now: float) -> None:
        """Start a request whatever the limits."""
        route = request.route
        request.flow = route.flows.get(request.tenant) or self.pool.open_flow(route, request.tenant)
        if request.parent is not None and _can_lend(request.parent, request):
            request.lender, request.parent.borrower = request.parent, request
        else:
            self.pool.hold(request, now)
        if request.arrival.promised:
            self.offer(request)
        else:
            self._start(request, now)

    def offer(self, request: Request) -> None:
        """The request holds a slot, and starts when its owner calls `resume`."""
        if request.state != NEW:
            self.outbox.append(request)
        request.state = OFFERED
        if request.lender is None and not request.arrival.promised:
            self.pool.offered[request] = None
        if request.arrival.promised and request.lender is None:
            # Its owner may take seconds to come, and the slot must not look free meanwhile.
            request.route.request_class.tally[RUNNING] += 1.0

    def resume(self, request: Request, now: float) -> None:
        """The owner of a queued or offered request has woken, by itself or because it was in `outbox`."""
        if not self.responsive:
            self.responsive = True
            self.pool.changes += 1
            self.dispatch(now)
        if request.state == OFFERED:
            self.pool.offered.pop(request, None)
            if request.deadline <= now:
                self.leave(request, Reason.EXPIRED, now)
            else:
                self._start(request, now)
        elif request.state == QUEUED and request.start_by <= now:
            self.pool.dequeue(request)
            self._time_out(request, now)
        elif request.state == QUEUED and request.reprieved_until <= now:
            self._judge_again(request, now)
        if request.state == QUEUED and self.pool.demand is not None:
            self.dispatch(now)

    def leave(self, request: Request, reason: Reason, now: float, retry_after: float | None = None) -> None:
        """Withdraw a request, unless it has started or has been refused already."""
        if request.state == QUEUED:
            self.pool.dequeue(request)
            self.refuse(request, reason, now, retry_after)
        elif request.state in (PENDING, OFFERED):
            if request.state == OFFERED and request.arrival.promised and request.lender is None:
                request.route.request_class.tally[RUNNING] -= 1.0
            self.refuse(request, reason, now, retry_after)
            self._free(request, now)

    def finish(self, request: Request, complete: bool, now: float) -> None:
        """End a run and hand its slot on. Only a `complete` run shows how long the work takes."""
        if request.state != STARTED:
            return
        request.state = ENDED
        route = request.route
        seconds = now - request.started
        tally = route.request_class.tally
        tally[SERVICES + bisect_left(BOUNDS, seconds)] += 1.0
        tally[SERVICE_SECONDS] += seconds
        if now >= request.deadline:
            tally[LATE] += 1.0
            tally[LATE_SECONDS] += seconds
        route.learn(seconds, complete, request.cheap)
        if self.pool.demand is not None:
            self.pool.demand.end(request, complete)
        if self.samples is not None:
            self.samples.append((route, seconds, complete, request.cheap))
        if self.adaptive is not None and complete:
            self.adaptive.completed(request, self.peers.workers)
        # A child that outlives its parent keeps the slot.
        if request.borrower is None:
            self._free(request, now)
        elif lender := request.lender:
            request.borrower.lender, lender.borrower = lender, request.borrower
            request.lender = request.borrower = None
        if self.adaptive is not None:
            # The limit may have risen, even if no slot has come free.
            self.dispatch(now)

    def degrade(self, request: Request, now: float) -> bool:
        demand = self.pool.demand
        if demand is not None:
            demand.review(self.pool.classes, now)
            if not demand.has_room_to_degrade(request.route, now):
                return False
        if request.state == STARTED and degrading.decide(self.pool, self.triage.forecast, request, now):
            request.route.request_class.tally[DEGRADED] += 1.0
            if demand is not None:
                demand.degrade(request)
                self.dispatch(now)
        return request.cheap

    def enqueue(self, request: Request, *, first: bool = False) -> None:
        request.state = QUEUED
        self.pool.enqueue(request, first=first)
        if request.parent:
            self.adopt(request, request.parent)

    def adopt(self, waiter: Request, parent: Request) -> None:
        """Let `waiter` borrow the slot of `parent`, as soon as that is not lent to another."""
        waiter.parent = parent
        parent.waiting_children = parent.waiting_children or {}
        parent.waiting_children[waiter] = None
        self._lend(parent)

    def dispatch(self, now: float) -> None:
        """Offer every free slot that a waiter may take."""
        pool, peers = self.pool, self.peers
        while pool.held < pool.limit and self.responsive and (flow := self._next_flow(now)):
            request = flow.head()
            assert request is not None
            if peers.waiting and not peers.let_pass(request, now):
                break
            request = order.overdue_before(request, now) or request
            if pool.demand is not None and request.route.request_class.runs_allowed < pool.limit - pool.held:
                request = order.freshest_beside(request)
            pool.dequeue(request)
            if request.start_by < now:
                self._time_out(request, now)
                self.outbox.append(request)
                continue
            pool.hold(request, now)
            note_start(request, now)
            if self.rows_are_current:
                self.offer(request)
            else:
                self._ask_store(request)
        if peers.waiting and pool.held < pool.limit:
            peers.offer()

    def refuse(self, request: Request, reason: Reason, now: float, retry_after: float | None = None) -> None:
        """Shed a request that neither waits nor holds a slot."""
        on_arrival = request.state == NEW
        request.state = REFUSED
        request.reason = reason
        if request.arrival.optional:
            return
        route = request.route
        route.request_class.tally[SHED[reason]] += 1.0
        if request.attempt > 1:
            route.request_class.tally[RETRIES] += 1.0
        if retry_after is not None:
            request.retry_after = request.estimated_wait = retry_after
        elif reason is not Reason.ABANDONED:
            self.triage.tell_when_to_return(request, now, on_arrival=on_arrival)

    def displace(self, request: Request, now: float) -> None:
        """Shed a waiter for the sake of others."""
        self._shed_waiter(request, Reason.DISPLACED, now)

    def trim(self, classes: list[ClassState], now: float, *, changed: bool = True) -> None:
        """Shed the waiters for which these classes' queues are too long. Other workers are woken to shed theirs.

        They are woken only after a change, or two workers that disagreed would wake each other for ever.
        """
        for request_class in reversed(classes):
            while isinstance(last := self.triage.surplus_waiter(request_class, now), Request):
                wake_at = last.wake_at()
                if reprieve(last, Reason.DISPLACED, now):
                    if last.wake_at() < wake_at:
                        self.outbox.append(last)
                    break
                self._shed_waiter(last, last.reason, now)
                changed = True
            if changed and isinstance(last, Elsewhere):
                self.peers.to_wake.add(last.worker)

    def start_afresh(self) -> None:
        """Forget every request and every count, as a new worker would have none."""
        pool = self.pool
        self.peers.forget_all()
        for request in [each for request_class in pool.classes for each in request_class.waiters]:
            pool.dequeue(request)
            request.state, request.reason = REFUSED, Reason.ABANDONED
        for request in [each for flow in pool.holding for each in flow.holders]:
            pool.release(request)
            request.state = ENDED
        for request_class in pool.classes:
            request_class.tally, request_class.outage_cap = new_tally(), NO_CAP
        pool.bound("outage", None)
        pool.share_tenants_caps(None)
        if pool.demand is not None:
            pool.demand.start_afresh()
        self.outbox, self.pending, self.samples, self.granted = [], [], None, 0
        self.rows_are_current = self.responsive = True

    def _start(self, request: Request, now: float) -> None:
        request.state = STARTED
        request.started = now
        waited = now - request.arrived
        tally = request.route.request_class.tally
        if request.lender is None and not request.arrival.promised:
            tally[RUNNING] += 1.0
        if request.attempt > 1:
            tally[RETRIES] += 1.0
        if waited:
            tally[WAITS + bisect_left(BOUNDS, waited)] += 1.0
            tally[WAIT_SECONDS] += waited
            note_wait(tally, waited, now)
        else:
            tally[WAITS] += 1.0

    def _free(self, request: Request, now: float) -> None:
        """Give the request's slot back: to the parent that lent it, or else to the pool."""
        while (lender := request.lender) is not None:
            lender.borrower = None
            if lender.state == STARTED:
                self._lend(lender)
                return
            request = lender
        if request.state == ENDED:
            request.route.request_class.tally[RUNNING] -= 1.0
        pool = self.pool
        pool.release(request)
        if self._self_check.in_doubt:
            self._self_check.note_free_slot(now)
        if pool.waiting:
            self.dispatch(now)

    def _lend(self, parent: Request) -> None:
        children = parent.waiting_children
        while children and parent.borrower is None:
            del children[child := next(iter(children))]
            if child.state == QUEUED and _can_lend(parent, child):
                self.pool.dequeue(child)
                child.lender, parent.borrower = parent, child
                self.offer(child)

    def _is_still_ours(self, request: Request, now: float) -> bool:
        """A tenant's plan may have a cap or a rate, which only the store can check."""
        return (
            now < self.granted_until and self.pool.held - self.peers.held <= self.granted and not request.arrival.plan
        )

    def _ask_store(self, request: Request) -> None:
        request.state = PENDING
        self.pending.append(request)

    def _queue_or_refuse(self, request: Request, now: float) -> None:
        pool, triage, request_class = self.pool, self.triage, request.route.request_class
        if not request_class.waiters:
            request_class.queued_since = now
            # In a lasting overload the queue is short, and forms again and again.
            if not request_class.correction.is_shortened():
                request_class.burst.begin(pool.last_start)
        reason = Reason.QUEUE_FULL if request.arrival.optional else triage.judge(request, now)
        if reason is None and triage.is_full(request) and not self._make_room(request, now):
            reason = Reason.QUEUE_FULL
        if reason:
            self._refuse_early(request, reason, now)
            return
        if request.arrival.promised:
            request.keep_waiting(now)
        self.enqueue(request)
        if pool.held < pool.limit:
            self.dispatch(now)
        self.trim(pool.classes[request_class.rank :], now)

    def _make_room(self, request: Request, now: float) -> bool:
        last = self.triage.gives_way_to(request)
        if last is None:
            return False
        if isinstance(last, Request):
            self.displace(last, now)
            return True
        if request.arrival.promised:
            return False
        # Until another worker has given way, the queue is over its cap. This worker's part of it never is.
        self.peers.to_wake.add(last.worker)
        return self.pool.waiting - self.peers.waiting < self.pool.rules.max_waiting

    def _judge_again(self, request: Request, now: float) -> None:
        """A reprieve has run out. Unless the burst goes on, that ends the reprieves of the whole class."""
        request_class = request.route.request_class
        if (until := burst_ends(request)) > now:
            request.reprieved_until = until
            return
        for waiter in self.triage.end_reprieves(request_class, now):
            self._shed_waiter(waiter, waiter.reason, now)
        self.trim([request_class], now)

    def _shed_waiter(self, request: Request, reason: Reason, now: float) -> None:
        self.pool.dequeue(request)
        self._refuse_early(request, reason, now)
        self.outbox.append(request)

    def _refuse_early(self, request: Request, reason: Reason, now: float) -> None:
        """Refuse a request that might have gone on waiting, and remember to check that."""
        if not request.arrival.optional:
            self._self_check.note_early_refusal(request, now)
            flow = request.flow
            if request.start_by > now and flow.owner.recent_sheds < order.MOST_RECENT_SHEDS:
                flow.owner.recent_sheds += 1
                queues.refile(flow)
        self.refuse(request, reason, now)

    def _time_out(self, request: Request, now: float) -> None:
        self._self_check.note_time_out(request, now)
        by_deadline = request.arrival.promised or request.start_by < request.waits_until()
        self.refuse(request, Reason.EXPIRED if by_deadline else Reason.WAIT_TOO_LONG, now)

    def _has_room(self, request: Request) -> bool:
        request_class = request.route.request_class
        if request.route.spends_tokens:
            return self.pool.room(request_class) > 0
        return self.pool.free_slots(request_class) > 0

    def _next_flow(self, now: float) -> Flow | None:
        pool = self.pool
        if pool.demand is not None:
            pool.demand.review(pool.classes, now)
        for request_class, reserved in pool.reserves.items():
            if (
                request_class.waiters
                and request_class.held < reserved
                and request_class.runs_allowed
                and (flow := queues.next_flow(request_class))
            ):
                return flow
        for request_class in pool.classes:
            if request_class.waiters and pool.room(request_class) > 0 and (flow := queues.next_flow(request_class)):
                return flow
        return None


def _can_lend(parent: Request, child: Request) -> bool:
    """A borrowed slot counts as the parent's, so it must not let another class or tenant pass its own cap."""
    request_class = child.route.request_class
    return (
        parent.state == STARTED
        and parent.borrower is None
        and (
            request_class is parent.route.request_class
            or not (request_class.rules.cap or request_class.rules.per_tenant)
        )
        and (child.tenant == parent.tenant or child.flow.owner.cap == inf)
    )
