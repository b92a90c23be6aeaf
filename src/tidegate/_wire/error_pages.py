"""Django, Flask and Quart turn an exception into a 500 before middleware sees it. Their signals tell which it was."""

import sys

from .._core import late
from .._core.late import Driver
from . import answers
from .answers import Answer


def listen() -> None:
    """Connecting again changes nothing."""
    for module in ("django.core.signals", "flask.signals"):
        if module in sys.modules:
            sys.modules[module].got_request_exception.connect(_note_failure)
    if "quart.signals" in sys.modules:
        sys.modules["quart.signals"].got_request_exception.connect(_note_failure_in_quart)


def in_place_of_500(driver: Driver, refusals: answers.Refusals) -> Answer | None:
    """The answer to the exception behind an app's error page, if the exception is one of ours."""
    admission = driver.admission
    error, driver.failure = sys.exception() or driver.failure or (admission.failure if admission else None), None
    return answers.for_error(error, refusals, admission.route.request_class.name if admission else None)


def _note_failure(sender: object, **details: object) -> None:
    for driver in late.drivers():
        driver.failure = sys.exception()


async def _note_failure_in_quart(sender: object, **details: object) -> None:
    # Quart would call a plain function in another thread, which is not handling the exception.
    _note_failure(sender)
