"""A class checks its own refusals, and corrects the length of its queue by what it finds."""

from collections import deque

from .run_times import CLEAR_GAIN, Distribution

# A needless refusal costs an answer, and a late one only a caller's time. Both steps are in places of the queue.
_NEEDLESS_STEP = 8.0
_LATE_STEP = 0.02
# The share of the queue that a refusal takes away, if waiters lose their whole deadline there.
_WASTE_STEP = 0.02
_QUOTA_STEP = 0.05
# One start counts no more refusals than this, so a burst, however large, barely shows.
_MOST_REFUSALS = 4
# The queue is shortened only while that keeps this share of the answers.
_ANSWERS_KEPT = 0.985
_HIGHEST_FACTOR = 4.0
# With this share of the slots unused, an overload is over.
_SPARE = 0.25
# The most refusals that can still turn out to be needless.
_REMEMBERED = 512


class Correction:
    def __init__(self) -> None:
        self.factor = 1.0  # the length of the queue, as a multiple of the estimate
        self.places = 1.0  # the estimate, when it last judged a queue
        self._start_bys: deque[float] = deque(maxlen=_REMEMBERED)  # of refused requests
        self._refusals = 0  # of first attempts, since the last start

    def is_shortened(self) -> bool:
        """Whether an overload has lasted long enough to shorten the queue."""
        return self.factor < 1

    def is_overloaded(self) -> bool:
        """Whether the class has had to refuse requests since it last had a slot to spare."""
        return self.is_shortened() or self.has_refused()

    def has_refused(self) -> bool:
        """Whether a refusal may still turn out to be needless."""
        return bool(self._start_bys)

    def remember(self, start_by: float) -> None:
        self._start_bys.append(start_by)

    def note_refusal(self, start_by: float, attempt: int) -> None:
        self.remember(start_by)
        # Retries are left out, or refusing them would keep an overload up by itself.
        self._refusals += attempt == 1

    def note_time_out(self, workers: int) -> None:
        """A late refusal. Each of the `workers` sees only its share of them, so it takes a longer step."""
        self._change(self.factor - workers * _LATE_STEP / self.places)

    def note_free_slot(self, now: float, unused: float, workers: int) -> bool:
        """Whether a refusal was needless, given a slot that the class has no waiter for and the share of such slots."""
        while self._start_bys and self._start_bys[0] < now:
            self._start_bys.popleft()
        if needless := bool(self._start_bys):
            self._start_bys.popleft()
            self._change(self.factor + workers * _NEEDLESS_STEP * unused / self.places)
        if unused >= _SPARE:
            self.factor, self._refusals = max(self.factor, 1.0), 0
        return needless

    def note_start(self, times: Distribution, whole: float, left: float, least: float) -> None:
        """A waiter starts with `left` seconds of its `whole` deadline, and would have started with the `least`.

        While others are refused, a shorter queue would keep the slots as busy, and leave runs more time.
        """
        refusals, self._refusals = min(self._refusals, _MOST_REFUSALS), 0
        if not refusals or left >= whole:
            return
        # A longer wait cuts long runs sooner, and so can give more answers. Those count for more than waste.
        rate, rate_after_longer_wait = times.answer_rate(left), times.answer_rate(least)
        if rate >= _ANSWERS_KEPT * rate_after_longer_wait:
            self._change(self.factor * (1 - _WASTE_STEP * (1 - left / whole)) ** refusals)
        elif rate * CLEAR_GAIN < rate_after_longer_wait:
            self.factor = max(self.factor, 1.0)

    def note_start_on_quota(self) -> None:
        """A quota keeps its tokens while nobody waits, so a queue gives no answers in return for the time it takes."""
        refusals, self._refusals = min(self._refusals, _MOST_REFUSALS), 0
        self._change(self.factor * (1 - _QUOTA_STEP) ** refusals)

    def _change(self, factor: float) -> None:
        self.factor = min(max(factor, min(1.0, 1 / self.places)), _HIGHEST_FACTOR)
