"""What a route's recent runs say about its next one.

Every run counts for how long a slot is held, a 401 after a millisecond too. For the chance to finish, a run that
failed or was cut only says "longer than this", and the Kaplan-Meier estimate uses exactly that much.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable
from itertools import accumulate, islice
from math import inf

WINDOW = 512
# The number of runs that show the present pace.
NEWEST = 16
# An answer rate must be this many times as high as another before chance cannot explain it.
CLEAR_GAIN = 1.25

# A slow spell may end at any moment, until it has lasted for so many horizons. Fewer runs show no usual pace.
_SPELL = 3
_ENOUGH_RUNS = 64

Run = tuple[float, bool]  # seconds, and whether the run completed


class Distribution:
    """Run times as a waiter sees them. Beyond its `horizon`, it makes no difference how long a slot stays taken."""

    def __init__(self, runs: Iterable[Run], horizon: float) -> None:
        runs = sorted(runs)
        self.horizon = horizon
        self.count = count = len(runs)
        self._holds = holds = [seconds for seconds, _ in runs]
        self._sums = [0.0, *accumulate(holds)]
        self.mean = self._sums[-1] / (count or 1)
        capped = [seconds if seconds < horizon else horizon for seconds in holds]
        self.capped_mean = mean = sum(capped) / (count or 1)
        square = sum([seconds * seconds for seconds in capped]) / (count or 1)
        # The standard deviation over the mean.
        self.spread: float = max(0.0, square / mean / mean - 1) ** 0.5 if mean else 0.0

        self.times: list[float] = []  # of the complete runs
        self._finished: list[float] = []  # the share of runs that are complete by each of `times`
        self._work: list[float] = []  # the seconds that those runs take, as a mean over all runs
        self._best: list[tuple[float, float]] = []  # the highest answer rate of any budget so far, and that budget
        unfinished, work, best = 1.0, 0.0, (0.0, 0.0)
        for index, (seconds, complete) in enumerate(runs):
            if complete:
                share = unfinished / (count - index)
                unfinished -= share
                work += share * seconds
                self.times.append(seconds)
                self._finished.append(1 - unfinished)
                self._work.append(work)
                best = max(best, ((1 - unfinished) / (work + unfinished * seconds or 1.0), seconds))
                self._best.append(best)

    def chance(self, seconds: float) -> float:
        """The chance that a run completes within `seconds`."""
        index = bisect_right(self.times, seconds)
        return self._finished[index - 1] if index else 0.0

    def needs(self, budget: float, keep: float) -> float:
        """The least time that keeps a share `keep` of the chance to complete within `budget`.

        Where a few runs take most of the time, a shorter budget gives far more answers. If a wait can use up the
        difference, that budget is enough.
        """
        if not self.times:
            return 0.0
        chance = self.chance(budget)
        if not chance:
            return budget
        index = bisect_left(self._finished, chance * keep)
        rate, shorter = self._best[index]
        if budget - shorter <= self.horizon and rate > CLEAR_GAIN * self.answer_rate(budget):
            return shorter
        return self.times[index]

    def answer_rate(self, budget: float) -> float:
        """The answers a second that one slot gives, if runs are cut after `budget`."""
        index = bisect_right(self.times, budget) - 1
        if index < 0:
            return 0.0
        chance = self._finished[index]
        return chance / (self._work[index] + (1 - chance) * budget or 1.0)

    def ending(self, age: float, within: float) -> tuple[float, float]:
        """The chance that a run of this `age` ends `within` so many seconds, and how many of them it leaves free."""
        first, last = bisect_right(self._holds, age), bisect_right(self._holds, age + within)
        free = (last - first) * (age + within) - (self._sums[last] - self._sums[first])
        # One imagined run speaks for those not seen yet: the longer it has lasted, the longer it will.
        unseen = within / (age + within)
        free += unseen * max(within - age - self.mean, within / 2)
        runs = self.count - first + 1
        return (last - first + unseen) / runs, free / runs


class RunTimes:
    """The last runs of one route."""

    def __init__(self) -> None:
        self.runs: deque[Run] = deque(maxlen=WINDOW)
        self._distribution = Distribution((), 0.0)
        self._pace = 0.0
        self._quickest, self._quickest_at = inf, -inf
        # The runs that were ever added, and how many of them the distribution and the pace have seen.
        self._added = self._fitted = self._paced = 0

    def forget(self) -> None:
        self.runs.clear()
        self._fitted = -WINDOW

    def add(self, seconds: float, complete: bool) -> None:
        self.runs.append((seconds, complete))
        self._added += 1

    def pace(self, horizon: float) -> float:
        """A moving mean of the newest runs, none of them counted as longer than the `horizon`."""
        if new := self._added - self._paced:
            self._paced = self._added
            newest = list(islice(reversed(self.runs), new))
            for count, (seconds, _) in enumerate(reversed(newest), len(self.runs) - len(newest) + 1):
                self._pace += (min(seconds, horizon) - self._pace) / min(count, NEWEST)
        return self._pace

    def quickest_lately(self, mean: float, horizon: float, now: float) -> float:
        """The lowest of the recent estimates of the mean, of which `mean` is the newest."""
        if mean <= self._quickest or now > self._quickest_at + _SPELL * horizon or len(self.runs) <= _ENOUGH_RUNS:
            self._quickest, self._quickest_at = mean, now
        return self._quickest

    def distribution(self, horizon: float, guess: float | None = None) -> Distribution:
        """It is fitted only when somebody waits, and again when a sixteenth of the runs are new."""
        known = self._distribution
        if self._added - self._fitted > len(self.runs) // NEWEST or known.horizon != horizon:
            self._fitted = self._added
            known = self._distribution = Distribution(self.runs or ([(guess, True)] if guess else ()), horizon)
        return known

    def newest_within(self, budget: float) -> bool:
        """Whether enough of the newest runs completed within `budget` to show, without a fit, that most do."""
        newest = list(islice(reversed(self.runs), NEWEST // 2))
        return len(newest) == NEWEST // 2 and all(complete and seconds <= budget for seconds, complete in newest)
