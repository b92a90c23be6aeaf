"""Measures how hard an overload is, and tells it from a burst, by counting starts rather than seconds."""

# One start counts no more losses than this, so a burst, however large, barely shows.
MOST_STRAIN = 4
# Above this strain an overload stands.
STANDING = 0.15
# A start that did not wait, and leaves this share of the slots free, shows that an overload is ending.
SPARE = 0.25
_EASE = 0.8
_REMEMBERED_STARTS = 256
# However small its share of the slots, a flow remembers this many starts of its own.
_FEWEST_STARTS = 16
_NEGLIGIBLE = 0.001


class Strained:
    """Something whose requests may be turned away.

    `strain` is the number of first attempts that it has lately lost for each start: 1 at twice its capacity.
    Retries are left out, or refusing them would keep the strain up by itself.
    """

    def __init__(self) -> None:
        self.held = 0
        self.waiting = 0
        self.strain = 0.0
        self.lost = 0  # since the last start: shed, or kept waiting until the run was late

    def note_start(self, at_ease: bool, class_held: int) -> None:
        if at_ease:
            strain = self.strain * _EASE
        else:
            # The remembered starts are the class's, or each of many flows would learn that many times more slowly.
            own_starts = max(_REMEMBERED_STARTS * self.held / class_held, _FEWEST_STARTS)
            strain = self.strain + (min(self.lost, MOST_STRAIN) - self.strain) / own_starts
        self.strain, self.lost = strain if strain > _NEGLIGIBLE else 0.0, 0

    def note_idle(self, keep: float = 0.0) -> None:
        self.strain, self.lost = self.strain * keep, 0
