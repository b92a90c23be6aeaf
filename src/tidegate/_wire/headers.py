"""What callers' headers say about their deadline, their longest wait and their attempt."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from math import inf, nan

from .._core.names import identify
from .._core.ticket import DEADLINE_HEADER, parse_milliseconds
from .._policy.flows import Arrival, Route

_ENVOY_TIMEOUT = "x-envoy-expected-rq-timeout-ms"
DEADLINE_HEADERS = (DEADLINE_HEADER, "grpc-timeout", _ENVOY_TIMEOUT)

_NUMBER = re.compile(r"\s*([0-9]{1,12}(?:\.[0-9]{1,20})?)\s*")
_GRPC_TIMEOUT = re.compile(r"\s*([0-9]{1,8})([HMSmun])\s*")
_GRPC_UNITS = {"H": 3600.0, "M": 60.0, "S": 1.0, "m": 1e-3, "u": 1e-6, "n": 1e-9}
_AMAZON_ATTEMPT = re.compile(r"attempt\s*=\s*([0-9]{1,6})", re.IGNORECASE)
_LONGEST = 256


class BadHeader(ValueError):
    """The caller sent one of our own headers in a form that we cannot read."""


class Terms:
    """What one request's headers have said so far."""

    time_left = inf
    # What the app would read in the deadline header. It is NaN if the header cannot be passed on as it is.
    time_in_header = inf
    deadline_source: str | None = None
    attempt = 1
    max_wait = inf
    wait_id: str | None = None
    envoy_timeout = inf
    wants_stream = False

    def arrival(
        self, route: Route, tenant: object, arrived: float, backlog: float = 0.0, on_last_thread: bool = False
    ) -> Arrival:
        """No header extends the class's own deadline."""
        left, source, max_wait = self.time_left, self.deadline_source, self.max_wait
        if (longest := route.request_class.deadline) <= left:
            left, source = longest, None
        later_deadline = None
        # Envoy sends its per-try timeout in place of the route's, and that one ends when the response begins.
        if self.wants_stream:
            max_wait = min(max_wait, self.envoy_timeout)
        elif self.envoy_timeout < left:
            later_deadline, left, source = arrived + left, self.envoy_timeout, _ENVOY_TIMEOUT
        tenant_id, plan = (None, None) if tenant is None else identify(tenant)
        return Arrival(
            route,
            tenant_id,
            arrived,
            arrived + left,
            source,
            self.attempt,
            max_wait,
            self.wait_id,
            backlog,
            on_last_thread,
            plan,
            later_deadline,
        )


Reader = Callable[[Terms, str], None]


def readers(deadline_headers: Iterable[str]) -> dict[str, Reader]:
    """By lower-case header name, the function that applies its value to a request's terms."""
    table: dict[str, Reader] = {
        "x-stainless-read-timeout": _read_max_wait,
        "x-stainless-timeout": _read_max_wait,
        "x-stainless-retry-count": partial(_read_attempt, 0),
        "grpc-previous-rpc-attempts": partial(_read_attempt, 0),
        "x-envoy-attempt-count": partial(_read_attempt, 1),
        "amz-sdk-request": _read_amazon_attempt,
        "accept": _read_accept,
        DEADLINE_HEADER.lower(): _distrust_own_deadline,
    }
    known: dict[str, Reader] = {
        DEADLINE_HEADER.lower(): _read_own_deadline,
        "grpc-timeout": _read_grpc_timeout,
        _ENVOY_TIMEOUT: _read_envoy_timeout,
    }
    for header in deadline_headers:
        name = header.strip().lower()
        table[name] = known.get(name) or partial(_read_foreign_deadline, name)
    return table


def _read_own_deadline(terms: Terms, text: str) -> None:
    try:
        seconds = parse_milliseconds(text)
    except ValueError as error:
        raise BadHeader(str(error)) from None
    terms.time_in_header = seconds if terms.time_in_header == inf and text.isdecimal() else nan
    _shorten(terms, seconds, "x-deadline-ms")


def _distrust_own_deadline(terms: Terms, text: str) -> None:
    terms.time_in_header = nan


def _read_foreign_deadline(name: str, terms: Terms, text: str) -> None:
    _shorten(terms, _foreign_timeout(text), name)


def _read_envoy_timeout(terms: Terms, text: str) -> None:
    terms.envoy_timeout = min(terms.envoy_timeout, _foreign_timeout(text))


def _foreign_timeout(text: str) -> float:
    """Milliseconds as seconds. To a proxy, 0 means no timeout."""
    return min((float(found[1]) / 1000 or inf for found in _values(_NUMBER, text)), default=inf)


def _read_accept(terms: Terms, text: str) -> None:
    if "text/event-stream" in text.lower():
        terms.wants_stream = True


def _read_grpc_timeout(terms: Terms, text: str) -> None:
    for found in _values(_GRPC_TIMEOUT, text):
        _shorten(terms, int(found[1]) * _GRPC_UNITS[found[2]], "grpc-timeout")


def _read_max_wait(terms: Terms, text: str) -> None:
    for found in _values(_NUMBER, text):
        # Some clients truncate to whole seconds, so that 0 can mean 900 ms.
        terms.max_wait = min(terms.max_wait, float(found[1]) or 1.0)


def _read_attempt(first: int, terms: Terms, text: str) -> None:
    if text != "0":
        for found in _values(_NUMBER, text):
            terms.attempt = max(terms.attempt, int(float(found[1])) + 1 - first)


def _read_amazon_attempt(terms: Terms, text: str) -> None:
    if found := _AMAZON_ATTEMPT.search(text[:_LONGEST]):
        terms.attempt = max(terms.attempt, int(found[1]))


def _values(form: re.Pattern[str], text: str) -> list[re.Match[str]]:
    """The well-formed values of a header. WSGI servers join repeated headers with commas."""
    parts = text.split(",") if len(text) <= _LONGEST else []
    return [found for part in parts if (found := form.fullmatch(part))]


def _shorten(terms: Terms, seconds: float, source: str) -> None:
    if seconds < terms.time_left:
        terms.time_left, terms.deadline_source = seconds, source
