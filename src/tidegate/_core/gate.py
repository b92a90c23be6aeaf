"""The gate as its users see it."""

from collections.abc import Awaitable, Callable, Iterable
from math import inf
from typing import TYPE_CHECKING, Unpack

from .._config.durations import Duration, in_seconds
from .._config.settings import (
    Changes,
    RequestClass,
    Settings,
    as_tuple,
    checked_name,
    count,
    optional_function,
    seconds,
)
from .._report.shed_log import Shed, ShedLog
from .._report.snapshot import Estimate, Snapshot
from .._stores.choice import check_store
from . import late
from .advice import advisor_of
from .draining import Draining, drain_on_sigterm
from .engine import Engine
from .fanout import Item, Mapped, Result, map_async, map_threads
from .observer import Observer
from .quota import Quota
from .reporting import ShedRecorder, take_snapshot
from .reservation import Reservation, Unentered, reserve
from .sharing import Sharing
from .slot import Slot
from .ticket import Ticket
from .tracing import Tracing

if TYPE_CHECKING:
    from redis import Redis, RedisCluster


class Gate:
    """Runs at most `concurrency` requests at once, queues those likely to start in time, and refuses the rest.

    One gate may be shared among threads, event loops and ASGI and WSGI apps.
    """

    def __init__(
        self,
        concurrency: int,
        *,
        max_wait: Duration = 30,
        max_waiting: int = 1000,
        deadline: Duration | None = None,
        routes: Iterable[str] | None = None,
        classes: Iterable[RequestClass] | None = None,
        name: str = "default",
        store: "str | Redis | RedisCluster | None" = None,
        retries_last: bool = True,
        enforce: bool = True,
        on_shed: Callable[[Shed], object] | None = None,
        min_concurrency: int | None = None,
        quotas: Iterable[Quota] = (),
    ) -> None:
        # prometheus-client takes longer to import than all of this package.
        from .._report.prometheus import watch

        self.name = checked_name(name)
        settings = Settings(
            concurrency, max_wait, max_waiting, deadline, routes, classes, retries_last, enforce, min_concurrency
        )
        self._quotas = _checked_quotas(quotas)
        self._engine = engine = Engine(self.name, settings, check_store(store), sees_tokens=bool(self._quotas))
        if self._quotas:
            for quota in self._quotas:
                quota._join(engine)
            engine.scheduler.pool.follow_quotas([quota._ledger for quota in self._quotas])
        self._log = ShedLog(self.name, optional_function("on_shed", on_shed))
        self._sharing, self._observer = Sharing(engine), Observer(engine, self._log)
        self._unentered = Unentered(engine)
        for listener in (ShedRecorder(self._log), Tracing(self.name), self._sharing, self._observer, self._unentered):
            engine.listen(listener)
        advisor_of(engine)  # now, as every worker must pass its traffic on
        watch(self)

    async def admit(self, class_name: str | None = None, *, tenant: object = None) -> Ticket:
        """Wait for a slot for the current request, or raise `Overloaded`. The slot is held until the response ends.

        Call it in a dependency or a view of a protected app, after the login.
        """
        return await late.admit(self._engine, class_name, tenant)

    def admit_sync(self, class_name: str | None = None, *, tenant: object = None) -> Ticket:
        """`admit` for Flask views and other code in threads."""
        return late.admit_sync(self._engine, class_name, tenant)

    def reserve(
        self, class_name: str | None = None, *, tenant: object = None, deadline: Duration | None = None
    ) -> Reservation:
        """Promise a place to work that starts later, or raise `Overloaded`. It does not wait."""
        left = inf if deadline is None else _time_left(deadline)
        return reserve(self._engine, self._unentered, class_name, tenant, left)

    def slot(
        self,
        class_name: str | None = None,
        *,
        deadline: Duration | None = None,
        tenant: object = None,
        wait: bool = True,
    ) -> Slot:
        """Hold a slot for a `with` or `async with` block. Entering it gives a `Ticket`, or raises `Overloaded`."""
        engine = self._engine
        return Slot(
            engine,
            None if class_name is None else engine.request_class(class_name).name,
            inf if deadline is None else _time_left(deadline),
            tenant,
            wait,
        )

    async def map(
        self,
        fn: Callable[[Item], Awaitable[Result]],
        items: Iterable[Item],
        *,
        class_name: str | None = None,
        max_width: int | None = None,
    ) -> Mapped[Item, Result]:
        """Await `fn(item)` in a slot for each item. If one fails, cancel the others and raise its error."""
        return await map_async(self._engine, fn, items, *self._map_options(class_name, max_width))

    def map_sync(
        self,
        fn: Callable[[Item], Result],
        items: Iterable[Item],
        *,
        class_name: str | None = None,
        max_width: int | None = None,
    ) -> Mapped[Item, Result]:
        """Like `map`, with threads. If one fails, end the others' deadlines, wait for them, and raise its error."""
        optional_function("fn", fn)
        return map_threads(self._engine, fn, items, *self._map_options(class_name, max_width))

    def configure(self, **changes: Unpack[Changes]) -> None:
        """Change settings in every worker that shares them, without losing work. An invalid value changes nothing."""
        self._sharing.configure(changes)

    def drain(self) -> Draining:
        """Refuse this worker's new work and its waiters, and let its runs finish."""
        self._engine.drain()
        return Draining(self._engine)

    def drain_on_sigterm(self) -> None:
        """Drain just before the server acts on SIGTERM. Call it in each worker, once the server has started it."""
        drain_on_sigterm(self._engine)

    @property
    def draining(self) -> bool:
        """Whether this worker is draining. Use it in a readiness probe."""
        return self._engine.draining

    def _place(self) -> str:
        return self._engine.choice.place(self.name)

    def _map_options(self, class_name: str | None, max_width: int | None) -> tuple[str | None, int | None]:
        name = None if class_name is None else self._engine.request_class(class_name).name
        return name, None if max_width is None else count("max_width", max_width, least=1)

    def estimate(self, class_name: str | None = None) -> Estimate:
        """How one class is doing, and what a request that arrived now could expect."""
        return self.snapshot().classes[self._engine.request_class(class_name).name]

    def snapshot(self) -> Snapshot:
        """The gate's figures, for the whole server."""
        return take_snapshot(self._engine)


def _checked_quotas(given: Iterable[Quota]) -> tuple[Quota, ...]:
    quotas = (given,) if isinstance(given, Quota) else as_tuple("quotas", given)
    if not all(isinstance(each, Quota) for each in quotas):
        raise TypeError(f'quotas={given!r} must list Quota objects, such as [Quota("openai")]')
    if len({each.name for each in quotas}) < len(quotas):
        raise ValueError("quotas: two quotas have the same name: rename one")
    return quotas


def _time_left(deadline: Duration) -> float:
    # A computed remainder may have run out. That is expired work, not a bad setting.
    left = in_seconds(deadline)
    return 0.0 if isinstance(left, int | float) and left < 0 else seconds("deadline", left)
