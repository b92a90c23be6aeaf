"""What running runs are still expected to spend, and so whether a new one would get the tokens to finish.

A run's next call is about as large as its last. So each route learns how likely a run is to make another call, and
how soon. Neither changes when prompts grow.
"""

from collections.abc import Callable, Iterable, Sequence
from math import ceil, inf

from .buckets import Bucket, Cost
from .flows import ClassState, Request, Route
from .ledger import FIRST_CALL, NOTHING, Call, Ledger, Model, Peer, plus
from .tally import LOST_TOKENS, QUOTA_WAIT_SECONDS, TOKENS

# Runs may owe as much as the quota gives in this share of the time that they take. Later calls are larger than
# earlier ones, and a long run cannot afford to wait at each.
_HORIZON = 0.75
# Roughly the number of runs, and of calls, that the estimates rest on.
_RUNS = 32
_CALLS = 512
# The guess before anything is known, which weighs as much as one call: every other call has a next.
_GUESS = 0.5
_MOST_CALLS = 100
# In an overload, at least this share of the largest runs goes on after its first call.
_LEAST_CHANCE = 0.25


class _Mean:
    """Of the first values, and later of about the last `most`."""

    def __init__(self, most: int, guess: float | None = None) -> None:
        self._most = most
        self.value, self.count = (0.0, 0) if guess is None else (guess, 1)

    def add(self, value: float) -> None:
        self.count += self.count < self._most
        self.value += (value - self.value) / self.count


class Usage:
    """How the full runs of one route, or its degraded ones, use one model. A call's size is its tokens."""

    def __init__(self) -> None:
        self.share = _Mean(_RUNS)  # of the runs that call it at all
        self.first = _Mean(_RUNS)  # the size of their first calls
        self.lead = _Mean(_RUNS)  # seconds before those
        self.gap = _Mean(_CALLS)  # seconds from one call to the next, without the wait for quota
        self.going_on = _Mean(_CALLS, _GUESS)  # the share of calls that another follows
        self.last_sizes = 0.0  # of the runs in progress
        self.credit = 0.0
        self.cost = Cost(0.0, 0.0)  # of its recent calls together

    def calls(self) -> float:
        """In a whole run."""
        return 1 / max(1 - self.going_on.value, 1 / _MOST_CALLS)

    def fed_owed(self) -> float:
        """The tokens that runs which have made a call are still expected to spend."""
        return max(0.0, self.last_sizes) * (self.calls() - 1)

    def run_size(self) -> float:
        return self.share.value * self.first.value * self.calls()

    def per_token(self, unit: int) -> float:
        return self.cost[unit] / self.cost[1]


class _Runs:
    """The full runs of one route, or its degraded ones."""

    def __init__(self) -> None:
        self.unfed = 0  # in progress, and without a call so far
        self.ended = 0
        self.usages: dict[Model, Usage] = {}


class Run:
    def __init__(self, request: Request, kind: _Runs) -> None:
        self.request = request
        self.kind = kind
        self.last: dict[Usage, tuple[Call, float]] = {}  # and that call's size
        self.tokens = 0.0
        self.fed_at: float | None = None
        self.on_overload: Callable[[], object] | None = None  # how its last call learns that the provider refused it


