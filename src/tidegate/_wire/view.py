"""The request as `classify` and `tenant` see it, the same under both protocols."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any


class _Headers(Mapping[str, str]):
    """Blind to letter case. Repeated headers are joined with commas."""

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        self._values: dict[str, list[str]] = {}
        for name, value in pairs:
            self._values.setdefault(name.lower(), []).append(value)

    def __getitem__(self, name: str) -> str:
        return ",".join(self._values[name.lower()])

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


@dataclass(frozen=True)
class RequestView:
    method: str
    path: str
    raw: Mapping[str, Any] = field(repr=False)  # the ASGI scope or the WSGI environ
    _read_headers: Callable[[Mapping[str, Any]], Iterable[tuple[str, str]]] = field(repr=False)

    @cached_property
    def headers(self) -> Mapping[str, str]:
        return _Headers(self._read_headers(self.raw))
