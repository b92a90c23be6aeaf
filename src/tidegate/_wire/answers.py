"""The responses that the gate gives in the app's place."""

import json
from functools import lru_cache
from http import HTTPStatus
from math import ceil
from typing import NamedTuple

from .._config.errors import DeadlineExceeded, Overloaded, Reason
from .._core import current
from .._core.admission import Admission
from .._policy.triage import LONGEST_RETRY_AFTER

Headers = list[tuple[bytes, bytes]]

_PROBLEM = (b"content-type", b"application/problem+json")
_EXPOSE = (b"access-control-expose-headers", b"Retry-After, retry-after-ms")
_DETAILS = {
    Reason.QUEUE_FULL: "Every slot is busy and there is no room to wait.",
    Reason.WAIT_TOO_LONG: "The request cannot start within the longest allowed wait.",
    Reason.DEADLINE_TOO_CLOSE: "After its wait, the request would not finish by its deadline.",
    Reason.EXPIRED: "The request's time ran out before it could start.",
    Reason.DISPLACED: "The request gave up its place in the queue to more urgent work.",
    Reason.ABANDONED: "The caller left before the request could start.",
    Reason.RATE_LIMITED: "The caller has used up its rate for now.",
    Reason.DRAINING: "The server is shutting down.",
}


class Answer(NamedTuple):
    status: int
    headers: Headers
    body: bytes

    def text_headers(self) -> list[tuple[str, str]]:
        return [(name.decode(), value.decode()) for name, value in self.headers]


def content(content_type: str, body: bytes, status: int = 200) -> Answer:
    headers = [(b"content-type", content_type.encode()), (b"content-length", b"%d" % len(body))]
    return Answer(status, [*headers, (b"cache-control", b"no-store")], body)


def for_refusal(admission: Admission, status: int) -> Answer:
    """The answer to a shed request."""
    if (
        admission.reason is Reason.EXPIRED
        and admission.arrival.deadline_source
        and admission.deadline <= admission.arrived + admission.arrival.backlog
    ):
        return final(
            408, Reason.EXPIRED, "The request's deadline had passed on arrival.", admission.route.request_class.name
        )
    answer = _refusal(
        status, admission.reason, admission.route.request_class.name, admission.retry_after, admission.estimated_wait
    )
    # Unlike a handler's own refusal, this one has surely done no work.
    answer.headers.append((b"x-should-retry", b"true"))
    return answer


def for_error(error: BaseException | None, status: int, class_name: str | None = None) -> Answer | None:
    """The answer to an exception from a handler, if the exception is one of ours."""
    if class_name is None and (admission := current.first_admission(current.INNERMOST.get())):
        class_name = admission.route.request_class.name
    if isinstance(error, BaseExceptionGroup):
        answers = [for_error(each, status, class_name) for each in error.exceptions]
        return answers[0] if all(answers) else None
    if isinstance(error, Overloaded):
        return _refusal(status, error.reason, error.class_name or class_name, error.retry_after, error.estimated_wait)
    return ceiling_reached(class_name) if isinstance(error, DeadlineExceeded) else None


def ceiling_reached(class_name: str | None) -> Answer:
    return final(504, Reason.EXPIRED, "The run did not finish by its deadline.", class_name)


def upload_stalled(class_name: str | None) -> Answer:
    return final(408, None, "The request's body arrived too slowly.", class_name)


def final(status: int, reason: Reason | None, detail: str, class_name: str | None) -> Answer:
    """A problem that the same request would meet again."""
    body = _problem(status, reason, detail, class_name) + b"}"
    return Answer(status, [_PROBLEM, (b"content-length", b"%d" % len(body)), (b"x-should-retry", b"false")], body)


def _refusal(status: int, reason: Reason, class_name: str | None, retry_after: float, wait: float) -> Answer:
    milliseconds = ceil(min(retry_after, LONGEST_RETRY_AFTER) * 1000 - 1e-6) or 1
    body = b'%b, "retry_after": %d.%03d, "estimated_wait": %.3f}' % (
        _problem(status, reason, _DETAILS[reason], class_name),
        *divmod(milliseconds, 1000),
        wait if wait < 1e12 else 1e12,  # JSON has no infinity or NaN
    )
    headers = [
        _PROBLEM,
        (b"content-length", b"%d" % len(body)),
        (b"retry-after", b"%d" % ((milliseconds + 999) // 1000)),
        (b"retry-after-ms", b"%d" % milliseconds),
        _EXPOSE,
    ]
    return Answer(status, headers, body)


@lru_cache(maxsize=256)
def _problem(status: int, reason: Reason | None, detail: str, class_name: str | None) -> bytes:
    """A problem document without its closing brace."""
    title = HTTPStatus(status).phrase
    problem = {"title": title, "status": status, "reason": reason, "detail": detail, "class": class_name}
    return json.dumps(problem).encode()[:-1]
