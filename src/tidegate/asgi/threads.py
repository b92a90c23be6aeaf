"""`def` endpoints run on AnyIO's threads, which would be a second queue that nobody can see."""

import sys
from weakref import WeakKeyDictionary

from ..engine import Engine

# AnyIO's own default, left for the requests that no gate takes.
_SPARE = 40
_slots: WeakKeyDictionary[Engine, int] = WeakKeyDictionary()


def make_room(engine: Engine) -> None:
    """Let the running loop have a thread for each slot of each gate. They are started only when needed."""
    if "anyio" in sys.modules:
        from anyio.to_thread import current_default_thread_limiter

        _slots[engine] = engine.settings.concurrency
        limiter = current_default_thread_limiter()
        limiter.total_tokens = max(limiter.total_tokens, _SPARE + sum(_slots.values()))
