"""A test's handle on a running probe app."""

import json
import os
import select
from contextlib import suppress
from functools import cached_property
from http.client import HTTPResponse
from itertools import accumulate, count
from urllib.parse import urlencode

import pytest

from tests.support.journal import Journal
from tests.support.servers import ASGI, until

THREADS = 32
MAIN = ("uvicorn", "gunicorn-gthread")
THREADED = ("gunicorn-gthread", "waitress", "uwsgi")
# The servers on which the gate can tell that a caller is slow or has left.
WATCHFUL = (*ASGI, *THREADED, "gunicorn-gevent")
CONCURRENT_WSGI = (*THREADED, "gunicorn-gevent", "granian-wsgi")
CONCURRENT = (*ASGI, *CONCURRENT_WSGI)
PROXIED = (
    *("nginx>uvicorn", "nginx>uvicorn+unix"),
    *("nginx>gunicorn-gthread", "nginx>gunicorn-gthread+unix", "nginx>uwsgi-native+unix"),
)

CANCELLABLE = [{"name": "default", "routes": ["*"], "cancellable": True}]

both_installs = pytest.mark.parametrize("install", ["protect", "wrap"])


def on(*servers):
    """Run the test once for each server: a name, or a tuple of a name and extra arguments."""
    ids = [each if isinstance(each, str) else " ".join(map(str, each)) for each in servers]
    return pytest.mark.parametrize("server", servers, ids=ids, indirect=True)


def without(names, *left_out):
    return [name for name in names if name not in left_out]


class Call:
    """A request on a plain socket, sent at once and read only when the test asks."""

    def __init__(self, connection, method, target, headers=(), body=b""):
        self.connection = connection
        self._method = method
        pairs = [("Host", "localhost"), *(headers.items() if isinstance(headers, dict) else headers)]
        if body:
            pairs.append(("Content-Length", len(body)))
        head = "".join([f"{method} {target} HTTP/1.1\r\n", *(f"{name}: {value}\r\n" for name, value in pairs), "\r\n"])
        connection.sendall(head.encode() + body)

    def answered(self):
        return "response" in vars(self) or bool(select.select([self.connection], [], [], 0)[0])

    @cached_property
    def response(self):
        response = HTTPResponse(self.connection, method=self._method)
        response.begin()
        # Gunicorn stops serving for two seconds when a caller is slow to close.
        if response.will_close and response.length is not None and response.length < 10_000:
            self.body = response.read()
            self.connection.close()
        return response

    @property
    def status(self):
        return self.response.status

    @property
    def headers(self):
        return self.response.headers

    @cached_property
    def body(self):
        response = self.response
        body = vars(self).get("body") or response.read()
        if response.will_close:
            self.connection.close()
        return body

    @property
    def json(self):
        return json.loads(self.body)

    def hang_up(self):
        if "response" in vars(self):
            self.response.close()
        self.connection.close()


class Probe(Journal):
    gate_name = None  # until a gate is installed, which a skipped test never does

    def __init__(self, server, directory):
        self.server = server
        super().__init__(directory)
        self._calls = []
        self._names = (f"holder{number}" for number in count())
        self._log_start = len(server.log())

    def install(self, concurrency=1, *, install="protect", prefix="", options=None, **gate):
        """Give the app a fresh gate. `classes` are dicts, and `options` go to the middleware.

        `install` picks the app and the way in, as in each app's `build`.
        """
        gate = {"concurrency": concurrency, "max_wait": 600, **({} if "classes" in gate else {"routes": ["*"]}), **gate}
        # On a host, gates of one name share their figures, so each test's needs its own.
        self.gate_name = gate.setdefault("name", f"probe-{os.urandom(4).hex()}")
        if self.server.name == "granian-wsgi":
            options = {"threads": THREADS, **(options or {})}
        self._prefix = prefix
        stage = {"directory": str(self.directory), "gate": gate, "options": options or {}}
        self._control("install", json.dumps({**stage, "install": install, "prefix": prefix}).encode())

    def send(self, path="/run", *, method=None, headers=(), body=b"", via=None, over=None, **query):
        """Send a request: `via` a proxy, or `over` an earlier call's connection."""
        connection = over.connection if over else (via or self.server).connect()
        target = f"{self._prefix}{path}?{urlencode(query)}"
        call = Call(connection, method or ("POST" if body else "GET"), target, headers, body)
        self._calls.append(call)
        return call

    def hold(self, path="/other", *, name=None, **options):
        """Start a run that lasts until it is released.

        By default on a route of its own, so that its length says nothing about the requests under test.
        """
        name = name or next(self._names)
        call = self.send(path, name=name, held=1, **options)
        self.until_event("start", name)
        return call

    def queue(self, path="/run", **options):
        """Send a request, and return once it waits."""
        before = self.snapshot()["waiting"]
        call = self.send(path, **options)
        self.until_gauges(waiting=before + 1)
        return call

    def peak(self):
        """The most runs that were ever inside a handler at once."""
        return max(accumulate(1 if event["event"] == "start" else -1 for event in self.events("start", "end")))

    def snapshot(self):
        return self._control("snapshot")

    def figures(self, class_name="default"):
        return self.snapshot()["classes"][class_name]

    def configure(self, **settings):
        self._control("configure", json.dumps(settings).encode())

    def memory_blocks(self):
        return self._control("memory")["blocks"]

    def log(self):
        """What the server has logged during this test."""
        return self.server.log()[self._log_start :]

    def until_logged(self, text):
        until(lambda: text in self.log(), explain=self.log)

    def until_gauges(self, **wanted):
        def gauges():
            snapshot = self.snapshot()
            return {name: snapshot[name] for name in wanted}

        until(lambda: gauges() == wanted, explain=lambda: (gauges(), self.names("shed")))

    def assert_clean(self):
        """The gauges read 0, and as many fresh requests as there are slots can run at once, and no more."""
        self.until_gauges(running=0, waiting=0)
        self.hold_again()
        calls = [self.hold() for _ in range(self.snapshot()["concurrency"])]
        extra = self.send(name="extra")
        until(lambda: extra.answered() or self.snapshot()["waiting"])
        assert "extra" not in self.names("start")
        self.release()
        assert [call.status for call in calls] == [200] * len(calls)

    def close(self):
        self.release()
        for call in self._calls:
            with suppress(OSError):
                call.hang_up()
        if self.gate_name:
            self.until_gauges(running=0, waiting=0)

    def _control(self, what, body=b""):
        with self.server.connect() as connection:
            call = Call(connection, "POST" if body else "GET", f"/control/{what}", {"Connection": "close"}, body)
            assert call.status == 200, self.log()
            return call.json
