"""The first moments of a queue, when nobody knows yet whether its requests are like those that came before.

They might all be 401s or cache hits. So the estimate refuses nobody until the slots have stayed taken for a moment.
"""

from math import inf

from ..errors import Reason
from .flows import Request, Route

# That moment, as a share of the route's mean run time, and at most in seconds.
_MOMENT = 1 / 16
LONGEST_MOMENT = 0.25


class Burst:
    def __init__(self) -> None:
        self.begin(-inf)

    def begin(self, filled_at: float) -> None:
        self._filled_at = self._round_began = filled_at
        self._starts = 0

    def until(self, request: Request) -> float:
        """The instant from which the estimate may refuse `request`."""
        return self._filled_at + _moment(request.route)

    def reprieve(self, request: Request, reason: Reason, now: float) -> bool:
        """Put off a refusal for `reason` until the request is judged again, if the burst is that new."""
        if not now < (until := self.until(request)) < request.start_by:
            return False
        if request.reprieved_until == inf:
            request.reprieved_until, request.reason = until, reason
        return True

    def note_start(self, route: Route, now: float) -> None:
        """If every slot has changed hands within a moment, the work is quick, and the burst begins again."""
        self._starts += 1
        if self._starts >= route.lane.cap:
            if now - self._round_began < _moment(route):
                self._filled_at = now
            self._round_began, self._starts = now, 0


def _moment(route: Route) -> float:
    return min(_MOMENT * route.distribution().capped_mean, LONGEST_MOMENT)
