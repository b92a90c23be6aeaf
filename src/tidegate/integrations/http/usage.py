"""Finds the reported usage in a response's body as it passes, and parses nothing else."""

import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing
from typing import Any

from .providers import Usage

# Text that a model wrote cannot match, because its quotes arrive escaped.
_USAGE = re.compile(rb'"usage"\s*:\s*(?=\{)')
_LONGEST_USAGE = 4096
# Only the request's metadata follows the usage, and that is at most 10 kB.
_KEPT_BYTES = 16_384
_MOST_TOKENS = 1e10
_NUMBER = (int, float)
_decode = json.JSONDecoder().raw_decode


def count(value: object) -> float:
    """A number of tokens, or 0 for anything else."""
    return value if isinstance(value, _NUMBER) and 1 <= value < _MOST_TOKENS else 0


def last_usage(data: bytes) -> Usage | None:
    at = len(data)
    for _ in range(4):  # metadata or a tool's schema may have a key of the same name
        if (at := data.rfind(b'"usage"', 0, at)) < 0:
            break
        if match := _USAGE.match(data, at):
            try:
                fields, _ = _decode(data[match.end() : at + _LONGEST_USAGE].decode("latin-1"))
            except (ValueError, RecursionError):
                continue
            if usage := _usage(fields):
                return usage
    return None


def _usage(fields: dict[str, Any]) -> Usage | None:
    get = fields.get
    if "prompt_tokens" in fields or "total_tokens" in fields:
        prompt = count(get("prompt_tokens") or get("input_tokens"))
        details = get("prompt_tokens_details") or get("input_tokens_details")
        cached = min(count(details.get("cached_tokens")), prompt) if isinstance(details, dict) else 0
    else:
        # Anthropic's `input_tokens` are only those after the last cache breakpoint.
        cached = count(get("cache_read_input_tokens"))
        prompt = count(get("input_tokens")) + count(get("cache_creation_input_tokens")) + cached
    output = count(get("completion_tokens") or get("output_tokens"))
    return Usage(prompt, cached, output) if prompt or output else None


class BodyWatch:
    """Calls `on_end` once, with the usage if any, and with a stream's number of events if its usage is not final."""

    def __init__(self, on_end: Callable[[Usage | None, int | None], None]) -> None:
        self._on_end = on_end
        self._tail = b""
        self._has_ended = self._is_between_chunks = False

    def read(self, chunks: Callable[..., Iterator[bytes]], *args: Any, **more: Any) -> Iterator[bytes]:
        try:
            for chunk in chunks(*args, **more):
                self.scan(chunk)
                self._is_between_chunks = True
                yield chunk
                self._is_between_chunks = False
        finally:
            self.end()

    async def aread(
        self, chunks: Callable[..., AsyncGenerator[bytes, None]], *args: Any, **more: Any
    ) -> AsyncIterator[bytes]:
        try:
            async with aclosing(chunks(*args, **more)) as source:
                async for chunk in source:
                    self.scan(chunk)
                    self._is_between_chunks = True
                    yield chunk
                    self._is_between_chunks = False
        finally:
            self.end()

    def close(self, close_response: Callable[[], Any]) -> Any:
        """A reader that gives up may leave its generator to the garbage collector, so do not wait for that to end."""
        if self._is_between_chunks:
            self.end()
        return close_response()

    def scan(self, chunk: bytes) -> None:
        self._tail = self._tail[-_KEPT_BYTES:] + chunk

    def end(self) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._on_end(*self._found())
        self._tail = b""

    def _found(self) -> tuple[Usage | None, int | None]:
        return last_usage(self._tail), None


class StreamWatch(BodyWatch):
    _usage: Usage | None = None
    _events = 0
    _is_final = False

    def scan(self, chunk: bytes) -> None:
        lines, _, tail = (self._tail + chunk).rpartition(b"\n")
        self._tail = tail[-_KEPT_BYTES:]
        self._events += lines.count(b"data:")
        if lines.find(b'_tokens"') >= 0:
            for line in lines.split(b"\n"):
                self._take(line)
        # The openai SDK stops reading here.
        if lines.rstrip().endswith(b"[DONE]"):
            self.end()

    def _take(self, line: bytes) -> None:
        if usage := last_usage(line):
            # Anthropic reports the input first and the output last. All counts are running totals.
            so_far = self._usage or usage
            self._usage = Usage(
                max(usage.input, so_far.input), max(usage.cached, so_far.cached), max(usage.output, so_far.output)
            )
            self._is_final = line.find(b'"message_start"') < 0

    def _found(self) -> tuple[Usage | None, int | None]:
        self._take(self._tail)
        return self._usage, None if self._is_final else self._events
