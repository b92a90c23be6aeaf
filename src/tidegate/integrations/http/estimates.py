"""Predicts a call's tokens from its size, and learns from what its model reported for earlier calls."""

from .model_request import ModelRequest
from .providers import Rule, Usage

_USUAL_TOKENS_PER_BYTE = 0.25
_USUAL_OUTPUT = 256.0
# Input beyond this came from elsewhere, such as a stored conversation or an image's URL, and does not grow with size.
_MOST_TOKENS_PER_BYTE = 0.5
_LIKE_EARLIER = 10
# The newest call never weighs less than one in so many.
_MOST_SAMPLES = 5


class Estimator:
    """Moving averages for one model. Threads that race can lose a sample, and nothing more."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self._samples = 0
        # Sizes and tokens are averaged apart, so that a short call says little about a long one.
        self._size = 1.0
        self._sent = _USUAL_TOKENS_PER_BYTE
        self._from_elsewhere = 0.0
        self._cached = 0.0
        self._output = _USUAL_OUTPUT

    def expect(self, request: ModelRequest) -> Usage:
        size, per_byte = request.size, self._sent / self._size
        tokens = size * per_byte + self._from_elsewhere
        # Short calls are mostly JSON's own words, so they say nothing of one that is many times their size.
        if (unlike_earlier := size - _LIKE_EARLIER * self._size) > 0:
            tokens += unlike_earlier * max(_USUAL_TOKENS_PER_BYTE - per_byte, 0)
        cached_share = min(self._cached / (self._sent + self._from_elsewhere), 1)
        output = self._output if request.endpoint.has_output else 0
        if request.max_output and request.max_output < output:
            output = request.max_output
        return Usage(tokens, tokens * cached_share, output)

    def at_least(self, request: ModelRequest) -> Usage:
        """What the request itself shows, however large earlier calls were."""
        expected = self.expect(request)
        tokens = min(expected.input, request.size * _USUAL_TOKENS_PER_BYTE)
        return Usage(tokens, min(expected.cached, tokens), 0)

    def learn(self, request: ModelRequest, usage: Usage) -> None:
        self._samples += self._samples < _MOST_SAMPLES
        weight = 1 / self._samples
        sent = min(usage.input, request.size * _MOST_TOKENS_PER_BYTE)
        self._size += weight * (request.size - self._size)
        self._sent += weight * (sent - self._sent)
        self._from_elsewhere += weight * (usage.input - sent - self._from_elsewhere)
        self._cached += weight * (usage.cached - self._cached)
        self._output += weight * (usage.output - self._output)
