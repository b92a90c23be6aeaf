"""A quota's models, and the calls that wait for them. Calls go in the order in which their runs got their first.

So a run that has begun to spend is finished before a new one is fed. Every worker keeps the whole quota's buckets, and
takes from them what the others say that they have spent.
"""

from bisect import insort
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from .buckets import Bucket, Cost, Report, ReportedBucket
from .flows import NEVER

# Callers can name models, so only this many are remembered.
_MOST_MODELS = 100
_LONGEST_PAUSE = 60.0
NOTHING = Cost(0.0, 0.0)
# Added to the rank of a run's first call, which goes after the later calls of any run.
FIRST_CALL = 1e10


class Limit(NamedTuple):
    unit: str
    amount: int
    period: float


class Call:
    """One call's part in a quota."""

    def __init__(self, model: "Model", cost: Cost, now: float) -> None:
        self.model = model
        self.cost = cost
        self.tokens = cost.tokens  # as the given limits have been charged
        self.asked_at = self.rank = now
        self.sent_at: float | None = None
        self.sent_until_then = NOTHING  # by all workers, with this call
        self.is_first = False  # of its run


class Peer(NamedTuple):
    """What another worker has published of one model."""

    born: float  # tells a model from an earlier one of its name, whose counts were forgotten
    sent: Cost
    refunded: float
    levels: Sequence[float]
    head_rank: float | None
    head_cost: Cost
    owed: Cost
    fed_owed: Cost


class Model:
    def __init__(self, name: str | None, limits: Sequence[Limit], now: float) -> None:
        self.name = name
        self.born = now
        self.given = [Bucket(*limit, now) for limit in limits]
        self.reported: dict[str, ReportedBucket] = {}
        self.buckets: list[Bucket] = list(self.given)
        self.waiters: list[Call] = []
        self.peers: dict[Hashable, Peer] = {}
        self.sent = self.sent_here = NOTHING
        self.refunded_here = 0.0  # tokens that were estimated and not used
        self.paused_until = self._refused_since = self._refilled_at = NEVER
        self.owed = NOTHING  # what this worker's runs are still expected to spend
        self.fed_owed = NOTHING  # the part of those that have made a call
        self.largest: Call | None = None  # in an overload, the last call of the run that asks for the most at once
        self.is_forgotten = False

    def refill(self, now: float) -> None:
        if now != self._refilled_at:
            self._refilled_at = now
            for bucket in self.buckets:
                bucket.refill(now)

    def wait_for(self, call: Call, now: float) -> float:
        """Seconds until `call` could go, if no older run asked meanwhile."""
        self.refill(now)
        ahead, cost = NOTHING, call.cost
        # Otherwise newer runs would empty the bucket between a large run's calls, and it would wait at each.
        largest = self.largest if self.largest and self.largest.rank < call.rank else None
        for other in self.waiters:
            if other is call or other.rank > call.rank:
                break
            if largest and other.rank == largest.rank:
                largest = None
            ahead = plus(ahead, other.cost)
        for peer in self.peers.values():
            if peer.head_rank is not None and peer.head_rank < call.rank:
                ahead = plus(ahead, peer.head_cost)
        if largest:
            cost = plus(cost, largest.cost)
        wait = self.paused_until - now if now < self.paused_until else 0.0
        for bucket in self.buckets:
            if seconds := bucket.seconds_until(cost[bucket.unit], ahead[bucket.unit]):
                wait = max(wait, seconds)
        return wait

    def enqueue(self, call: Call) -> None:
        insort(self.waiters, call, key=attrgetter("rank"))

    def send(self, call: Call, now: float, scale: float) -> None:
        """With a `scale` above 1, it also stands for the calls of workers that cannot be heard."""
        self.sent_here = plus(self.sent_here, call.cost)
        self._charge(call.cost if scale == 1 else plus(NOTHING, call.cost, scale), 0.0)
        call.sent_at, call.sent_until_then = now, self.sent

    def settle(self, call: Call, tokens: float, now: float) -> None:
        """Reported limits are left alone, because the provider's own figures correct them."""
        refund, call.tokens = call.tokens - tokens, tokens
        self.refunded_here += refund
        if self.given:
            self.refill(now)
            self._charge(NOTHING, refund)

    def follow(self, call: Call, reports: Sequence[Report], now: float) -> None:
        assert call.sent_at is not None
        for report in reports:
            if (bucket := self.reported.get(report.unit)) is None:
                bucket = self.reported[report.unit] = ReportedBucket(report.unit, report.limit, report.period, now)
                self.buckets.append(bucket)
            bucket.follow(report, call.sent_at, self.sent[bucket.unit] - call.sent_until_then[bucket.unit], now)

    def refused(self, call: Call, retry_after: float | None, now: float) -> None:
        self.settle(call, 0.0, now)
        assert call.sent_at is not None
        guessed = [] if self.reported else [bucket for bucket in self.given if bucket.period <= _LONGEST_PAUSE]
        # Refusals in a row tell of one event. Without a word from the provider, the pauses grow.
        if call.sent_at > self.paused_until + 1.0:
            self._refused_since = now
            for bucket in guessed:
                bucket.level -= call.cost[bucket.unit]
                bucket.refused()
        # Or every waiting call would try its luck as soon as the pause is over.
        for bucket in guessed:
            bucket.level = min(bucket.level, 0.0)
        pause = retry_after or max(1.0, (now - self._refused_since) / 2)
        self.paused_until = max(self.paused_until, now + min(pause, _LONGEST_PAUSE))

    def unsend(self, call: Call, now: float) -> None:
        """The call never reached the provider."""
        self.refill(now)
        self.refunded_here -= call.cost.tokens - call.tokens
        self.sent_here = plus(self.sent_here, call.cost, -1.0)
        self._charge(plus(NOTHING, call.cost, -1.0), call.tokens - call.cost.tokens)
        call.cost, call.tokens = NOTHING, 0.0

    def hear(self, worker: Hashable, peer: Peer, known: Peer | None, now: float) -> None:
        """`known` is what has been counted of that worker, or None if it is new to us."""
        self.refill(now)
        self.peers[worker] = peer
        if known:
            self._charge(plus(peer.sent, known.sent, -1.0), peer.refunded - known.refunded)
        else:
            for bucket, level in zip(self.given, peer.levels, strict=False):
                bucket.level = min(bucket.level, level)

    def _charge(self, cost: Cost, refund: float) -> None:
        if cost is not NOTHING:
            self.sent = plus(self.sent, cost)
            for bucket in self.buckets:
                bucket.take(cost[bucket.unit])
        for bucket in self.given if refund else ():
            if Cost._fields[bucket.unit] == "tokens":
                bucket.take(-refund)


