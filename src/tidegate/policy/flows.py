"""Who holds slots and who waits: requests, in flows, on routes.

Counts named `held` and `waiting` include other workers' requests. The collections hold this worker's alone.
Dictionaries stand in for sets, so that a seeded simulation repeats exactly.
"""

from collections import OrderedDict
from heapq import heapify, heappop, heappush
from math import inf
from typing import TYPE_CHECKING, Final

from ..errors import Reason
from .run_times import WINDOW, RunTimes
from .strain import STANDING, Strained

if TYPE_CHECKING:
    from .lanes import Lane

# A request's states. A claiming request holds a slot unless the store says otherwise. An offered one holds it for
# certain, but has not woken to take it yet.
NEW: Final = 0
QUEUED: Final = 1
CLAIMING: Final = 2
OFFERED: Final = 3
STARTED: Final = 4
ENDED: Final = 5
REFUSED: Final = 6

# The route of work that no pattern names.
ANY_ROUTE: Final = "*"
# The route of slots that are opened inside others. Their work is not like their parents'.
NESTED_ROUTE: Final = "(nested)"

# Earlier than any instant, but finite, so that it can be written in a row.
NEVER: Final = -1e15

_ENOUGH_CHEAP_RUNS = 4

# A flow's claim to its route's next slot, best first: slots held, whether its head is a retry, and since when it waits.
Rank = tuple[int, bool, float]
_Filed = tuple[Rank, int, "Flow"]


class Request:
    """One piece of work. Instants are on the gate's clock."""

    flow: "Flow"
    reason: Reason
    # Most requests never wait, so these defaults stand here, where they cost nothing to set.
    is_retry = False
    patience = inf  # how long the caller will wait for a start
    start_by = inf
    estimated_wait = 0.0
    retry_after = 0.0
    optional = False  # it wants a slot only if one is spare, and a no is no shed
    overloaded_backend = False
    waiting_children: "dict[Request, None] | None" = None

    def __init__(self, route: "Route", tenant: str | None, arrived: float, deadline: float) -> None:
        self.route = route
        self.tenant = tenant
        self.arrived = self.started = arrived
        self.deadline = deadline
        self.state = NEW
        self.attempt = 1
        self.backlog = 0.0  # how long it sat in the server's own queue
        self.crowded = False  # the server has no thread to spare for it
        self.cheap = False  # it has been told to do the cheap version of its work
        # A request made inside another may run on that one's slot, one child at a time.
        self.parent: Request | None = None
        self.lender: Request | None = None
        self.borrower: Request | None = None

    def patient_until(self) -> float:
        return self.arrived + min(self.route.lane.max_wait, self.patience)

    def has_queued(self) -> bool:
        return self.start_by != inf


class Flow(Strained):
    """One tenant's requests on one route."""

    # The slots that have lately been draining its queue, as of an instant.
    share = inf
    share_at = -inf
    # When the callers that it has told to come back will have been served.
    promised_until = -inf
    # How the lane last filed it.
    rank: Rank | None = None
    filed_waiting = 0
    filed_held = 0

    def __init__(self, route: "Route", tenant: str | None) -> None:
        super().__init__()
        self.route = route
        self.tenant = tenant
        self.retries = 0
        self.served_at = NEVER
        self.holders: dict[Request, None] = {}
        self.queues: tuple[OrderedDict[Request, None], ...] = ()  # first attempts, then retries

    def total_strain(self) -> float:
        return self.strain if self.strain > self.route.strain else self.route.strain

    def is_overloaded(self) -> bool:
        return self.strain > STANDING or self.route.strain > STANDING

    def note_loss(self) -> None:
        self.lost += 1
        if not (self.held or self.waiting):
            self.route.lost += 1

    def rank_with(self, is_retry: bool, arrived: float) -> Rank:
        # Flows that hold as many slots take turns, or with one slot the longest queue would always win.
        return self.held, is_retry, max(arrived, self.served_at)

    def head(self) -> Request | None:
        for queue in self.queues:
            if queue:
                return next(iter(queue))
        return None

    def tail(self) -> Request | None:
        for queue in self.queues[::-1]:
            if queue:
                return next(reversed(queue))
        return None


class Route(Strained):
    """The work behind one pattern, whose run times are learned together.

    It bears the strain of flows that have no other request present, as they keep no history of their own.
    """

    def __init__(self, lane: "Lane", name: str) -> None:
        super().__init__()
        self.lane = lane
        self.name = name
        self.flows: dict[str | None, Flow] = {}
        self.run_times = RunTimes()
        self.cheap_times = RunTimes()
        self.cheap_share = 0.0  # of the recent runs that asked whether to degrade
        self._cheap_streak = 0
        self.backlogged = 0  # flows with waiters
        self.backlogged_held = 0
        self._ranks: list[_Filed] = []

    def usual_times(self) -> RunTimes:
        """What a waiter can count on: it will degrade if it must."""
        return self.cheap_times if len(self.cheap_times.runs) >= _ENOUGH_CHEAP_RUNS else self.run_times

    def best_filed(self) -> _Filed | None:
        """The best rank, and its flow, among those that have a waiter in this worker."""
        ranks = self._ranks
        while ranks and ranks[0][0] is not ranks[0][2].rank:
            heappop(ranks)
        return ranks[0] if ranks else None

    def file(self, flow: Flow, rank: Rank | None) -> None:
        flow.rank = rank
        if rank:
            heappush(self._ranks, (rank, id(flow), flow))
        if len(self._ranks) > 2 * self.backlogged + 16:
            self._ranks = [filed for filed in self._ranks if filed[0] is filed[2].rank]
            heapify(self._ranks)

    def learn(self, seconds: float, complete: bool, cheap: bool) -> None:
        if not cheap:
            self._cheap_streak = 0
            self.run_times.add(seconds, complete)
            return
        self.cheap_times.add(seconds, complete)
        self._cheap_streak += 1
        if self._cheap_streak == WINDOW:
            # Old evidence must not keep every run degraded for good.
            self.run_times.forget()
