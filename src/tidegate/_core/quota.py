"""A provider's limits on tokens and requests, and the model calls that wait for them."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from math import inf, isfinite
from time import monotonic
from typing import Self
from weakref import ref

from .._config.errors import DeadlineExceeded, Overloaded, Reason
from .._config.settings import checked_name, parse_rate
from .._policy.buckets import Cost, Report
from .._policy.demand import Demand, Run
from .._policy.ledger import Call, Ledger, Limit, Model
from .._policy.tally import QUOTA_REFUSALS
from .._runtime import native, thread_pool, waking
from . import current
from .admission import Admission
from .engine import Engine
from .names import identify
from .rates import charge_tokens
from .ticket import current_ticket

# Other workers' spending and a cancelled deadline wake nobody, so waiting calls look for themselves.
_LOOK_EVERY = 1.0
_LOOK_EVERY_SHARED = 0.05


class Quota:
    """The tokens and requests that a provider allows over time, for each model.

    Give limits such as `tokens="2000000/minute"`. Without them, it learns the provider's from metered calls.
    """

    def __init__(self, name: str, *, tokens: str | None = None, requests: str | None = None) -> None:
        self.name = checked_name(name)
        self._ledger = Ledger(self.name, [*_limits("tokens", tokens), *_limits("requests", requests)])
        self._lock = native.new_owned_lock()
        self._engine: Callable[[], Engine | None] = lambda: None

    def spend(self, tokens: float, *, model: str | None = None) -> "Spending":
        """Wait until the quota has `tokens`, your estimate. Use it in `with` or `async with` around one model call."""
        amount = _amount(tokens)
        return Spending(self, model, Cost(1.0, amount), is_estimate=False)

    def _join(self, engine: Engine) -> None:
        """From now on the gate's transactions guard the ledger, and its store shares it."""
        if (other := self._engine()) is not None and other.name != engine.name:
            raise ValueError(
                f"quota {self.name!r} belongs to gate {other.name!r}: use one gate, with a class for each use"
            )
        self._engine = ref(engine)


