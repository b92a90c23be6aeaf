"""Whose ticket is current and whose slot may be borrowed, among generators, finalizers, tasks and nested apps."""

import asyncio
import gc
import json
import logging
import pickle
import threading
import weakref
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from contextvars import Context

import anyio
import httpx
import pytest
from fastapi import Depends, FastAPI
from fastapi.responses import JSONResponse, StreamingResponse
from flask import Flask
from starlette.testclient import TestClient
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from tests.support.servers import until
from tidegate import Gate, Overloaded, RequestClass, Ticket, asgi, current_ticket, protect, testing, wsgi
from tidegate._core.slot import admit_here
from tidegate.wsgi import watchdog

from .apps import PROTOCOLS, Service, admitted, held
from .test_slots import assert_clean, backends, hold, until_waiting, use


def stream(gate, **options):
    with gate.slot(**options):
        yield current_ticket()
        yield current_ticket()


async def async_stream(gate, **options):
    async with gate.slot(**options):
        yield current_ticket()
        yield current_ticket()


@pytest.fixture
def no_automatic_collection():
    gc.disable()
    yield
    gc.enable()


def drop_in_a_cycle(gate):
    cycle = [stream(gate, tenant="t", deadline=5)]
    cycle.append(cycle)
    Context().run(next, cycle[0])


@pytest.mark.parametrize("store", ["memory://", "host://finalizers"])
def test_a_generator_that_is_collected_under_the_gates_lock_frees_its_slot(store, no_automatic_collection):
    gate = Gate(1, store=store)
    drop_in_a_cycle(gate)
    with gate._engine.transaction:
        gc.collect()
    until(gate._engine.is_idle)
    assert_clean(gate)


def test_a_generator_that_is_collected_during_other_work_leaves_its_ticket_alone(no_automatic_collection):
    gate = Gate(2)
    drop_in_a_cycle(gate)
    with gate.slot(deadline=100) as ticket:
        gc.collect()
        assert current_ticket() is ticket
    assert_clean(gate)


def test_a_generators_ticket_is_current_inside_it_and_nowhere_else():
    gate = Gate(2)
    first, second = stream(gate, deadline=10), stream(gate, deadline=1000)
    tickets = next(first), next(second)
    assert current_ticket().remaining() is None
    assert (next(first), next(second)) == tickets
    assert tickets[0].remaining() <= 10 < tickets[1].remaining()
    assert [*first, *second] == []
    assert_clean(gate)


@backends
def test_generators_that_one_task_opens_do_not_borrow_from_each_other(backend):
    gate = Gate(2, max_wait=0)

    async def main():
        streams, running = [async_stream(gate) for _ in range(50)], 0
        for each in streams:
            try:
                running += bool(await anext(each))
            except Overloaded:
                pass
        for each in streams:
            await each.aclose()
        return running

    assert anyio.run(main, backend=backend) == 2
    assert_clean(gate)


def test_work_inside_a_generator_borrows_its_slot_in_other_tasks_too():
    gate = Gate(1, max_wait=0)

    async def steps():
        async with gate.slot(deadline=60):
            yield await use(gate)
            yield await asyncio.create_task(use(gate))

    async def main():
        return [ticket.remaining() async for ticket in steps()]

    assert asyncio.run(main()) == pytest.approx([60, 60], abs=10)


def test_a_generator_that_is_a_context_manager_covers_its_block():
    gate = Gate(1, max_wait=0)

    @contextmanager
    def plain():
        with gate.slot() as ticket:
            yield ticket

    @asynccontextmanager
    async def awaited():
        async with gate.slot() as ticket:
            yield ticket

    async def main():
        async with AsyncExitStack() as stack:
            assert stack.enter_context(plain()) is current_ticket()
            assert await stack.enter_async_context(awaited()) is current_ticket()
            await use(gate)

    asyncio.run(main())
    assert_clean(gate)


def test_a_ticket_of_ones_own_does_not_hide_the_slot_around_it():
    gate = Gate(1, max_wait=0)
    with gate.slot(deadline=1000), Ticket(10), gate.slot() as inner:
        assert inner.remaining() <= 10


def test_one_ticket_can_be_entered_by_several_tasks():
    ticket = Ticket(60)

    async def visit(leave):
        with ticket:
            await leave.wait()
            assert current_ticket() is ticket
        assert current_ticket() is not ticket

    async def main():
        events = [asyncio.Event(), asyncio.Event()]
        tasks = [asyncio.create_task(visit(event)) for event in events]
        await asyncio.sleep(0)
        for event, task in zip(events, tasks, strict=True):
            event.set()
            await task

    asyncio.run(main())


def test_blocks_that_have_ended_are_not_kept():
    gate = Gate(2)

    async def relay(left, first):
        async with gate.slot() as ticket:
            # The very first holds the slot that all the others borrow.
            first = weakref.ref(ticket._admission) if left == 18 else first
            successor = asyncio.create_task(relay(left - 1, first)) if left else None
            await asyncio.sleep(0)
            if not successor:
                gc.collect()
                done.set_result(first())

    async def main():
        nonlocal done
        done = asyncio.get_running_loop().create_future()
        await asyncio.create_task(relay(20, None))
        return await done

    done = None
    assert asyncio.run(main()) is None


