"""A limit steered by the backend's own overload answers. Latency would misread work with a heavy tail."""

from .flows import Request
from .pool import Pool


class AdaptiveLimit:
    """Each run that the backend refuses takes one slot away. Each full round without a refusal adds some."""

    def __init__(self, pool: Pool, floor: int) -> None:
        self._pool = pool
        self._floor = floor
        self._limit = pool.rules.concurrency
        self._clean_runs = 0
        self._step = 1
        self.unshared: int | None = None  # a change that the other workers have not heard of

    def refused(self, request: Request) -> None:
        if not request.overloaded_backend:
            request.overloaded_backend = True
            self._clean_runs, self._step = 0, 1
            # What the backend refused is the work in progress, which may be far below the limit.
            self._change(min(self._limit, self._pool.held) - 1)

    def completed(self, request: Request, workers: int) -> None:
        if self._limit < self._pool.rules.concurrency and not request.overloaded_backend:
            self._clean_runs += workers
            if self._clean_runs >= self._limit:
                self._change(self._limit + self._step)
                self._clean_runs, self._step = 0, 2 * self._step

    def adopt(self, limit: int) -> None:
        if limit < self._limit:
            self._clean_runs, self._step = 0, 1
        ceiling = self._pool.rules.concurrency
        self._limit = min(max(limit, self._floor), ceiling)
        self._pool.bound("backend", self._limit if self._limit < ceiling else None)

    def _change(self, limit: int) -> None:
        self.adopt(limit)
        self.unshared = self._limit