class Spending:
    """One model call. It is charged its estimate, unless you call `used`."""

    def __init__(self, quota: Quota, model: str | None, cost: Cost, *, is_estimate: bool) -> None:
        self._quota, self._cost, self._is_estimate = quota, cost, is_estimate
        self._model_name = identify(model)[0]
        engine = self._engine = quota._engine()
        self._clock = engine.clock if engine else monotonic
        self._demand: Demand | None = engine.scheduler.pool.demand if engine else None
        self._run: Run | None = None

    def __enter__(self) -> Self:
        try:
            if self._ask():
                alarm = self._call.alarm = waking.blocking_alarm()
                with thread_pool.replacing_this_thread():
                    while (seconds := self._next_sleep()) is not None:
                        alarm.sleep(seconds)
        except BaseException as error:
            self._give_up(error)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        response = getattr(error, "response", None)
        if getattr(error, "status_code", None) == 429 or getattr(response, "status_code", None) == 429:
            asked = str(getattr(response, "headers", {}).get("retry-after", ""))
            self._refused(float(asked) if asked.isdecimal() else None)

    async def __aenter__(self) -> Self:
        try:
            if self._ask():
                alarm = self._call.alarm = waking.async_alarm()
                while (seconds := self._next_sleep()) is not None:
                    await alarm.sleep(seconds)
        except BaseException as error:
            self._give_up(error)
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def used(self, tokens: float) -> None:
        """Replace the estimate with what the provider has reported."""
        amount = _amount(tokens)
        if amount and self._run:
            self._run.on_overload = None  # the provider has answered, so a report is about something else
        self._settle(Cost(1.0, amount), amount)

    def _settle(self, counted: Cost, used: float) -> None:
        """`counted` is what the provider charges to its limits, which may be more than was `used`."""

        def settle(call: _Call, now: float) -> None:
            more = used - call.tokens
            if counted.requests:
                call.model.settle(call, used, now)
            else:
                call.model.unsend(call, now)
            self._account(more, counted.tokens if call.model.reported else used)

        self._change(settle)

    def _heard(self, reports: list[Report]) -> None:
        if reports:
            self._change(lambda call, now: call.model.follow(call, reports, now))

    def _refused(self, retry_after: float | None) -> None:
        def refused(call: _Call, now: float) -> None:
            self._account(-call.tokens, 0.0)
            call.model.refused(call, retry_after, now)

        self._change(refused)
        if self._engine and not self._call.model.buckets:
            self._engine.warn_once(
                f"the provider refuses calls but reports no limit: give quota {self._quota.name!r} tokens="
            )

    def _ask(self) -> bool:
        """Whether the call has to wait."""
        engine, demand = self._engine, self._demand
        holder = current.holder(engine) if engine else None
        with self._transaction():
            now = self._clock()
            model = self._quota._ledger.model(self._model_name, now)
            call = self._call = _Call(model, self._cost, now)
            run = self._run = demand.run_of(holder) if demand else None
            if demand and run:
                demand.rank(run, call)
            if engine and not engine.settings.enforce:
                model.refill(now)
                self._send(now)
                return False
            self._check_it_can_fit(model)
            if demand and run and call.is_first and demand.gives_way(run, call):
                raise self._failure(Reason.DISPLACED, run.request.route.request_class.max_wait)
            self._ticket = current_ticket()
            wait, left = self._wait(now), self._ticket.remaining()
            if left == 0:
                raise self._failure(Reason.EXPIRED, wait)
            if not wait:
                self._send(now)
                return False
            self._give_up_at = inf
            if engine and run and call.is_first:
                # Too late a start would only be wasted.
                self._give_up_at = engine.scheduler.triage.forecast.last_useful_start(run.request, now, overloaded=True)
            if now + wait > self._give_up_at or (left is not None and wait >= left):
                raise self._failure(Reason.DEADLINE_TOO_CLOSE, wait)
            call.spending = self
            model.enqueue(call)
            self._note_change()
        return True

    def _next_sleep(self) -> float | None:
        """None once the call may go. It raises if the call's time has run out."""
        call, left = self._call, self._ticket.remaining()
        with self._transaction():
            now = self._clock()
            if call.sent_at is None and (left == 0 or now >= self._give_up_at):
                raise self._failure(Reason.EXPIRED, self._wait(now))
            wait, to_wake = _advance(call.model, now)
            is_next = call.model.waiters[:1] == [call]
        _ring(each for each in to_wake if each is not call)
        if call.sent_at is not None:
            return None
        longest = _LOOK_EVERY_SHARED if is_next and call.model.peers else _LOOK_EVERY
        return max(1e-3, min(wait if is_next else inf, longest, left or inf, self._give_up_at - now))

    def _wait(self, now: float) -> float:
        call = self._call
        wait = call.model.wait_for(call, now)
        if self._demand and self._run and self._run.fed_at is None:
            return max(wait, self._demand.wait_to_feed(call.model, now))
        return wait

    def _send(self, now: float) -> None:
        call, engine = self._call, self._engine
        call.model.send(call, now, engine.scheduler.pool.unheard_workers() if engine else 1)
        if self._demand and self._run:
            self._demand.sent(self._run, call, now)
            self._run.on_overload = None if self._is_estimate else partial(self._refused, None)
            self._charge_tenant(call.tokens)
        self._note_change()

    def _give_up(self, error: BaseException) -> None:
        def withdraw(call: _Call, now: float) -> None:
            call.spending = None
            if call in call.model.waiters:
                call.model.waiters.remove(call)
            elif call.sent_at is not None:
                self._account(-call.tokens, 0.0)
                call.model.unsend(call, now)

        if hasattr(self, "_call"):
            self._change(withdraw)
        if isinstance(error, Overloaded) and self._engine and self._run and isinstance(self._run.request, Admission):
            self._engine.report_refused_run(self._run.request, error)

    def _change(self, change: Callable[["_Call", float], object]) -> None:
        """Apply it, and start whatever it has made room for. A dropped stream's finalizer may call this."""
        engine = self._engine
        if (engine.lock if engine else self._quota._lock)._is_owned():
            native.start_thread(partial(self._change, change))
            return
        with self._transaction():
            now, model = self._clock(), self._call.model
            change(self._call, now)
            self._note_change()
            to_wake = _advance(model, now)[1] + model.waiters[:1] if model.waiters else []
            if engine and engine.scheduler.pool.waiting:
                engine.scheduler.dispatch(now)
        if to_wake:
            _ring(to_wake)
        if engine:
            engine.wake()

    def _account(self, more_tokens: float, size: float) -> None:
        if self._demand and self._run:
            self._demand.settled(self._run, self._call, more_tokens, size)
            self._charge_tenant(more_tokens)

    def _charge_tenant(self, tokens: float) -> None:
        if self._engine and self._run and tokens:
            charge_tokens(self._engine.store, self._engine.settings, self._run.request, round(tokens))

    def _note_change(self) -> None:
        if self._engine:
            self._engine.scheduler.pool.changes += 1

    def _check_it_can_fit(self, model: Model) -> None:
        for bucket in model.buckets:
            # An estimate may be far too high, and then the provider has the last word.
            if (amount := self._cost[bucket.unit]) > bucket.limit * (2 if self._is_estimate else 1):
                unit = Cost._fields[bucket.unit].replace("_", " ")
                raise ValueError(
                    f"a call of {amount:,.0f} {unit} can never fit quota {self._quota.name!r}, which allows "
                    f"{bucket.limit:,.0f} in {bucket.period:g} s: send less, or raise the limit"
                )

    def _failure(self, reason: Reason, wait: float) -> Exception:
        run = self._run
        if run:
            run.request.route.request_class.tally[QUOTA_REFUSALS] += 1.0
        if run is None or run.fed_at is None:
            return Overloaded(reason, max(wait, 1.0), class_name=run.request.route.request_class.name if run else None)
        error = DeadlineExceeded(f"quota {self._quota.name!r} has no tokens for this call before the deadline")
        self._ticket._cut_short(error)
        return error

    def _transaction(self) -> AbstractContextManager[object]:
        return self._engine.transaction if self._engine else self._quota._lock