async def call(app, path, *, hang_up=False):
    """A caller that may hang up after the first chunk."""
    messages, answered = [{"type": "http.request"}], asyncio.Event()

    async def receive():
        if messages:
            return messages.pop()
        await (answered if hang_up else asyncio.Event()).wait()
        return {"type": "http.disconnect"}

    async def send(message):
        if message.get("more_body"):
            answered.set()
            await asyncio.sleep(3600 * hang_up)

    await app({"type": "http", "method": "GET", "path": path, "headers": [], "query_string": b""}, receive, send)


@pytest.mark.parametrize("path", ["/gated", "/ungated"])
@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_stream_that_holds_a_slot_frees_it_when_its_caller_hangs_up(path, kind, no_automatic_collection):
    gate, app, kept = Gate(1, routes=["/gated"]), FastAPI(), []
    protect(app, gate)

    def chunks():
        with gate.slot():
            yield from "ab"

    async def async_chunks():
        async with gate.slot():
            yield "a"
            yield "b"

    @app.get(path)
    async def respond():
        kept.append(chunks() if kind == "sync" else async_chunks())
        return StreamingResponse(kept[0])

    async def main():
        await call(app, path, hang_up=True)
        assert_clean(gate)

    asyncio.run(main())


@pytest.mark.parametrize("path", ["/gated", "/ungated"])
def test_a_request_that_starts_in_another_ones_context_sees_nothing_of_it(path):
    gate, seen = Gate(2, routes=["/first", "/gated"], max_wait=0), []

    async def app(scope, receive, send):
        if scope["path"] == "/first":
            with Ticket(5):
                await asyncio.create_task(call(gated, path))
        else:
            seen.append((current_ticket().remaining(), gate.snapshot().running))

    gated = asgi.GateMiddleware(app, gate=gate)
    asyncio.run(call(gated, "/first"))
    assert seen == [(None, 2 if path == "/gated" else 1)]


def test_a_request_takes_one_slot_on_its_way_to_a_mounted_app():
    gate, app, mounted = Gate(1, routes=["*"], max_wait=0), FastAPI(), FastAPI()
    mounted.get("/run")(lambda: gate.snapshot().running)
    app.mount("/mounted", mounted)
    for each in (app, mounted):
        protect(each, gate)
    assert TestClient(app).get("/mounted/run").json() == 1
    assert admitted(gate) == {"default": 1}


def test_a_request_takes_one_slot_on_its_way_to_a_mounted_flask_app():
    gate, mounted = Gate(1, routes=["*"], max_wait=0), Flask("mounted")
    mounted.get("/run")(lambda: {"running": gate.snapshot().running})
    protect(mounted, gate, threads=8)
    app = wsgi.GateMiddleware(DispatcherMiddleware(Flask("outer"), {"/mounted": mounted}), gate=gate, threads=8)
    response = httpx.Client(transport=httpx.WSGITransport(app)).get("http://localhost/mounted/run")
    assert (response.json(), admitted(gate)) == ({"running": 1}, {"default": 1})
    assert_clean(gate)


@pytest.mark.parametrize("framework", [FastAPI, Flask])
def test_behind_two_gates_a_handler_borrows_from_either(framework):
    gates = [Gate(1, routes=["*"], max_wait=0, name=name) for name in ("outer", "inner")]
    app = FastAPI() if framework is FastAPI else Flask(__name__)

    @app.get("/run")
    def run():
        with gates[0].slot(), gates[1].slot():
            return {"running": [gate.snapshot().running for gate in gates]}

    for gate in gates:
        protect(app, gate)
    response = (TestClient(app) if framework is FastAPI else app.test_client()).get("/run")
    assert json.loads(response.text) == {"running": [1, 1]}


def test_dependencies_that_wait_on_threads_leave_threads_for_the_slots_holders():
    gate, app, go = Gate(1, max_wait=100), FastAPI(), threading.Event()

    def slot():
        with gate.slot():
            yield

    @app.get("/run", dependencies=[Depends(slot)])
    def run():
        go.wait(100)

    async def main():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            calls = asyncio.gather(*(client.get("http://localhost/run") for _ in range(100)))
            await until_waiting(gate, 99)
            go.set()
            assert {response.status_code for response in await calls} == {200}
        assert anyio.to_thread.current_default_thread_limiter().total_tokens == 40

    asyncio.run(main())
    assert_clean(gate)


@backends
def test_a_plain_with_blocks_no_event_loop(backend):
    gate = Gate(1, max_wait=1000)

    async def main():
        with pytest.raises(Overloaded, match="queue_full"), gate.slot():
            pass

    with held(gate):
        anyio.run(main, backend=backend)


