"""Django and Flask turn an exception into their own 500 before middleware sees it. Their signals tell which it was."""

import sys

from .._core import current
from .._core.admission import Admission
from . import answers
from .answers import Answer


def listen() -> None:
    """Connecting again changes nothing."""
    for module in ("django.core.signals", "flask.signals"):
        if module in sys.modules:
            sys.modules[module].got_request_exception.connect(_note_failure)


def in_place_of_500(admission: Admission, refusal_status: int) -> Answer | None:
    """The answer to the exception behind an app's error page, if the exception is one of ours."""
    error, admission.failure = sys.exception() or admission.failure, None
    return answers.for_error(error, refusal_status, admission.route.request_class.name)


def _note_failure(sender: object, **details: object) -> None:
    for admission in current.admissions(current.INNERMOST.get()):
        admission.failure = sys.exception()