class Demand:
    def __init__(self, ledgers: Sequence[Ledger]) -> None:
        self.ledgers = ledgers
        self.runs: dict[Request, Run] = {}
        self._kinds: dict[tuple[Route, bool], _Runs] = {}
        self._horizons: dict[Model, float] = {}  # in seconds

    def begin(self, request: Request) -> None:
        """A request has taken a slot. Work inside another run is part of that one."""
        if request.parent is None:
            kind = self._kind(request.route, cheap=False)
            kind.unfed += 1
            self.runs[request] = Run(request, kind)

    def degrade(self, request: Request) -> None:
        if (run := self.runs.get(request)) and run.fed_at is None:
            run.kind.unfed -= 1
            run.kind = self._kind(request.route, cheap=True)
            run.kind.unfed += 1

    def end(self, request: Request, complete: bool | None) -> None:
        """`complete` is None if it never started."""
        if (run := self.runs.pop(request, None)) is None:
            return
        run.kind.unfed -= run.fed_at is None
        run.on_overload = None
        if complete is None:
            return
        run.kind.ended += 1
        for usage in run.kind.usages.values():
            if usage not in run.last:
                usage.share.add(0.0)
        for usage, (call, size) in run.last.items():
            if call.model.largest is call:
                call.model.largest = None
            usage.last_sizes -= size
            # A run that was stopped says nothing of how long it would have gone on.
            if complete:
                usage.going_on.add(0.0)
        if not complete:
            request.route.request_class.tally[LOST_TOKENS] += run.tokens

    def run_of(self, request: Request | None) -> Run | None:
        while request is not None:
            if run := self.runs.get(request):
                return run
            request = request.parent
        return None

    def rank(self, run: Run, call: Call) -> None:
        call.is_first = run.fed_at is None
        call.rank = run.request.started + FIRST_CALL if run.fed_at is None else run.fed_at

    def sent(self, run: Run, call: Call, now: float) -> None:
        tally, kind, size = run.request.route.request_class.tally, run.kind, call.tokens
        tally[TOKENS] += call.tokens
        tally[QUOTA_WAIT_SECONDS] += now - call.asked_at
        run.tokens += call.tokens
        if run.request not in self.runs:
            return
        if run.fed_at is None:
            call.rank = run.fed_at = now
            kind.unfed -= 1
        usage = kind.usages.get(call.model) or kind.usages.setdefault(call.model, Usage())
        cost = call.cost
        if size < 1:
            size, cost = 1.0, cost._replace(tokens=1.0)
        usage.cost = plus(cost, usage.cost, 1 - 1 / _CALLS)
        if last := run.last.get(usage):
            usage.going_on.add(1.0)
            usage.gap.add(max(0.0, call.asked_at - (last[0].sent_at or now)))
            usage.last_sizes -= last[1]
        else:
            usage.share.add(1.0)
            usage.first.add(size)
            usage.lead.add(call.asked_at - run.request.started)
        largest = call.model.largest
        if largest is None or largest.tokens <= call.tokens or (last and last[0] is largest):
            # Without an overload, keeping tokens back would only make other calls wait.
            call.model.largest = call if run.request.route.request_class.correction.is_overloaded() else None
        call.is_first = last is None
        run.last[usage] = call, size
        usage.last_sizes += size

    def settled(self, run: Run, call: Call, more_tokens: float, size: float) -> None:
        """The call has used `more_tokens` than was thought, and weighs `size` on the quota."""
        run.request.route.request_class.tally[TOKENS] += more_tokens
        run.tokens += more_tokens
        usage = run.kind.usages.get(call.model)
        if usage and run.request in self.runs and (last := run.last.get(usage)) and last[0] is call:
            run.last[usage] = call, size
            usage.last_sizes += size - last[1]
            if call.is_first:
                usage.first.value = max(1.0, usage.first.value + (size - last[1]) / usage.first.count)

    def gives_way(self, run: Run, call: Call) -> bool:
        """Whether a run should end at its first call, which shows it to be as dear as several that wait for a place."""
        request = run.request
        request_class, usage = request.route.request_class, run.kind.usages.get(call.model)
        if not (usage and call.tokens > usage.first.value and request_class.quota_is_busy):
            return False
        if request.arrival.promised or request.attempt > 1 or not request_class.correction.is_overloaded():
            return False
        usage.credit += max(usage.first.value / call.tokens, _LEAST_CHANCE)
        if usage.credit < 1:
            return True
        usage.credit -= 1
        return False

    def wait_to_feed(self, model: Model, now: float) -> float:
        """A burst can get in before anything is known of its runs, so a first call meets the same rule again."""
        usages = [usage for kind in self._kinds.values() if (usage := kind.usages.get(model))]
        wait = 0.0
        for bucket in model.buckets:
            owed = 0.0
            for usage in usages:
                owed += usage.fed_owed() * usage.per_token(bucket.unit)
            for peer in model.peers.values():
                owed += peer.fed_owed[bucket.unit]
            if owed > 0 and owed > bucket.supply(0.0) and not bucket.is_full():
                self._add_up(now)
                wait = max(wait, (owed - bucket.supply(self._horizons.get(model, 0.0))) / bucket.rate)
        return wait

    def review(self, classes: Iterable[ClassState], now: float) -> None:
        """Tell each class how many runs it may start, or how long it will be until the next."""
        self._add_up(now)
        for request_class in classes:
            costs: dict[tuple[Model, Bucket], float] = {}
            busy = request_class.held + request_class.waiting + 1
            for route in request_class.routes.values():
                kind = self._kinds.get((route, False))
                route.spends_tokens = bool(kind and (kind.usages or not kind.ended)) or kind is None
                for model, usage in kind.usages.items() if kind else ():
                    size = usage.run_size() * (route.held + route.waiting + 1) / busy
                    for bucket in model.buckets:
                        costs[model, bucket] = costs.get((model, bucket), 0.0) + size * usage.per_token(bucket.unit)
            allowed, wait, each = inf, 0.0, 0.0
            request_class.quota_is_busy = any(cost and not bucket.is_idle() for (_, bucket), cost in costs.items())
            for (model, bucket), cost in costs.items():
                if cost:
                    spare = self._spare(model, bucket)
                    allowed = min(allowed, max(0, ceil(spare / cost)))
                    if spare <= 0 and -spare / bucket.rate >= wait:
                        wait, each = max(-spare / bucket.rate, 1e-3), cost / bucket.rate
            request_class.runs_allowed, request_class.quota_wait, request_class.seconds_per_run = allowed, wait, each

    def has_room_to_degrade(self, route: Route, now: float) -> bool:
        """Whether the models that only degraded runs call can take another run."""
        self._add_up(now)
        full, cheap = self._kind(route, cheap=False), self._kind(route, cheap=True)
        return all(
            self._spare(model, bucket) > 0
            for model in cheap.usages.keys() - full.usages.keys()
            for bucket in model.buckets
        )

    def publish(self, now: float) -> dict[str, list[list[object]]]:
        self._add_up(now)
        return {ledger.name: ledger.publish(now) for ledger in self.ledgers}

    def start_afresh(self) -> None:
        for request in list(self.runs):
            self.end(request, False)
        for ledger in self.ledgers:
            ledger.start_afresh()

    def _spare(self, model: Model, bucket: Bucket) -> float:
        workers: list[Model | Peer] = [model, *model.peers.values()]
        owed = sum(each.owed[bucket.unit] for each in workers)
        if bucket.is_full():
            # The runs that were to spend it have stalled, and their tokens are going to waste.
            owed -= sum(each.fed_owed[bucket.unit] for each in workers)
        return bucket.supply(self._horizons.get(model, 0.0)) - owed

    def _add_up(self, now: float) -> None:
        """Set what each model is owed, and its horizon."""
        paces: dict[Model, tuple[float, float]] = {}  # tokens owed, and how many of them would go in a second
        for kind in self._kinds.values():
            for model, usage in list(kind.usages.items()):
                if model.is_forgotten:
                    del kind.usages[model]
                    continue
                if model not in paces:
                    model.refill(now)
                    model.owed = model.fed_owed = NOTHING
                fed, unfed = usage.fed_owed(), kind.unfed * usage.run_size()
                model.owed = plus(model.owed, usage.cost, (fed + unfed) / usage.cost.tokens)
                model.fed_owed = plus(model.fed_owed, usage.cost, fed / usage.cost.tokens)
                seconds = max(usage.gap.value * usage.calls(), 1e-3)
                tokens, pace = paces.get(model, (0.0, 0.0))
                paces[model] = (
                    tokens + fed + unfed + 1,
                    pace + (fed + 1) / seconds + unfed / (seconds + usage.lead.value),
                )
        self._horizons = {model: _HORIZON * tokens / pace for model, (tokens, pace) in paces.items()}

    def _kind(self, route: Route, *, cheap: bool) -> _Runs:
        return self._kinds.get((route, cheap)) or self._kinds.setdefault((route, cheap), _Runs())
