"""Wherever a duration is asked for, it is seconds or a `timedelta`."""

from datetime import timedelta
from typing import TypeVar

Duration = float | timedelta
_Other = TypeVar("_Other")


def in_seconds(value: timedelta | _Other) -> float | _Other:
    """Anything but a `timedelta` stays as it is, for the caller to check."""
    return value.total_seconds() if isinstance(value, timedelta) else value
