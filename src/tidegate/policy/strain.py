"""Tells a standing overload from a burst, by counting starts rather than seconds."""

_RISE = 0.035
# So strain builds only while more than one start in six has a loss before it.
_EASE = _RISE / 5
_FALL = 0.95


class Strained:
    """Something whose requests may be turned away.

    `strain` rises towards 1 while one start after another has a loss before it. It falls with each
    start that has none, and faster if that leaves nobody waiting. A burst, however large, is a single loss.
    """

    def __init__(self) -> None:
        self.held = 0
        self.waiting = 0
        self.strain = 0.0
        self.lost = False  # a request has been shed, or has waited and then run out of time, since the last start

    def note_start(self) -> None:
        if self.lost:
            self.lost = False
            self.strain = min(1.0, self.strain + _RISE)
        else:
            self.strain = max(0.0, self.strain - _EASE if self.waiting else self.strain * _FALL - _EASE)

    def note_idle(self) -> None:
        self.strain, self.lost = 0.0, False