@pytest.mark.parametrize("opens_first", [True, False])
def test_a_task_that_outlives_its_request_holds_one_slot_and_is_free_of_its_deadline(opens_first):
    gate = Gate(1)

    async def main():
        ended = asyncio.Event()

        async def task():
            async with gate.slot() as ticket, ticket.ceiling():
                await ended.wait()
                clock.advance(100)
                for _ in range(20):
                    await asyncio.sleep(0)
                return ticket.remaining(), gate.snapshot().running

        async with gate.slot(deadline=10):
            outliving = asyncio.create_task(task())
            if opens_first:
                await asyncio.sleep(0)
        ended.set()
        return await outliving

    with testing.ManualClock(gate) as clock:
        assert asyncio.run(main()) == (None, 1)
    assert_clean(gate)


@backends
def test_a_nested_ceiling_ends_at_the_deadline_of_the_run_around_it(backend):
    gate = Gate(1)

    async def main():
        async with gate.slot(deadline=60.05), gate.slot() as inner, inner.ceiling(margin=60):
            await anyio.sleep_forever()

    with pytest.raises(Exception, match="reached its ceiling"):
        anyio.run(main, backend=backend)
    assert_clean(gate)


def test_nested_tickets_see_that_their_run_was_called_off():
    gate, tickets = Gate(1, classes=[RequestClass("a", routes=["*"], cancellable=True)]), []

    async def app(scope, receive, send):
        async with gate.slot(), gate.slot() as inner:
            tickets.append(inner)
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": b"a", "more_body": True})

    asyncio.run(call(asgi.GateMiddleware(app, gate=gate), "/", hang_up=True))
    assert tickets[0].remaining() == 0
    assert_clean(gate)


@pytest.mark.parametrize("framework", [FastAPI, Flask])
@pytest.mark.parametrize("raises", [True, False])
def test_a_handlers_own_error_after_its_steps_ended_early_stays_a_500(framework, raises):
    gate = Gate(1, routes=["*"], deadline=10)
    app = FastAPI() if framework is FastAPI else Flask(__name__)
    protect(app, gate)

    @app.get("/run")
    def run():
        assert list(current_ticket().steps(5, margin=60)) == []
        if raises:
            raise KeyError("the handler's own")
        return JSONResponse({}, 500) if framework is FastAPI else ({}, 500)

    client = TestClient(app, raise_server_exceptions=False) if framework is FastAPI else app.test_client()
    assert client.get("/run").status_code == 500


def test_a_slot_whose_wait_was_cancelled_can_be_entered_again():
    gate = Gate(1)
    slot = gate.slot()

    async def enter():
        async with slot:
            return "ran"

    async def main():
        free = hold(gate)
        waiter = asyncio.create_task(enter())
        await until_waiting(gate, 1)
        waiter.cancel()
        await asyncio.wait([waiter])
        free()
        return await enter()

    assert asyncio.run(main()) == "ran"
    assert_clean(gate)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_class_that_was_removed_takes_no_new_work(protocol):
    gate = Gate(2, classes=[RequestClass("default"), RequestClass("kept")])
    made_before = gate.slot("default")
    service = Service(protocol, gate, classify=lambda request: "default")
    with gate.slot("default"):
        gate.configure(classes=[RequestClass("kept")])
        with gate.slot():
            assert admitted(gate) == {"default": 2}
    for work in (lambda: gate.slot("default"), made_before.__enter__, service.request):
        with pytest.raises(ValueError, match="no class 'default': use one of 'kept'"):
            work()
    with gate.slot():
        assert admitted(gate) == {"kept": 1, "default": 2}


def test_the_watchdog_logs_a_failure_and_goes_on(caplog):
    class Run:
        def __init__(self, check):
            self.check_caller = check

    checks = []
    runs = [Run(lambda now: 1 / 0), Run(checks.append)]
    for run in runs:
        watchdog.watch(run)
    until(lambda: len(checks) >= 2)
    assert [record.levelno for record in caplog.records if "stopped watching" in record.message] == [logging.ERROR]
    watchdog.watched.pop(id(runs[1]))


def test_a_shed_is_an_object_to_a_json_logger():
    records = []
    with pytest.raises(Overloaded), Gate(1, on_shed=records.append).slot(deadline=0, tenant="t"):
        pass
    [shed] = records
    assert json.loads(json.dumps(shed)).items() >= {"reason": "expired", "tenant": "t", "enforced": True}.items()
    assert (shed.reason, pickle.loads(pickle.dumps(shed))) == ("expired", shed)


def test_a_hang_up_that_is_seen_just_after_the_start_does_not_take_the_slot_from_the_run():
    gate = Gate(1)
    engine, free = gate._engine, hold(gate)
    waiter = admit_here(engine, None, 100, None, wait=True)

    def caller_left_as_the_store_starts_it():
        free()
        engine.next_sleep(waiter)
        return True

    engine.block(waiter, caller_left_as_the_store_starts_it)
    assert gate.snapshot().running == 1


def test_a_broken_stream_does_not_free_a_slot_whose_ticket_it_only_entered():
    gate, app = Gate(1, routes=["/gated"]), FastAPI()
    protect(app, gate)

    def chunks(ticket):
        with ticket:
            yield from "ab"

    with gate.slot() as ticket:
        app.get("/stream")(lambda: StreamingResponse(chunks(ticket)))
        Context().run(asyncio.run, call(app, "/stream", hang_up=True))
        assert gate.snapshot().running == 1
