"""What a route's recent runs say about its next one.

A run that was cut short, or is still going, only says "longer than this". The Kaplan-Meier estimate uses
exactly that much.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice
from math import inf, sqrt
from typing import NamedTuple

WINDOW = 256
# The newest runs replace the window when they differ from it by this many standard errors.
_SHIFT = 3.5
_NEWEST = 8

Run = tuple[float, bool]  # seconds, and whether the run completed


class Curve(NamedTuple):
    """A distribution of run times. Without evidence, all of it is empty or zero."""

    times: Sequence[float] = ()
    finished: Sequence[float] = ()  # the share of runs complete by each of `times`
    mean: float = 0.0  # of the time for which a slot is held
    spread: float = 0.0  # standard deviation over mean
    longest: float = 0.0  # outliers aside

    def chance(self, seconds: float) -> float:
        """The chance that a run completes within `seconds`."""
        index = bisect_right(self.times, seconds)
        return self.finished[index - 1] if index else 0.0

    def needs(self, budget: float, keep: float) -> float:
        """The least time that keeps a share `keep` of the chance to complete within `budget`."""
        if not self.times:
            return 0.0
        chance = self.chance(budget)
        return self.times[bisect_left(self.finished, chance * keep)] if chance else budget


class RunTimes:
    """The last runs of one route."""

    def __init__(self) -> None:
        self.runs: deque[Run] = deque(maxlen=WINDOW)
        self.unread = 0
        self._seen = 0  # runs at the present pace, counting those that have left the window
        self.curve = Curve()
        self.refit_at = -inf

    def forget(self) -> None:
        self.runs.clear()
        self._seen = 0
        self.refit_at = -inf

    def add(self, seconds: float, complete: bool) -> None:
        if not complete:
            if self.unread > len(self.runs) >> 1:
                self.refit((), None)
            # A failed or cut run that ended early says nothing, and must not make work look cheap.
            if self.curve.times and self.curve.chance(seconds) < self.curve.finished[-1] / 2:
                return
        self.runs.append((seconds, complete))
        self.unread += 1

    def newest_within(self, budget: float) -> bool:
        """Whether enough of the newest runs completed within `budget` to show, without a fit, that most do."""
        if len(self.runs) < _NEWEST:
            return False
        return all(complete and seconds <= budget for seconds, complete in islice(reversed(self.runs), _NEWEST))

    def refit(self, ages: Iterable[float], guess: float | None) -> None:
        """Estimate anew from the runs that have ended and the `ages` of those still going."""
        if self.unread:
            self._seen += self.unread
            self._forget_before_shift()
        self.unread = 0
        runs = sorted(self.runs)
        completed = [seconds for seconds, complete in runs if complete]
        if not completed:
            lower_bound = max([*ages, *(seconds for seconds, _ in runs[len(runs) // 2 :][:1])], default=0.0)
            mean = max(lower_bound, guess or 0.0)
            self.curve = Curve((guess,), (1.0,), mean, 0.0, mean) if guess else Curve((), (), mean, 0.0, mean)
            return
        # Cuts from before the first completion could not be screened when they came.
        median = completed[len(completed) // 2]
        runs = [run for run in runs if run[1] or run[0] >= median]
        outliers = 1 + len(runs) // 100 if len(runs) > 2 else 0
        # The runs in progress are the long ones left from all that were seen, of which the window is only a sample.
        weight = WINDOW / max(self._seen, WINDOW)
        self.curve = _fit(runs, sorted(ages), weight, longest=runs[-1 - outliers][0])

    def _forget_before_shift(self) -> None:
        """Drop the older runs if the newest rank too high or too low among them to be more of the same."""
        times = [seconds for seconds, _ in self.runs]
        for newest in (_NEWEST, 2 * _NEWEST, 4 * _NEWEST):
            older = sorted(times[:-newest])
            if len(older) < newest:
                return
            ranks = sum(bisect_left(older, each) + bisect_right(older, each) for each in times[-newest:])
            offset = ranks / (2 * newest * len(older)) - 0.5
            if abs(offset) > _SHIFT * sqrt((1 / newest + 1 / len(older)) / 12):
                for _ in older:
                    self.runs.popleft()
                self._seen = newest
                return


def _fit(runs: list[Run], ages: list[float], age_weight: float, longest: float) -> Curve:
    """Both inputs are sorted. A cut run frees its slot, so it counts for the mean but not as a completion."""
    times: list[float] = []
    finished: list[float] = []
    unfinished = holding = 1.0
    mean = square = 0.0
    for index, (seconds, complete) in enumerate(runs):
        at_risk = len(runs) - index + age_weight * (len(ages) - bisect_left(ages, seconds))
        share = holding / at_risk
        holding -= share
        held = seconds if seconds < longest else longest
        mean += share * held
        square += share * held * held
        if complete:
            unfinished -= unfinished / at_risk
            times.append(seconds)
            finished.append(1 - unfinished)
    mean += holding * longest
    square += holding * longest * longest
    spread = sqrt(max(0.0, square - mean * mean)) / mean if mean else 0.0
    return Curve(times, finished, mean, spread, longest)