class Ledger:
    def __init__(self, name: str, limits: Sequence[Limit]) -> None:
        self.name = name
        self._limits = limits
        self.models: dict[str | None, Model] = {}
        self._heard: dict[Hashable, dict[str | None, Peer]] = {}

    def model(self, name: str | None, now: float) -> Model:
        if name in self.models:
            return self.models[name]
        model = self.models[name] = Model(name, self._limits, now)
        if len(self.models) > _MOST_MODELS:
            # Made-up names must not push out a model that is in use.
            idle = [each for each in self.models.values() if not each.waiters and each is not model]
            if unused := min(idle, key=lambda each: each.sent.tokens - each.refunded_here, default=None):
                self.models.pop(unused.name).is_forgotten = True
        return model

    def publish(self, now: float) -> list[list[object]]:
        records: list[list[object]] = []
        for model in self.models.values():
            model.refill(now)
            head = (model.waiters[0].rank, model.waiters[0].cost) if model.waiters else (None, NOTHING)
            levels = [bucket.level for bucket in model.given]
            records.append(
                [
                    model.name,
                    model.born,
                    model.sent_here,
                    model.refunded_here,
                    levels,
                    *head,
                    model.owed,
                    model.fed_owed,
                ]
            )
        return records

    def hear(self, worker: Hashable, records: Any, shift: float, now: float) -> None:
        """Take in what another worker has published. Adding `shift` to its instants puts them on our clock."""
        before, heard = self._heard.get(worker), {}
        for name, born, sent, refunded, levels, rank, cost, owed, fed_owed in records:
            rank = None if rank is None else rank + shift
            peer = heard[name] = Peer(
                born, Cost(*sent), refunded, levels, rank, Cost(*cost), Cost(*owed), Cost(*fed_owed)
            )
            known = None if before is None else before.get(name)
            if before is not None and (known is None or known.born != born):
                known = peer._replace(sent=NOTHING, refunded=0.0)
            if name in self.models or peer.sent != (known.sent if known else NOTHING):
                self.model(name, now).hear(worker, peer, known, now)
        self._heard[worker] = heard

    def forget(self, worker: Hashable) -> None:
        self._heard.pop(worker, None)
        for model in self.models.values():
            model.peers.pop(worker, None)

    def start_afresh(self) -> None:
        for model in self.models.values():
            model.waiters.clear()


def plus(one: Cost, other: Cost, times: float = 1.0) -> Cost:
    return _new_cost(
        Cost,
        (one[0] + other[0] * times, one[1] + other[1] * times, one[2] + other[2] * times, one[3] + other[3] * times),
    )


_new_cost: Callable[..., Cost] = tuple.__new__
