"""One request inside the app, from the call to `close()`."""

import errno
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import copy_context
from functools import partial
from http import HTTPStatus
from math import inf
from socket import SHUT_RD
from time import monotonic
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from .._core import current, late
from .._core.admission import FINISHED, Admission, Outcome, outcome_of
from .._core.ticket import GateTicket
from .._policy.flows import STARTED, Arrival, ClassState, Route
from .._report.shed_log import logger
from .._wire import answers, error_pages
from .._wire.answers import Answer
from .._wire.framing import bytes_promised
from .._wire.routing import DOWNLOAD_RATE, Routing
from . import connection, watchdog
from .upload import Upload, drain, has_body

Arrive = Callable[["Run", WSGIEnvironment, Route, object, bool], Arrival]

_STATUS_LINES = {status.value: f"{status.value} {status.phrase}" for status in HTTPStatus}
# The runs that occupy one of this process's threads, whichever gate they belong to.
occupied: set[int] = set()


class _Activity:
    """This process's present stretch of work without a pause."""

    def __init__(self) -> None:
        self.busy_since = -inf
        self.last_end = -inf
        self.least_stamp_age = 0.0  # of its requests by the proxy's clock, which is how far that clock can be behind


activity = _Activity()


class Run:
    """The response that the server iterates and closes. Closing it frees the slot."""

    _body: Iterable[bytes] = ()
    _close_body: Callable[[], object] | None = None
    _is_file = False
    _cut_off_at = inf
    _sent: int | None = None  # bytes of body, from the first chunk on
    is_gated = False
    is_cut = False
    is_unmatched = False
    failure: BaseException | None = None
    judged_at = 0.0

    def __init__(
        self, routing: Routing, environ: WSGIEnvironment, start_response: StartResponse, arrive: Arrive
    ) -> None:
        self.admission: Admission | None = None
        self.engine = routing.engine
        self.began = self.engine.clock()
        self._arrive = arrive
        self.socket: connection.Connection | None = None
        self.upload: Upload | None = None
        self._complete = False
        self.computed = False  # the body is in memory, and no work is left for iteration or `close()`
        self.stalled = False  # the request's body came too slowly, and has been cut off
        self._status = ""
        self._replacement: Answer | None = None
        self._routing = routing
        self._environ = environ
        self._start_response = start_response
        # The ticket must be there for streaming generators, and gone for the thread's next request.
        self.context = copy_context()
        # A WSGI server never passes a context on, so any request in this one is the same, seen by other middleware.
        self.own_block = self.context.run(current.enter_request, current.in_request(), None, self)

    @property
    def is_responding(self) -> bool:
        return self._status != ""

    def arrival(self, request_class: ClassState, tenant: object) -> Arrival:
        environ = self._environ
        rule = getattr(environ.get("werkzeug.request"), "url_rule", None)
        route = self._routing.late_route(request_class, environ["REQUEST_METHOD"], getattr(rule, "rule", None))
        arrival = self._arrive(self, environ, route, tenant, True)
        if self.socket is not None:
            watchdog.watch(self)  # a reservation's stream has a slot that this object does not know of
        return arrival

    async def wait(self, admission: Admission) -> None:
        """An `async def` view has its event loop to itself."""
        self.block(admission)

    def block(self, admission: Admission) -> None:
        self.engine.block(admission, None if self.socket is None else partial(connection.caller_left, self.socket))

    def decided(self, admission: Admission) -> None:
        environ = self._environ
        if admission.state != STARTED:
            occupied.discard(id(self))
            return
        if admission.deadline != inf:
            environ["HTTP_X_DEADLINE_MS"] = str(admission.milliseconds_at_start())
        elif self._routing.enforce:
            environ.pop("HTTP_X_DEADLINE_MS", None)
        if self.socket is not None:
            if has_body(environ):
                self.upload = environ["wsgi.input"] = Upload(environ["wsgi.input"], self._routing.stall_seconds)
            watchdog.watch(self)

    def writes_to_nobody(self) -> bool:
        socket = self.socket
        return self.is_responding and not self._complete and socket is not None and connection.caller_left(socket)

    def call(self, app: WSGIApplication) -> Iterable[bytes]:
        try:
            body = self.context.run(app, self._environ, self._start)
        except BaseException as error:
            answer = self.answer_to(error) if self.is_gated or self._sent is None else None
            self.end(outcome_of(type(error)))
            if answer is None:
                raise
            return self.answer(answer)
        if self._replacement:
            self._close_body = getattr(body, "close", None)
            self._close()
            return self.answer(self._replacement)
        is_file = False
        if not (is_done := self.computed or type(body) is list or type(body) is tuple):
            wrapper = self._environ.get("wsgi.file_wrapper")
            is_file = type(body) is wrapper or hasattr(body, "filelike") or hasattr(body, "fileno")
        if is_done or (is_file and self.admission is None):
            self._complete = True
            self.end()
            return self._then_close(body) if self.stalled else body
        self._close_body = getattr(body, "close", None)
        if is_file:
            return self._lend_file(body)
        self._body = body
        return self

    def __iter__(self) -> Iterator[bytes]:
        return self._chunks() if self.socket is not None else self._chunks_then_close()

    def _chunks_then_close(self) -> Iterator[bytes]:
        """Test clients read or drop the body, but rarely call `close()`."""
        try:
            yield from self._chunks()
        finally:
            self.close()

    def _chunks(self) -> Iterator[bytes]:
        run = self.context.run
        sent = False
        try:
            chunks = run(iter, self._body)
            while (chunk := run(next, chunks, None)) is not None and not self._replacement:
                sent = True
                self._prepare_to_send(chunk)
                yield chunk
                self._cut_off_at = inf
                if (
                    (admission := self.admission)
                    and admission.route.request_class.cancellable
                    and not self._has_answered()
                ):
                    GateTicket(admission).ceiling().__enter__()
        except Exception as error:
            answer = None if self.is_cut else self.answer_to(error)
            if answer is None:
                raise
            if sent:
                # The server breaks the connection off, so that half an answer cannot pass for a whole one.
                self._warn(f"ended a response early: {error!r}")
                for driver in late.drivers(self.own_block):
                    driver.is_cut = True
                if event := answers.as_last_event(
                    answers.for_error(error, answers.Refusals()) or answer, self._headers
                ):
                    yield event
                if isinstance(socket := self._find_socket(), int):  # uwsgi does not frame a stream
                    connection.reset_on_close(socket)
                raise
            yield from self._respond(answer)
            return
        if self._replacement:
            yield from self._respond(self._replacement)
        else:
            self._complete = True

    def close(self) -> None:
        self._close()
        if self.stalled and "gunicorn.socket" in self._environ:
            # Gunicorn would keep the connection, and take the rest of the body for another request.
            # On this error it closes the connection quietly.
            raise ConnectionResetError(errno.ECONNRESET, "the request's body was cut off")

    def end(self, outcome: Outcome | None = None) -> None:
        """Free the slot and the thread. Without an `outcome`, the response tells how the run has ended."""
        block, admission = self.own_block, self.admission
        if block.ended:
            return
        block.end_request(self._complete)
        if not self.is_gated:
            if self.is_unmatched:
                self._routing.count_unmatched()
            return
        occupied.discard(id(self))
        watchdog.watched.pop(id(self), None)
        activity.last_end = monotonic()
        if admission is not None:
            self.admission = None
            if outcome is None:
                outcome = Outcome.FAILED if self._status >= "4" else FINISHED if self._complete else Outcome.ABANDONED
            self.engine.release(admission, outcome)

    def __del__(self) -> None:
        # Test clients, and some middleware, never call `close()`.
        if not self.own_block.ended:
            self.engine.from_anywhere(self.end)

    def drain(self) -> None:
        """Drop the unread body, which could cost the caller its answer."""
        if not self.stalled:
            self.stalled = drain(self._find_socket(), self._environ)

    def answer(self, answer: Answer) -> Iterable[bytes]:
        """Respond in the app's place."""
        body = self._respond(answer)
        return self._then_close(body) if self.stalled else body

    def _respond(self, answer: Answer) -> list[bytes]:
        self.drain()
        status = _STATUS_LINES[answer.status]
        if self._status:
            self._start_response(status, answer.text_headers(), sys.exc_info())
        else:
            self._start_response(status, answer.text_headers())
        return [] if self._environ["REQUEST_METHOD"] == "HEAD" else [answer.body]

    def answer_to(self, error: BaseException) -> Answer | None:
        """The answer to an exception from the app, if the gate is its cause."""
        class_name = self._class_name()
        if self.upload and self.upload.stalled and isinstance(error, Exception):
            return answers.upload_stalled(class_name)
        return answers.for_error(error, self._routing.refusals, class_name)

    def check_caller(self, now: float) -> None:
        socket, upload, admission = self.socket, self.upload, self.admission
        # A thread cannot be cancelled, but it can find that its time is up.
        if (
            admission
            and admission.route.request_class.cancellable
            and socket is not None
            and connection.caller_left(socket)
            and not self._has_answered()  # asked last, because the app's thread goes on meanwhile
        ):
            admission.call_off()
        if socket is not None and upload and now >= upload.cut_off_at and not upload.stalled:
            self.stalled = upload.stalled = True
            self._warn("cut off a slow caller:")
            connection.cut_off(socket, SHUT_RD)
        if now < self._cut_off_at:
            return
        if self._is_file:
            # The server sends a file where we cannot see its progress. No work is left, so let it go on slotless.
            self.end()
        elif socket is not None:
            self._warn("cut off a slow caller:")
            connection.cut_off(socket)
            self.socket = None

    def _start(self, status: str, headers: list[tuple[str, str]], exc_info: Any = None) -> Callable[[bytes], object]:
        # Frameworks turn our exceptions into their own error pages before we can catch them.
        if status >= "4" and not (self._status or self.computed):
            if self.upload and self.upload.stalled:
                self._replacement = answers.upload_stalled(self._class_name())
            elif status.startswith("500"):
                self._replacement = error_pages.in_place_of_500(self, self._routing.refusals)
            if self._replacement:
                return len
        self._headers = headers
        self._status = status
        start = self._start_response
        self._servers_write = start(status, headers, exc_info) if exc_info else start(status, headers)
        return self._write

    def _write(self, chunk: bytes) -> None:
        self._prepare_to_send(chunk)
        try:
            self._servers_write(chunk)
        finally:
            self._cut_off_at = inf

    def _has_answered(self) -> bool:
        """What follows a whole answer, such as a callback on closing, was not promised to be safe to cut."""
        if self._complete or self._sent is None or not self._status:
            return self._complete
        length = next((value for name, value in self._headers if name.lower() == "content-length"), "")
        return self._sent >= bytes_promised(self._environ["REQUEST_METHOD"], self._status[:3], length)

    def _prepare_to_send(self, chunk: bytes) -> None:
        if not self._sent and chunk and self.admission:
            self.admission.response_begins()
        self._sent = (self._sent or 0) + len(chunk)
        self._cut_off_at = monotonic() + self._routing.stall_seconds + len(chunk) / DOWNLOAD_RATE

    def _lend_file(self, body: Any) -> Iterable[bytes]:
        """Keep the server's own file wrapper, or it could not use sendfile."""
        self._complete = self._is_file = True
        self._cut_off_at = monotonic() + self._routing.stall_seconds
        try:
            body.close = self.close
        except AttributeError:
            self._body = body
            return self
        return body  # type: ignore[no-any-return]

    def _then_close(self, body: Iterable[bytes]) -> Iterable[bytes]:
        """`body`, for a request whose slot is free already but which still needs our `close()`."""
        self._body, self._close_body, self._replacement = body, getattr(body, "close", None), None
        return self

    def _close(self) -> None:
        self._cut_off_at = inf
        close_body, self._close_body = self._close_body, None
        try:
            if close_body:
                self.context.run(close_body)
        finally:
            self.end()

    def _find_socket(self) -> connection.Connection | None:
        return self.socket if self.is_gated else connection.find_socket(self._environ)

    def _warn(self, event: str) -> None:
        logger.warning("%s class=%r route=%r", event, self._class_name(), self.admission and self.admission.route.name)

    def _class_name(self) -> str | None:
        return self.admission.route.request_class.name if self.admission else None
