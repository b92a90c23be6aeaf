"""What callers' headers say about their deadline, their patience and their attempt."""

import re
from collections.abc import Callable, Iterable
from functools import partial

from ..gate_ticket import GateTicket
from ..ticket import DEADLINE_HEADER, parse_milliseconds

DEADLINE_HEADERS = (DEADLINE_HEADER, "grpc-timeout", "x-envoy-expected-rq-timeout-ms")

Reader = Callable[[GateTicket, str], None]

_NUMBER = re.compile(r"\s*([0-9]{1,12}(?:\.[0-9]{1,20})?)\s*")
_GRPC_TIMEOUT = re.compile(r"\s*([0-9]{1,8})([HMSmun])\s*")
_GRPC_UNITS = {"H": 3600.0, "M": 60.0, "S": 1.0, "m": 1e-3, "u": 1e-6, "n": 1e-9}
_AMAZON_ATTEMPT = re.compile(r"attempt\s*=\s*([0-9]{1,6})", re.IGNORECASE)
_LONGEST = 256


class BadHeader(ValueError):
    """The caller sent one of our own headers in a form that we cannot read."""


def readers(deadline_headers: Iterable[str]) -> dict[str, Reader]:
    """By lower-case header name, the function that applies its value to a ticket."""
    table: dict[str, Reader] = {
        "x-stainless-read-timeout": _read_patience,
        "x-stainless-timeout": _read_patience,
        "x-stainless-retry-count": partial(_read_attempt, 0),
        "grpc-previous-rpc-attempts": partial(_read_attempt, 0),
        "x-envoy-attempt-count": partial(_read_attempt, 1),
        "amz-sdk-request": _read_amazon_attempt,
    }
    known: dict[str, Reader] = {DEADLINE_HEADER.lower(): _read_own_deadline, "grpc-timeout": _read_grpc_timeout}
    for header in deadline_headers:
        name = header.strip().lower()
        table[name] = known.get(name) or partial(_read_foreign_deadline, name)
    return table


def _read_own_deadline(ticket: GateTicket, text: str) -> None:
    try:
        deadline = ticket.arrived + parse_milliseconds(text)
    except ValueError as error:
        raise BadHeader(str(error)) from None
    if deadline < ticket.deadline:
        ticket.deadline = deadline
        ticket.deadline_source = "x-deadline-ms"


def _read_foreign_deadline(name: str, ticket: GateTicket, text: str) -> None:
    for found in _values(_NUMBER, text):
        # Envoy's 0 means no timeout.
        if milliseconds := float(found[1]):
            _shorten(ticket, milliseconds / 1000, name)


def _read_grpc_timeout(ticket: GateTicket, text: str) -> None:
    for found in _values(_GRPC_TIMEOUT, text):
        _shorten(ticket, int(found[1]) * _GRPC_UNITS[found[2]], "grpc-timeout")


def _read_patience(ticket: GateTicket, text: str) -> None:
    for found in _values(_NUMBER, text):
        # Some clients truncate to whole seconds, so that 0 can mean 900 ms.
        ticket.patience = min(ticket.patience, float(found[1]) or 1.0)


def _read_attempt(first: int, ticket: GateTicket, text: str) -> None:
    if text != "0":
        for found in _values(_NUMBER, text):
            ticket.attempt = max(ticket.attempt, int(float(found[1])) + 1 - first)


def _read_amazon_attempt(ticket: GateTicket, text: str) -> None:
    if found := _AMAZON_ATTEMPT.search(text[:_LONGEST]):
        ticket.attempt = max(ticket.attempt, int(found[1]))


def _values(form: re.Pattern[str], text: str) -> list[re.Match[str]]:
    """The well-formed values of a header. WSGI servers join repeated headers with commas."""
    parts = text.split(",") if len(text) <= _LONGEST else []
    return [found for part in parts if (found := form.fullmatch(part))]


def _shorten(ticket: GateTicket, seconds: float, source: str) -> None:
    if ticket.arrived + seconds < ticket.deadline:
        ticket.deadline = ticket.arrived + seconds
        ticket.deadline_source = source
