"""Per-tenant rates: `limits`' fixed windows, kept in a table of fixed size.

`limits`' own memory storage grows with the number of tenants, and cannot be shared between processes.
"""

import mmap
import struct
from collections.abc import Callable, Sequence
from hashlib import blake2b

from limits import RateLimitItem
from limits.storage import Storage
from limits.strategies import FixedWindowRateLimiter

from .._config.settings import TOKENS
from .._policy.flows import Request

_CELL = struct.Struct("=QQd")  # the key's hash, its count, and the end of its window
_WAYS = 8
_SETS = 16384
_SET = struct.Struct("=" + "QQd" * _WAYS)
TABLE_BYTES = _SETS * _SET.size


class WindowTable(Storage):
    """When a key's set of cells is full, the window with the fewest hits is forgotten."""

    STORAGE_SCHEME = None

    def __init__(self, clock: Callable[[], float], memory: mmap.mmap | None = None) -> None:
        super().__init__()
        self._clock = clock
        self._memory = mmap.mmap(-1, TABLE_BYTES, access=mmap.ACCESS_COPY) if memory is None else memory

    @property
    def base_exceptions(self) -> type[Exception]:
        return OSError

    def incr(self, key: str, expiry: int, amount: int = 1) -> int:
        offset, digest, count, ends = self._find(key)
        _CELL.pack_into(self._memory, offset, digest, count + amount, ends if count else ends + expiry)
        return count + amount

    def get(self, key: str) -> int:
        return self._find(key)[2]

    def get_expiry(self, key: str) -> float:
        return self._find(key)[3]

    def clear(self, key: str) -> None:
        _CELL.pack_into(self._memory, self._find(key)[0], 0, 0, 0.0)

    def reset(self) -> None:
        self._memory[:] = bytes(TABLE_BYTES)

    def check(self) -> bool:
        return not self._memory.closed

    def _find(self, key: str) -> tuple[int, int, int, float]:
        """The key's cell: its offset, hash, count and end. A key without a window has none and ends now."""
        digest = int.from_bytes(blake2b(key.encode(errors="replace"), digest_size=8).digest())
        start = digest % _SETS * _SET.size
        cells = _SET.unpack_from(self._memory, start)
        now = self._clock()
        if digest in cells[::3]:
            way = cells[::3].index(digest)
            if cells[3 * way + 2] > now:
                return start + way * _CELL.size, digest, cells[3 * way + 1], cells[3 * way + 2]
        else:
            way = min(range(_WAYS), key=lambda way: cells[3 * way + 1] if cells[3 * way + 2] > now else 0)
        return start + way * _CELL.size, digest, 0, now


class RateWindows:
    def __init__(self, storage: Storage, clock: Callable[[], float]) -> None:
        self._limiter = FixedWindowRateLimiter(storage)
        self._clock = clock

    def blocked_for(self, rates: Sequence[RateLimitItem], request: Request) -> float:
        """Seconds until the request's tenant may be charged again, or 0 if it may now."""
        spent = (rate for rate in rates if not self._limiter.test(rate, *self._key(request)))
        ends = max(
            (self._limiter.get_window_stats(rate, *self._key(request)).reset_time for rate in spent), default=None
        )
        return 0.0 if ends is None else max(ends - self._clock(), 0.001)

    def charge(self, rates: Sequence[RateLimitItem], request: Request, tokens: int | None = None) -> bool:
        """Whether every rate had room. Those after one that had none are not charged. Tokens are always counted."""
        key, in_tokens = self._key(request), [rate for rate in rates if rate.namespace == TOKENS]
        if tokens is not None:
            for rate in in_tokens:
                # A refund must not open the next window with a credit.
                amount = tokens if tokens > 0 else max(tokens, -self._limiter.storage.get(rate.key_for(*key)))
                if amount:
                    self._limiter.hit(rate, *key, cost=amount)
            return True
        return all(self._limiter.test(rate, *key) for rate in in_tokens) and all(
            self._limiter.hit(rate, *key) for rate in rates if rate.namespace != TOKENS
        )

    def copy_window(self, rate: RateLimitItem, request: Request, count: int, seconds: float) -> None:
        """Take over another storage's count for the tenant, and the time that its window has left."""
        storage = self._limiter.storage
        storage.clear(rate.key_for(*self._key(request)))
        storage.incr(rate.key_for(*self._key(request)), seconds, count)  # type: ignore[arg-type]

    def _key(self, request: Request) -> tuple[str, ...]:
        return request.route.request_class.name, repr(request.tenant)
