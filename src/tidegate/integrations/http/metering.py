"""One model call's dealings with its quota, from the estimate to the settlement."""

from functools import lru_cache
from time import monotonic
from typing import Any

from ..._config.errors import DeadlineExceeded, Overloaded
from ..._core.quota import Quota, Spending
from ..._policy.buckets import Cost
from .errors import past_the_sdk
from .estimates import Estimator
from .limit_headers import layout_of, read_limits
from .model_request import ModelRequest, model_request
from .overload import is_final
from .providers import Usage
from .retries import asked_pause
from .usage import BodyWatch, StreamWatch

_MODELS_REMEMBERED = 256
# Azure asks for a day when one request is too large, which must not stop the other calls.
_LONGEST_PAUSE = 60.0
_NOTHING = Cost(0, 0, 0, 0)
_ONE_REQUEST = Cost(1, 0, 0, 0)


class Meter:
    def __init__(self, quota: Quota) -> None:
        self.quota = quota
        self._estimator = lru_cache(_MODELS_REMEMBERED)(lambda model, rule: Estimator(rule))

    def attempt(self, request: Any) -> "MeteredAttempt | None":
        if (call := model_request(request)) is None:
            return None
        return MeteredAttempt(self.quota, self._estimator(call.model, call.endpoint.rule), call, request.headers)


class MeteredAttempt:
    def __init__(self, quota: Quota, estimator: Estimator, request: ModelRequest, headers: Any) -> None:
        self._quota = quota
        self._estimator = estimator
        self._request = request
        self._headers = headers
        self._expected = estimator.expect(request)

    def wait(self) -> None:
        try:
            try:
                self._reserve(self._expected).__enter__()
            except ValueError:
                # Calls that fail teach nothing, so an estimate that had grown too large would stay so.
                self._reserve(self._estimator.at_least(self._request)).__enter__()
        except (Overloaded, DeadlineExceeded, ValueError) as error:
            raise past_the_sdk(error, self._headers) from None
        self._sent_at = monotonic()

    async def wait_async(self) -> None:
        try:
            try:
                await self._reserve(self._expected).__aenter__()
            except ValueError:
                await self._reserve(self._estimator.at_least(self._request)).__aenter__()
        except (Overloaded, DeadlineExceeded, ValueError) as error:
            raise past_the_sdk(error, self._headers) from None
        self._sent_at = monotonic()

    def not_sent(self) -> None:
        self._spending._settle(_NOTHING, 0)

    def answered(self, response: Any) -> BodyWatch | None:
        """Take in the headers. It gives what the decoded body has to pass through, if anything."""
        headers = dict(response.headers.raw)
        layout = layout_of(tuple(headers))
        reports, rule = read_limits(headers, layout, monotonic() - self._sent_at)
        self._estimator.rule = rule or self._estimator.rule
        self._spending._heard(reports)
        if response.status_code >= 400:
            return None
        if response.status_code >= 300:
            self.not_sent()
            return None
        is_stream = headers.get(layout.content_type, b"").startswith(b"text/event-stream")
        watch = (StreamWatch if is_stream else BodyWatch)(self._settle)
        if not response.is_closed:
            return watch
        # A mock or a cache can answer with a body that is read already.
        watch.scan(response.content)
        watch.end()
        return None

    def failed(self, response: Any, body: bytes) -> None:
        if response.status_code != 429 or is_final(response.headers, body):
            # If the provider has kept any tokens, its headers have said so.
            self._spending._settle(_ONE_REQUEST, 0)
        else:
            pause = asked_pause(response.headers)
            self._spending._refused(pause and min(pause, _LONGEST_PAUSE))

    def _reserve(self, usage: Usage) -> Spending:
        cost = self._estimator.rule(usage, self._request.max_output)
        self._spending = Spending(self._quota, self._request.model, cost, is_estimate=True)
        return self._spending

    def _settle(self, reported: Usage | None, events: int | None) -> None:
        usage = reported or self._expected
        if not usage.input:
            usage = Usage(self._expected.input, self._expected.cached, usage.output)
        if events is not None:
            # An event carries about one token.
            usage = Usage(usage.input, usage.cached, min(events, self._request.max_output or events))
        elif reported and reported.input:
            self._estimator.learn(self._request, reported)
        self._spending._settle(self._estimator.rule(usage, self._request.max_output), usage.input + usage.output)
