"""A fleet's rate windows. They are charged in Redis before a request starts, and locally during an outage."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from .._config.settings import TOKENS
from .._policy.flows import Request
from .files import digest
from .redis_link import Link

if TYPE_CHECKING:
    from limits import RateLimitItem

    from .windows import RateWindows

Charge = tuple["Sequence[RateLimitItem]", Request, int | None]

# Fixed windows, as in windows.py. Each charge is its tokens, '' for a request or '?' for a reservation, and then its
# rates, whose keys come in the same order. Each answer is the milliseconds for which the tenant is blocked, or 0, and
# then the windows that the charge has filled. For a reservation, they are all that it was counted in.
_CHARGE = """
local answers, first = {}, 0
local function count(i) return tonumber(redis.call('GET', KEYS[first + i]) or 0) end
local function add(i, amount, period)
    local total = redis.call('INCRBY', KEYS[first + i], string.format('%d', amount))
    if redis.call('PTTL', KEYS[first + i]) < 0 then redis.call('PEXPIRE', KEYS[first + i], period) end
    return total
end
for _, charge in ipairs(ARGV) do
    local tokens, rates, blocked = tonumber(string.match(charge, '^%S*')), {}, 0
    for unit, most, period in string.gmatch(charge, ' (%a)(%d+)/(%d+)') do
        rates[#rates + 1] = {in_tokens = unit == 't', most = tonumber(most), period = period}
    end
    for i, rate in ipairs(rates) do
        if not tokens and count(i) >= rate.most then
            blocked = math.max(blocked, 1, redis.call('PTTL', KEYS[first + i]))
        end
    end
    local answer = {blocked}
    for i, rate in ipairs(rates) do
        if tokens and rate.in_tokens then
            -- A refund must not open the next window with a credit.
            local amount = math.max(tokens, -count(i))
            if amount ~= 0 then add(i, amount, rate.period) end
        elseif not tokens and not rate.in_tokens and blocked == 0 then
            local total = add(i, 1, rate.period)
            if total >= rate.most or string.sub(charge, 1, 1) == '?' then
                answer[#answer + 1] = {i - 1, total, redis.call('PTTL', KEYS[first + i])}
            end
        end
    end
    answers[#answers + 1], first = answer, first + #rates
end
return answers
"""


class Charged(NamedTuple):
    blocked_for: float  # seconds until it can be charged, if its rates are used up
    windows: list[list[int]]  # each a rate's index, its count, and the milliseconds that it has left


class RedisRates:
    def __init__(self, link: Link, is_up: Callable[[], bool]) -> None:
        self._link = link
        self._is_up = is_up
        self.unsent: list[Charge] = []

    @cached_property
    def local(self) -> "RateWindows":
        from .windows import RateWindows, WindowTable

        return RateWindows(WindowTable(monotonic), monotonic)

    def blocked_for(self, rates: "Sequence[RateLimitItem]", request: Request) -> float:
        return self.local.blocked_for(rates, request)

    def charge(self, rates: "Sequence[RateLimitItem]", request: Request, tokens: int | None = None) -> None:
        if is_up := self._is_up():
            self.unsent.append((rates, request, tokens))
        # A reservation is accepted before Redis answers, so the next one has only the local count to go by.
        if not is_up or _is_reservation(request, tokens):
            self.local.charge(rates, request, tokens)

    def send(self, charges: Sequence[Charge]) -> list[Charged]:
        """Charge them in one round trip."""
        if not charges:
            return []
        keys = [
            f"{self._link.prefix}:rate:{digest(_window(rate, request))}"
            for rates, request, _ in charges
            for rate in rates
        ]
        texts = [
            ("?" if _is_reservation(request, tokens) else "" if tokens is None else str(tokens))
            + "".join(map(_text, rates))
            for rates, request, tokens in charges
        ]
        answers = self._link.connection.run(_CHARGE, keys, texts)
        return [Charged(milliseconds / 1000, windows) for milliseconds, *windows in answers]

    def remember(self, charges: Sequence[Charge], answers: Sequence[Charged]) -> None:
        """Bring the local windows up to date, so that a spent rate is refused without Redis. Needs the gate's lock."""
        if not any(map(any, answers)):
            return
        accepted_since = Counter(
            _window(rate, request)
            for rates, request, tokens in self.unsent
            if _is_reservation(request, tokens)
            for rate in rates
        )
        for (rates, request, _), answer in zip(charges, answers, strict=True):
            if answer.blocked_for:
                self.local.copy_window(rates[0], request, rates[0].amount, answer.blocked_for)
            for index, count, milliseconds in answer.windows:
                count += accepted_since[_window(rates[index], request)]
                self.local.copy_window(rates[index], request, count, milliseconds / 1000)


def _is_reservation(request: Request, tokens: int | None) -> bool:
    return request.arrival.promised and tokens is None


def _window(rate: "RateLimitItem", request: Request) -> str:
    return rate.key_for(request.route.request_class.name, repr(request.tenant))


def _text(rate: "RateLimitItem") -> str:
    return f" {'t' if rate.namespace == TOKENS else 'r'}{rate.amount}/{rate.get_expiry() * 1000}"
