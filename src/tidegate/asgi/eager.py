"""Runs an awaitable until it would block, so that a timer, which costs more than an admission, is set only then.

For asyncio alone: trio's timers must enclose the whole call.
"""

from collections.abc import Awaitable, Coroutine, Generator
from types import CoroutineType, coroutine
from typing import Any


def begin(awaitable: Awaitable[Any], on_asyncio: bool) -> tuple[Any, Awaitable[Any] | None]:
    """Gives the result and None, or None and the rest to await."""
    if not on_asyncio:
        return None, awaitable
    steps = awaitable if type(awaitable) is CoroutineType else _as_coroutine(awaitable)
    try:
        blocked_on = steps.send(None)
    except StopIteration as done:
        return done.value, None
    return None, resume(steps, blocked_on)


@coroutine
def resume(steps: Coroutine[Any, Any, Any], blocked_on: Any) -> Generator[Any, Any, Any]:
    """The rest of a coroutine that has yielded `blocked_on`."""
    try:
        while True:
            try:
                woken_with = yield blocked_on
            except BaseException as error:
                blocked_on = steps.throw(error)
            else:
                blocked_on = steps.send(woken_with)
    except StopIteration as done:
        return done.value


async def _as_coroutine(awaitable: Awaitable[Any]) -> Any:
    return await awaitable
