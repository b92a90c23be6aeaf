"""One limit on a model's calls: as the user gave it, or as the provider reports it."""

from dataclasses import dataclass
from math import exp, inf
from typing import NamedTuple

# Shares of a limit: a burst that any provider is likely to allow, and the least that bursts are ever cut to.
_SMALL_BURST = 1 / 6
_LEAST_BURST = 1 / 30
# Without headers, each refusal is taken to mean that other programs use this share more, and that fades so fast.
_FOREIGN_STEP = 0.03
_FOREIGN_FADES_IN = 10  # periods
_MOST_FOREIGN = 0.95
# What other programs spend between two reports is unknown, so this share of their period's spending is left free.
_HEADROOM = 0.25
# Estimates are never exact, so this share of the limit is left free too.
_MARGIN = 0.02
# No bucket can have more left, and on its way back, than its limit. A fixed window can.
_ONLY_A_WINDOW = 1.2


class Cost(NamedTuple):
    requests: float
    tokens: float
    input_tokens: float = 0.0
    output_tokens: float = 0.0


@dataclass(slots=True)
class Report:
    """What a response's headers say about one limit."""

    unit: str  # a field of `Cost`
    limit: float
    remaining: float
    reset: float | None  # seconds until it is whole again, as of the request
    period: float = 60.0


class Bucket:
    """It refills evenly. A call that is larger than the whole bucket goes when that is full, and leaves a debt."""

    def __init__(self, unit: str, limit: float, period: float, now: float) -> None:
        self.unit = Cost._fields.index(unit)
        self.limit = self.size = self.level = limit
        self.period = period
        self.foreign = 0.0  # what other programs spend in a second
        self.used = 0.0  # by us, in about the last period
        self._at = now

    @property
    def rate(self) -> float:
        return self.limit / self.period - self.foreign

    def refill(self, now: float) -> None:
        if (seconds := now - self._at) > 0:
            self.used *= exp(-seconds / self.period)
            self.level += seconds * self.rate
            if self.level > self.size:
                self.level = self.size
            self.foreign /= 1 + seconds / (_FOREIGN_FADES_IN * self.period)
        self._at = now

    def take(self, amount: float) -> None:
        self.level -= amount
        self.used += amount
        if amount < 0 or self.level > self.size:
            self.level, self.used = min(self.size, self.level), max(0.0, self.used)

    def seconds_until(self, amount: float, ahead: float) -> float:
        """The wait for `amount`, after the calls `ahead` of it."""
        if ahead + amount <= self.level:
            return 0.0
        return max(0.0, ahead + min(amount, self.size) - self.level) / self.rate

    def supply(self, seconds: float) -> float:
        """What can be spent within so many seconds."""
        return self.level + self.rate * seconds

    def is_idle(self) -> bool:
        """Whether so much has piled up that more might go to waste."""
        return self.supply(0.0) >= 0.9 * min(self.size, _SMALL_BURST * self.limit)

    def is_full(self) -> bool:
        return self.supply(0.0) >= 0.95 * self.size

    def refused(self) -> None:
        """The provider had less than we thought: it allows smaller bursts, or other programs use the key."""
        is_burst = self.size > _SMALL_BURST * self.limit or self.level > self.size / 2
        if is_burst and self.size > _LEAST_BURST * self.limit:
            self.size /= 2
        else:
            self._add_foreign(_FOREIGN_STEP * self.limit / self.period)

    def _add_foreign(self, rate: float) -> None:
        foreign, most = self.foreign + rate, _MOST_FOREIGN * self.limit / self.period
        self.foreign = 0.0 if foreign < 0 else most if foreign > most else foreign


class ReportedBucket(Bucket):
    """It follows what the provider says is left. What goes missing between two reports was spent by others."""

    def __init__(self, unit: str, limit: float, period: float, now: float) -> None:
        super().__init__(unit, limit, period, now)
        self._sent_at = -inf  # of the call whose report was the last to count
        self._window_seen_at = -inf
        self._resets_at = inf  # finite for a fixed window, which refills all at once

    def follow(self, report: Report, sent_at: float, sent_since: float, now: float) -> None:
        """`report` came with the answer to a call of `sent_at`, and we have sent `sent_since` more."""
        if sent_at < self._sent_at:
            return
        self.refill(now)
        is_first, expected, was_window = self._sent_at == -inf, self.level, self._resets_at < inf
        limit, remaining, reset, period = report.limit, report.remaining, report.reset, report.period
        self._sent_at = sent_at
        if limit != self.limit or period != self.period:
            self.limit, self.period = limit, period
            self._add_foreign(0.0)
        whole = inf if reset is None else remaining + reset * limit / period
        if _ONLY_A_WINDOW * limit < whole < inf:
            self._window_seen_at = now
        if reset is not None and now - self._window_seen_at < _FOREIGN_FADES_IN * period:
            if sent_at + reset <= now:
                return  # it tells of a window that has ended
            self.size, self._resets_at = limit, sent_at + reset
            self.level = remaining - sent_since - self.foreign * (now - sent_at)
        else:
            self.size, self._resets_at = limit if whole >= limit else max(whole, _LEAST_BURST * limit), inf
            self.level = remaining - sent_since + self.rate * (now - sent_at)
            if self.level > self.size:
                self.level = self.size
        if not is_first and was_window == (self._resets_at < inf):
            self._add_foreign((expected - self.level) / period)

    def refill(self, now: float) -> None:
        if self._resets_at == inf:
            return Bucket.refill(self, now)
        self.used *= exp(min(0.0, self._at - now) / self.period)
        if now >= self._resets_at:
            self._at = now - (now - self._resets_at) % self.period
            self.level, self._resets_at = self.limit, self._at + self.period
        self.level -= self.foreign * max(0.0, now - self._at)
        self._at = now

    def seconds_until(self, amount: float, ahead: float) -> float:
        amount += self.foreign * self.period * _HEADROOM + _MARGIN * self.limit
        if self._resets_at == inf:
            return Bucket.seconds_until(self, amount, ahead)
        lacking = ahead + min(amount, self.rate * self.period) - self.level
        return 0.0 if lacking <= 0 else self._resets_at - self._at + lacking // self.limit * self.period

    def supply(self, seconds: float) -> float:
        if self._resets_at == inf:
            return super().supply(seconds)
        # As if what is left were spread evenly, or runs would start in waves.
        return self.level + self.limit / self.period * (seconds - (self._resets_at - self._at)) - self.foreign * seconds
