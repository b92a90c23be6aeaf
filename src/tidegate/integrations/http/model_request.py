"""What the estimate needs to know of a request, found without reading through its prompt."""

import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .providers import Endpoint, endpoint_at
from .usage import count

SDK_MODULES = ("openai._base_client", "anthropic._base_client")

_LONGEST_NAME = 200
# An image costs about as much as this many bytes of text, however long its encoding is.
_ATTACHMENT_BYTES = 6000
# It jumps from sample to sample, without reading what lies between, until one looks like base64.
_TO_BASE64 = re.compile(rb"(?s)(?:.{%d})+?(?=[A-Za-z0-9+/\\_-]{48})" % _ATTACHMENT_BYTES)
_ATTACHMENT_KEY = re.compile(rb'"(?:data|file_data|result|encrypted_content|signature)": ?$')


@dataclass(slots=True)
class _Fields:
    model: str | None
    max_output: float
    has_prompt: bool


@dataclass(slots=True)
class ModelRequest:
    endpoint: Endpoint
    model: str | None
    max_output: float
    size: int


def build_and_remember(build_request: Callable[..., Any], *args: Any, **more: Any) -> Any:
    """A client's `build_request`, which notes the body's fields while they are still a dict.

    Parsing a long body again, or even searching it, would cost more than all the rest of the metering.
    """
    request = build_request(*args, **more)
    fields = more.get("json")
    if more.get("content") is not None:
        # The SDKs hand over bytes, and have no hook that sees the dict and that their copies inherit.
        caller = sys._getframe(1)
        fields = caller.f_locals.get("json_data") if caller.f_globals.get("__name__") in SDK_MODULES else None
    if isinstance(fields, dict):
        # On the body, so that the note follows a redirect and goes if a hook replaces the body.
        request.stream._tidegate = _fields(fields)
    return request


def model_request(request: Any) -> ModelRequest | None:
    """None if this POST, whose body is in memory, is no model call."""
    url = request.url
    if (endpoint := endpoint_at(url.raw_host, url.path)) is None:
        return None
    body = b"".join(request.stream)
    fields = getattr(request.stream, "_tidegate", None) or _parse(body)
    if fields is None or not ((model := endpoint.deployment or fields.model) or fields.has_prompt):
        return None
    return ModelRequest(endpoint, model and model[:_LONGEST_NAME], fields.max_output, _size_as_text(body))


def _parse(body: bytes) -> _Fields | None:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        return None
    return _fields(fields) if isinstance(fields, dict) else None


def _fields(body: dict[str, Any]) -> _Fields:
    get = body.get
    model = get("model")
    most = count(get("max_completion_tokens") or get("max_output_tokens") or get("max_tokens"))
    if answers := get("best_of") or get("n"):
        most *= count(answers) or 1
    # A prompt that is stored with OpenAI names its own model.
    return _Fields(model if isinstance(model, str) else None, most, isinstance(get("prompt"), dict))


def _size_as_text(body: bytes) -> int:
    """The body's length, with each attachment cut short. Any longer one is hit by a sample."""
    size, at = len(body), 0
    while skipped := _TO_BASE64.match(body, at):
        at = skipped.end()
        start, end = body.rfind(b'"', 0, at), body.find(b'"', at)
        if body.startswith(b'"data:', start) or _ATTACHMENT_KEY.search(body, max(start - 24, 0), start):
            size -= max(end - start - _ATTACHMENT_BYTES, 0)
        at = max(at, end)
    return size
