"""Callers that keep a server busy."""

import threading
from collections import Counter
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from random import Random

from tests.support.servers import until


def status_of(call):
    """Before Python 3.12, `call.status` would let only one thread at a time wait for its answer."""
    with call.connection, HTTPResponse(call.connection) as response:
        response.begin()
        response.read()
        return response.status


class Load:
    def __init__(self):
        self.outcomes = []

    def counts(self):
        return Counter(self.outcomes[:])

    def until_more(self, requests, outcome=None):
        """Wait for that many more requests to end, or to end in that way. Fails only if they cease to."""
        start = len(self.outcomes)

        def ended():
            return len(self.outcomes) - start if outcome is None else self.outcomes[start:].count(outcome)

        while (so_far := ended()) < requests:
            until(lambda: ended() > so_far, explain=self.counts)


@contextmanager
def load(request, *, callers, most, seed=0):
    """Each caller calls `request(random)` again and again, and its result or its error's name is an outcome."""
    state, stop = Load(), threading.Event()

    def call(random):
        while not stop.is_set() and len(state.outcomes) < most:
            try:
                state.outcomes.append(request(random))
            except (OSError, HTTPException) as error:
                state.outcomes.append("timed out" if isinstance(error, TimeoutError) else "cut off")

    threads = [threading.Thread(target=call, args=[Random(f"{seed}/{number}")]) for number in range(callers)]
    for thread in threads:
        thread.start()
    try:
        yield state
    finally:
        stop.set()
        for thread in threads:
            thread.join()
