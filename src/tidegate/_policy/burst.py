"""The first moments of a queue, when nobody knows yet whether its requests are like those that came before.

They might all be 401s or cache hits. So the estimate refuses nobody until the slots have stayed taken for a moment.
"""

from math import inf

# That moment, as a share of the route's mean run time, and at most in seconds.
_MOMENT = 1 / 16
LONGEST_MOMENT = 0.25


class Burst:
    def __init__(self) -> None:
        self.begin(-inf)

    def begin(self, filled_at: float) -> None:
        self._filled_at = self._round_began = filled_at
        self._starts = 0

    def until(self, mean_run: float) -> float:
        """The instant from which the estimate may refuse a request."""
        return self._filled_at + _moment(mean_run)

    def note_start(self, now: float, slots: int, mean_run: float) -> None:
        """If every slot has changed hands within a moment, the work is quick, and the burst begins again."""
        self._starts += 1
        if self._starts >= slots:
            if now - self._round_began < _moment(mean_run):
                self._filled_at = now
            self._round_began, self._starts = now, 0


def _moment(mean_run: float) -> float:
    return min(_MOMENT * mean_run, LONGEST_MOMENT)
