import os

import pytest

from tests.support.redis_server import redis_server, url_of
from tests.support.servers import until
from tests.support.slots import Visit
from tidegate import Gate


@pytest.fixture(scope="session")
def redis_url():
    with redis_server() as server:
        yield url_of(server)


class Workers:
    """Gates that share a store, as a server's workers would. In memory, they are one gate."""

    def __init__(self, store):
        self.store = store
        self.name = os.urandom(6).hex()
        self.gates = []
        self._visits = []

    def start(self, count, *arguments, **settings):
        for _ in range(count):
            alone = self.store == "memory://" and self.gates
            self.gates.append(
                self.gates[0] if alone else Gate(*arguments, store=self.store, name=self.name, **settings)
            )
            self.gates[-1].snapshot()
        return self.gates[-count:]

    def visit(self, gate, *class_name, **options):
        self._visits.append(Visit(gate, *class_name, **options))
        return self._visits[-1]

    def queue(self, gate, *class_name, **options):
        """A visit that every worker knows to be waiting."""
        before = self.counts(gate)[1]
        visit = self.visit(gate, *class_name, **options)
        self.agree_on(waiting=before + 1)
        return visit

    def counts(self, gate):
        gate.snapshot()
        pool = gate._engine.scheduler.pool
        return pool.held, pool.waiting

    def agree_on(self, waiting):
        def counts():
            return [self.counts(gate)[1] for gate in self.gates]

        until(lambda: set(counts()) == {waiting}, explain=counts)

    def close(self):
        for visit in self._visits:
            visit.leave_when_served()
        for visit in self._visits:
            visit.leave()
        for gate in self.gates:
            gate._engine._close_store()


@pytest.fixture(params=["memory", "host", "redis"])
def workers(request, tmp_path, monkeypatch):
    monkeypatch.setenv("TIDEGATE_DIR", str(tmp_path))
    local = {"memory": "memory://", "host": "host://contract"}
    workers = Workers(local.get(request.param) or request.getfixturevalue("redis_url"))
    yield workers
    workers.close()
