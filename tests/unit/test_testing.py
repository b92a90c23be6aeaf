"""`tidegate.testing`, used as users would."""

import anyio
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from tests.support.servers import until
from tests.support.slots import Visit
from tidegate import DeadlineExceeded, Gate, RequestClass, current_ticket, protect, testing

from .test_slots import backends


@pytest.fixture
def gate():
    return Gate(1, routes=["/agent"])


@pytest.fixture
def client(gate):
    app = FastAPI()
    protect(app, gate)

    @app.get("/agent")
    async def agent(endless: bool = False):
        ticket = current_ticket()
        async with ticket.ceiling():
            await (anyio.sleep_forever() if endless else anyio.sleep(0))
        return ticket.degraded

    return TestClient(app)


def test_a_full_gate(gate, client):
    with testing.full(gate, retry_after=7):
        response = client.get("/agent")
        assert not gate.estimate().accepting
    assert (response.status_code, response.headers["retry-after"]) == (429, "7")
    assert client.get("/agent").status_code == 200


def test_a_degraded_request(gate, client):
    with testing.degraded(gate):
        assert client.get("/agent").json() is True
    assert client.get("/agent").json() is False


def test_a_short_deadline(gate, client):
    with testing.deadline(0.05, gate):
        assert client.get("/agent?endless=1").status_code == 504


def test_tickets_for_direct_calls_combine():
    for first, second in ((testing.degraded(), testing.deadline(50)), (testing.deadline(50), testing.degraded())):
        with first, second:
            assert current_ticket().degraded and 40 < current_ticket().remaining() <= 50.1
    assert not current_ticket().degraded


def test_waits_deadlines_and_rates_follow_a_manual_clock():
    gate = Gate(1, max_wait=600, classes=[RequestClass("a", rate="2/hour")])
    with testing.ManualClock(gate) as clock:
        holder = Visit(gate, deadline=1000).runs()
        waiter = Visit(gate)
        until(lambda: gate.snapshot().waiting)
        clock.advance(601)
        assert (waiter.refused().reason, holder.ticket.remaining()) == ("wait_too_long", pytest.approx(399))
        holder.leave()
        assert Visit(gate).refused().reason == "rate_limited"
        clock.advance(3000)
        Visit(gate).runs().leave()


@backends
def test_a_ceiling_follows_a_manual_clock(backend):
    clock = testing.ManualClock()

    async def main():
        with clock.ticket(3600) as ticket:
            async with ticket.ceiling():
                clock.advance(3601)
                await anyio.sleep_forever()

    with pytest.raises(DeadlineExceeded):
        anyio.run(main, backend=backend)
