"""`def` endpoints and dependencies run on AnyIO's threads, which would be a second queue that nobody can see."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from weakref import WeakKeyDictionary

# AnyIO's own default, left for the requests that no gate takes.
_SPARE = 40
_slots: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # by gate
_waiting: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # threads that wait for a slot, by limiter


def make_room(gate: object, slots: int) -> None:
    """Let the running loop have a thread for each slot of each gate. They are started only when needed."""
    if "anyio" in sys.modules:
        from anyio.to_thread import current_default_thread_limiter

        _slots[gate] = slots
        limiter = current_default_thread_limiter()
        limiter.total_tokens = max(limiter.total_tokens, _SPARE + sum(_slots.values()) + _waiting.get(limiter, 0))


@contextmanager
def replacing_this_thread() -> Iterator[None]:
    """While one of the pool's threads waits for a slot, the pool gets another, or the slots' holders would starve."""
    replaced = "anyio.to_thread" in sys.modules and _resize_from_thread(1)
    try:
        yield
    finally:
        if replaced:
            _resize_from_thread(-1)


def _resize_from_thread(change: int) -> bool:
    from anyio import from_thread, to_thread

    def resize() -> bool:
        limiter = to_thread.current_default_thread_limiter()
        limiter.total_tokens += change
        _waiting[limiter] = _waiting.get(limiter, 0) + change
        return True

    with suppress(RuntimeError):  # this is not one of the pool's threads, or their loop has ended
        return from_thread.run_sync(resize)
    return False
