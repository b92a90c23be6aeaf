"""When a gate's latest requests arrived and how long they ran. It holds no tenant, and never leaves the store."""

from math import isnan, nan
from struct import Struct
from zlib import crc32

from .._config.errors import Reason
from .._policy.flows import Request, Route

KEPT_REQUESTS = 20_000
# The arrival in Unix time, the seconds from then to its deadline, the seconds that it ran, and its class and route.
RECORD = Struct("=ddfI")
KEPT_BYTES = KEPT_REQUESTS * RECORD.size
NOT_RUN = nan
is_not_run = isnan

_pack = RECORD.pack
_MOST_BYTES = KEPT_BYTES * 5 // 4
_ROUTE_BITS = 12


def class_key(name: str) -> int:
    return crc32(name.encode(errors="replace")) >> _ROUTE_BITS


def class_key_of(route_key: int) -> int:
    return route_key >> _ROUTE_BITS


class _RouteKeys(dict[Route, int]):
    """Numbers that are the same in every worker."""

    def __missing__(self, route: Route) -> int:
        within_class = crc32(route.name.encode(errors="replace")) % (1 << _ROUTE_BITS)
        key = self[route] = class_key(route.request_class.name) << _ROUTE_BITS | within_class
        return key


class TrafficLog:
    """The gate's lock guards it."""

    __slots__ = ("_keys", "clock_to_unix", "records")

    def __init__(self, clock_to_unix: float) -> None:
        self.clock_to_unix = clock_to_unix
        self.records = bytearray()
        self._keys = _RouteKeys()

    def add(self, request: Request, ran: float) -> None:
        """Retries and borrowers need no slots of their own. A degraded run does not show how long the work takes."""
        if request.attempt == 1 and request.lender is None:
            arrived, records = request.arrived, self.records
            records += _pack(
                arrived + self.clock_to_unix,
                request.arrival.deadline - arrived,
                NOT_RUN if request.cheap else ran,
                self._keys[request.route],
            )
            if len(records) > _MOST_BYTES:
                del records[:-KEPT_BYTES]

    def add_refusal(self, request: Request) -> None:
        """It is kept only if more slots could have served it."""
        arrival = request.arrival
        if (
            request.reason not in (Reason.RATE_LIMITED, Reason.DRAINING)
            and not arrival.refusal
            and arrival.deadline > arrival.arrived + arrival.backlog
        ):
            self.add(request, NOT_RUN)
