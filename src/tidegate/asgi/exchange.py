"""One request's messages: watched on their way to and from the app, or answered in its place."""

import sys
from collections.abc import Awaitable
from contextlib import suppress
from time import monotonic
from types import CoroutineType

from .._config.errors import DeadlineExceeded, Overloaded
from .._core import late
from .._core.admission import FINISHED, Admission, Outcome
from .._runtime import waking
from .._runtime.waking import running_loop
from .._wire import answers, error_pages
from .._wire.answers import Answer
from .._wire.routing import DOWNLOAD_RATE, DRAIN_BYTES, DRAIN_SECONDS, UPLOAD_RATE, Routing
from . import eager
from .listener import Listener
from .types import Message, Receive, Scope, Send

_DONE = object()
_LET_SEND_END = 0.25
# Early hints and pushes are neither a response's start nor its body.
_BODIES = frozenset({"http.response.body", "http.response.pathsend", "http.response.zerocopysend"})


class Exchange:
    _upload_debt = 0.0  # seconds spent waiting for the body that its bytes have not paid for
    _sent = 0
    _last_chunk = 0
    is_gated = False
    is_cut = False
    failure: BaseException | None = None

    def __init__(self, routing: Routing, scope: Scope, receive: Receive, send: Send) -> None:
        self._routing = routing
        self.engine = routing.engine
        self._scope = scope
        self._source = receive
        self._sink = send
        self.admission: Admission | None = None
        self.listener: Listener | None = None
        self.status = 0  # of the response, once it has started
        self.complete = False
        self.stalled = False  # the caller was too slow, and has been cut off
        self.replacement: Answer | None = None  # what to say in place of the 500 that the app tried to send
        self._asyncio = running_loop() is not None
        self.uploaded = False

    @property
    def is_responding(self) -> bool:
        return self.status != 0

    def outcome(self) -> Outcome:
        """How the run has ended, if the app has returned without an exception."""
        return Outcome.FAILED if self.status >= 400 else FINISHED if self.complete else Outcome.ABANDONED

    def listen(self) -> Listener:
        """Start to listen for a hang-up, unless we do already."""
        assert self.admission is not None
        if self.listener is None:
            self.listener = Listener(self._source, self.admission)
            self._source = self.listener.receive
        self.listener.admission = self.admission
        return self.listener

    async def receive(self) -> Message:
        if self.stalled:
            return {"type": "http.disconnect"}
        if self.uploaded:
            return await self._source()
        message: Message
        message, rest = eager.begin(self._source(), self._asyncio)
        if rest is not None:
            message = await self._receive_slowly(rest)
        if not message.get("more_body"):
            self.uploaded = True
        elif self._upload_debt:
            self._upload_debt = max(0.0, self._upload_debt - len(message.get("body", b"")) / UPLOAD_RATE)
        return message

    async def send(self, message: Message) -> None:
        kind = message["type"]
        if kind == "http.response.start":
            last = False
            status = message["status"]
            if status >= 400 and (self.is_gated or status == 500):
                self.replacement = self._in_place_of(status)
                if self.replacement:
                    return
                # An error handler is answering for us.
                if not self.uploaded and isinstance(sys.exception(), Overloaded | DeadlineExceeded):
                    await self._drain()
            self.status, self._start = status, message
            if self.admission and self.admission.arrival.later_deadline:
                self.admission.response_begins()
        elif self.replacement:
            return
        elif self.stalled:
            raise BrokenPipeError("the caller was too slow")
        else:
            last = kind in _BODIES and not message.get("more_body")  # `ends_body`, without the cost of a call
        # Even the headers can block, behind an earlier response that the caller has not read.
        sending = self._sink(message)
        if self._asyncio and type(sending) is CoroutineType:
            # `eager.begin`, without the cost of a call and an exception.
            blocked_on = next(sending.__await__(), _DONE)
            if blocked_on is not _DONE:
                await self._send_slowly(eager.resume(sending, blocked_on), message, last)
        elif (rest := eager.begin(sending, self._asyncio)[1]) is not None:
            await self._send_slowly(rest, message, last)
        if last:
            self.complete = True
        elif "body" in message:
            self._sent += 1
            self._last_chunk = len(message["body"])

    async def answer(self, answer: Answer) -> None:
        """Respond in the app's place."""
        headers, body, linger = answer.headers, answer.body, False
        self.is_gated = True
        if not self.uploaded and not await self._drain():
            if self._scope.get("http_version", "1.1") < "2":
                headers = [*headers, (b"connection", b"close")]
            else:
                linger = self._body_is_coming()
        self.stalled, self.replacement = False, None
        with suppress(OSError):  # the caller has gone
            await self._sink({"type": "http.response.start", "status": answer.status, "headers": headers})
            if linger:
                # Data for a stream that has ended makes hypercorn drop the connection, with all its other streams.
                await self.send({"type": "http.response.body", "body": body, "more_body": True})
                await self._drain(self._routing.stall_seconds)
                body = b""
            await self.send({"type": "http.response.body", "body": body})

    async def tell_of_cut(self, answer: Answer) -> None:
        """The response has started, and will be broken off."""
        for driver in late.drivers():
            driver.is_cut = True
        if not self.complete and (event := answers.as_last_event(answer, self._start.get("headers", ()))):
            with suppress(OSError):
                await self.send({"type": "http.response.body", "body": event, "more_body": True})

    def _in_place_of(self, status: int) -> Answer | None:
        """A mounted or wrapped app makes its own error page for our exceptions before we can catch them."""
        if self.stalled:
            return answers.upload_stalled(self.class_name())
        return error_pages.in_place_of_500(self, self._routing.refusals) if status == 500 else None

    def class_name(self) -> str | None:
        return self.admission.route.request_class.name if self.admission else None

    async def _receive_slowly(self, rest: Awaitable[Message]) -> Message:
        if not self.is_gated:
            return await rest
        while True:
            began, sent = monotonic(), self._sent
            try:
                async with waking.timeout(self._routing.stall_seconds - self._upload_debt):
                    return await rest
            except TimeoutError:
                if self._sent == sent:
                    self.stalled = True
                    return {"type": "http.disconnect"}
            finally:
                # An app that streams meanwhile is only listening for a hang-up.
                self._upload_debt = self._upload_debt + monotonic() - began if self._sent == sent else 0.0
            rest = self._source()

    async def _send_slowly(self, rest: Awaitable[None], message: Message, last: bool) -> None:
        if not self.is_gated:
            return await rest
        size = len(message.get("body", b""))
        # Hypercorn's last send hangs while much of the body is unread.
        unread = last and not self.uploaded and self._has_body()
        stop_reading = waking.spawn(self._discard_quietly) if unread else None
        try:
            async with waking.timeout(self._routing.stall_seconds + max(size, self._last_chunk) / DOWNLOAD_RATE):
                await (rest if self._asyncio else _in_own_task(rest))
        except TimeoutError:
            self.stalled = True
            raise BrokenPipeError("the caller stopped reading") from None
        finally:
            if stop_reading:
                stop_reading()

    async def _drain(self, seconds: float = DRAIN_SECONDS) -> bool:
        """Drop the unread body, within bounds, and say whether all of it is gone."""
        if not self._has_body():
            self.uploaded = True
        elif self._body_is_coming():
            with suppress(TimeoutError):
                _, rest = eager.begin(self._discard(DRAIN_BYTES), self._asyncio)
                if rest is not None:
                    async with waking.timeout(seconds):
                        await rest
        return self.uploaded

    async def _discard(self, most: float) -> None:
        while most > 0 and not self.uploaded:
            message = await self._source()
            most -= len(message.get("body", b"")) or 1
            self.uploaded = not message.get("more_body")

    async def _discard_quietly(self) -> None:
        with suppress(Exception):
            await self._discard(DRAIN_BYTES)

    def _body_is_coming(self) -> bool:
        return not self.stalled and b"expect" not in dict(self._scope["headers"])

    def _has_body(self) -> bool:
        for name, value in self._scope["headers"]:
            if name in (b"content-length", b"transfer-encoding"):
                return bool(value != b"0")
        return bool(self._scope.get("http_version", "1.1") >= "2" and self._scope["method"] not in ("GET", "HEAD"))


def ends_body(message: Message) -> bool:
    return message["type"] in _BODIES and not message.get("more_body")


async def _in_own_task(sending: Awaitable[None]) -> None:
    """Under trio, hypercorn shields its writes, so that only a wait for one can be given up."""
    errors: list[Exception] = []
    done = False
    alarm = waking.async_alarm()

    async def send() -> None:
        nonlocal done
        try:
            await sending
        except Exception as error:
            errors.append(error)
        finally:
            done = True
            alarm.ring()

    cancel = waking.spawn(send)
    try:
        while not done:
            await alarm.sleep(3600)
    finally:
        if not done:
            import trio

            # If the app returns in the middle of a send, hypercorn starts a second response and its worker dies.
            with trio.move_on_after(_LET_SEND_END) as scope:
                scope.shield = True
                await alarm.sleep(_LET_SEND_END)
        cancel()
    if errors:
        raise errors.pop()
