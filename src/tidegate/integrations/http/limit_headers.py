"""What a response's headers say about the provider's limits."""

import re
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from math import inf, nan
from typing import NamedTuple

from ..._policy.buckets import Report
from .providers import Rule, as_anthropic, as_used

_DAY = 86_400.0
_SECONDS = {b"h": 3600.0, b"m": 60.0, b"s": 1.0, b"ms": 0.001}
_DURATION_PART = re.compile(rb"(\d{1,9}(?:\.\d{1,9})?)(ms|h|m|s)")
_FORWARDED = b"llm_provider-"
_LITELLM_SCOPES = ("api_key", "model_per_key", "user", "end_user", "team", "team_member", "model_per_team")


class _Names(NamedTuple):
    """The headers of one limit, besides the one that gives its size."""

    unit: str
    remaining: bytes
    reset: bytes
    period: bytes
    date: bytes
    rule: Rule | None


def _known_limits() -> dict[bytes, _Names]:
    patterns: list[tuple[str, str, Rule | None]] = [("x-ratelimit-{}-project-tokens", "tokens", None)]
    for unit in ("requests", "tokens", "input_tokens", "output_tokens"):
        name = unit.replace("_", "-")
        patterns.append((f"x-ratelimit-{{}}-{name}", unit, None))
        patterns.append((f"anthropic-ratelimit-{name}-{{}}", unit, as_anthropic))
        rule: Rule | None = as_used if unit == "tokens" else None
        patterns += [(f"x-ratelimit-{scope}-{{}}-{name}", unit, rule) for scope in _LITELLM_SCOPES]
    known = {}
    for prefix in (b"", _FORWARDED):
        for pattern, unit, rule in patterns:
            limit, remaining, reset, period = (
                prefix + pattern.format(field).encode() for field in ("limit", "remaining", "reset", "renewalperiod")
            )
            known[limit] = _Names(unit, remaining, reset, period, prefix + b"date", rule)
    return known


_LIMITS = _known_limits()


class Layout(NamedTuple):
    """Which headers matter, as the response spells them."""

    limits: list[tuple[bytes, _Names]]
    content_type: bytes


@lru_cache(maxsize=32)
def layout_of(names: tuple[bytes, ...]) -> Layout:
    """A provider sends the same names with every response, so they are searched once."""
    spelled = {name.lower(): name for name in names}
    limits = []
    for name, as_sent in spelled.items():
        if known := _LIMITS.get(name):
            remaining, reset, period, date = (
                spelled.get(each, b"") for each in (known.remaining, known.reset, known.period, known.date)
            )
            limits.append((as_sent, _Names(known.unit, remaining, reset, period, date, known.rule)))
    # Whether `tokens` counts depends on the others.
    limits.sort(key=lambda limit: limit[1].unit == "tokens")
    return Layout(limits, spelled.get(b"content-type", b""))


def read_limits(headers: dict[bytes, bytes], layout: Layout, elapsed: float) -> tuple[list[Report], Rule | None]:
    """The tightest limit in each unit, and the provider's way of counting if the headers give it away.

    The request was sent `elapsed` seconds ago.
    """
    tightest: dict[str, Report] = {}
    rule = None
    for name, (unit, remaining_name, reset_name, period_name, date_name, its_rule) in layout.limits:
        try:
            limit, remaining = float(headers[name]), float(headers[remaining_name])
        except (KeyError, ValueError):
            continue
        if not (0 < limit < inf and 0 <= remaining < inf):
            continue
        if its_rule and rule is not as_anthropic:
            rule = its_rule
        if unit == "tokens" and "input_tokens" in tightest and _repeats_its_parts(limit, tightest):
            continue
        if remaining > limit:
            remaining = limit
        used_share = 1 - remaining / limit
        reset = _reset(headers.get(reset_name), headers.get(date_name), elapsed)
        if its_rule is as_anthropic and reset > used_share * 60:
            # Its buckets refill evenly, and a reset that dates from the end of a long call would suggest otherwise.
            reset = used_share * 60
        period = _period(headers.get(period_name), reset, used_share)
        report = Report(unit, limit, remaining, reset if reset <= 2 * period else None, period)
        rival = tightest.get(unit)
        if not rival or (remaining, report.reset is None) < (rival.remaining, rival.reset is None):
            tightest[unit] = report
    return list(tightest.values()), rule


def _repeats_its_parts(limit: float, reports: dict[str, Report]) -> bool:
    """Unless a workspace has its own limit, Anthropic's `tokens` only repeats input or output, or their sum."""
    of_input = reports["input_tokens"].limit
    of_output = reports["output_tokens"].limit if "output_tokens" in reports else 0.0
    return limit in (of_input, of_output, of_input + of_output)


def _number(text: bytes) -> float:
    try:
        return float(text)
    except ValueError:
        return nan


def _reset(text: bytes | None, date: bytes | None, elapsed: float) -> float:
    """Seconds from the request, or NaN. Azure sends a number, OpenAI `6m0s`, and Anthropic an instant."""
    if not text:
        return nan
    if text[-1] in b"smh":
        seconds = 0.0
        for amount, unit in _DURATION_PART.findall(text):
            seconds += float(amount) * _SECONDS[unit]
    elif date and ord(":") in text:
        try:
            # By the provider's own clock, so that ours need not agree.
            seconds = (datetime.fromisoformat(text.decode()) - _instant(date)).total_seconds() + elapsed
        except (OverflowError, TypeError, ValueError):
            return nan
    else:
        seconds = _number(text)
    # Azure also sends 0 when it does not know.
    return seconds if seconds > 0 else nan


@lru_cache(maxsize=1)  # for the several limits of one response
def _instant(date: bytes) -> datetime:
    return parsedate_to_datetime(date.decode("latin-1"))


def _period(text: bytes | None, reset: float, used_share: float) -> float:
    if text and 1 <= (stated := _number(text)) <= 31 * _DAY:
        return stated
    # OpenAI and Groq put daily limits in the same headers, and only the slow refill shows it.
    return _DAY if reset > 120 and abs(reset - used_share * _DAY) < 0.1 * reset else 60.0
