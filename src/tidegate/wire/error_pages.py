"""Django and Flask turn an exception into their own 500 before middleware sees it. Their signals tell which it was."""

import sys

from ..gate_ticket import GateTicket
from ..ticket import CURRENT
from . import answers
from .answers import Answer


def listen() -> None:
    """Connecting again changes nothing."""
    for module in ("django.core.signals", "flask.signals"):
        if module in sys.modules:
            sys.modules[module].got_request_exception.connect(_note_failure)


def in_place_of_500(ticket: GateTicket, refusal_status: int) -> Answer | None:
    """The answer to the exception behind an app's error page, if the exception is one of ours."""
    error, ticket.failure = ticket.failure or sys.exception(), None
    if error is None and ticket._cut:
        return answers.ceiling_reached(ticket.route.lane.name)
    return answers.for_error(error, refusal_status, ticket.route.lane.name)


def _note_failure(sender: object, **details: object) -> None:
    if isinstance(ticket := CURRENT.get(), GateTicket):
        ticket.failure = sys.exception()