class _Call(Call):
    spending: Spending | None = None  # while it waits
    alarm: waking.Alarm | None = None


def _advance(model: Model, now: float) -> tuple[float, list[Call]]:
    """Send the calls that can go. Gives the next one's wait, and the calls to wake."""
    sent: list[Call] = []
    while model.waiters:
        call = model.waiters[0]
        assert isinstance(call, _Call) and call.spending
        if wait := call.spending._wait(now):
            return wait, [*sent, call] if sent else []
        sent.append(model.waiters.pop(0))
        call.spending._send(now)
        call.spending = None
    return 0.0, sent


def _ring(calls: Iterable[Call]) -> None:
    for call in calls:
        if isinstance(call, _Call) and call.alarm:
            call.alarm.ring()


def _limits(unit: str, rate: str | None) -> list[Limit]:
    if rate is None:
        return []
    try:
        return [Limit(unit, item.amount, item.get_expiry()) for item in parse_rate(str(rate))]
    except ValueError:
        raise ValueError(
            f'{unit}={rate!r} cannot be read: write it like "2000000/minute" or "500/minute;10000/day"'
        ) from None


def _amount(tokens: object) -> float:
    if isinstance(tokens, bool) or not isinstance(tokens, int | float):
        raise TypeError(f"tokens={tokens!r} is not a number: give the call's tokens, such as 5000")
    if not (tokens >= 0 and isfinite(tokens)):
        raise ValueError(f"tokens={tokens!r} is out of range: give a finite number, 0 or more")
    return float(tokens)
