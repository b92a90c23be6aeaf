"""Takes each request through the gate, counting the time that it has already spent in the server's backlog."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from math import inf
from time import monotonic, sleep
from typing import Any, Unpack
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from ..errors import Reason
from ..gate import Gate
from ..gate_ticket import GateTicket
from ..policy.flows import REFUSED, STARTED, Route
from ..settings import count
from ..shed_log import logger
from ..ticket import CURRENT
from ..wire import answers, error_pages
from ..wire.answers import Answer
from ..wire.door import Door, Options, Page
from ..wire.headers import BadHeader
from ..wire.view import RequestView
from . import connection, watchdog
from .run import Run, activity, occupied
from .threads import count_threads, count_workers
from .upload import Upload, has_body

# The kernel counts a socket's age in ticks of up to this long.
_TICK = 0.01
# A worker that has had nothing to do for this long has no backlog.
_IDLE = 0.05
# Until this long after the last start, the last free thread waits for a run to end.
_PAUSE = 0.1
# It does not wait once the server's backlog is this old, because a health check may be in there.
_OLDEST_BACKLOG = 0.5

# The runs that wait for a thread to come free, oldest first.
_pausing: list[Run] = []


class GateMiddleware:
    """Puts `gate` in front of a WSGI app. Flask apps use `tidegate.protect`.

    `threads` is the number of threads in each of the server's workers, for servers that do not tell.
    """

    def __init__(
        self, app: WSGIApplication, *, gate: Gate, threads: int | None = None, **options: Unpack[Options]
    ) -> None:
        self.app = app
        self._door = Door.checked(gate, options)
        self._engine = self._door.engine
        self._given_threads = None if threads is None else count("threads", threads, least=1)
        self._threads = 0.0
        self._readers = [(_environ_key(name), read) for name, read in self._door.readers.items()]
        error_pages.listen()

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        run = Run(self._door, environ, start_response)
        answer = self._admit(run, environ)
        if answer is not None:
            return run.answer(answer)
        if run.ticket is None:
            return self.app(environ, start_response)
        run.context.run(CURRENT.set, run.ticket)
        return run.call(self.app)

    def _admit(self, run: Run, environ: WSGIEnvironment) -> Answer | None:
        """The answer to give in the app's place, or None with `run.ticket` set if the request has a slot."""
        door, engine = self._door, self._engine
        if door.settings is not engine.settings:
            door.follow_settings()
        method, path = environ["REQUEST_METHOD"].upper(), environ.get("PATH_INFO", "")
        if not path.isascii():
            path = path.encode("latin-1", "replace").decode(errors="replace")
        route, tenant = door.match(method, path), None
        if method == "OPTIONS" and "HTTP_ACCESS_CONTROL_REQUEST_METHOD" in environ:
            route = Page.EXEMPT
        if door.has_hooks and not isinstance(route, Page):
            route, tenant = door.ask_hooks(route, RequestView(method, path or "/", environ, _read_headers))
        if type(route) is not Route:
            if route is None:
                engine.count_unmatched()
            elif isinstance(route, Page) and route is not Page.EXEMPT:
                return door.page(route, environ.get("QUERY_STRING", ""), environ.get("HTTP_ACCEPT", ""))
            return None

        socket = run.socket = connection.find_socket(environ)
        measured = None if socket is None else connection.backlog_age(socket)
        now = engine.clock()
        age = self._age_by_proxy(environ, now) if measured is None else measured
        arrived = now - age if age > _TICK else now
        ticket = GateTicket(route, tenant, arrived, arrived + route.lane.deadline)
        ticket.backlog = now - arrived
        try:
            for key, read in self._readers:
                if key in environ:
                    read(ticket, environ[key])
        except BadHeader as error:
            if door.enforce:
                return answers.final(400, None, str(error), route.lane.name)

        if (
            (measured is None or measured > _TICK)
            and socket is not None
            and door.enforce
            and connection.caller_left(socket)
        ):
            engine.turn_away(ticket, Reason.ABANDONED)
        else:
            self._enter(run, ticket, environ, now, activity.busy_since if measured is None else arrived)
        if ticket.state == REFUSED:
            run.end()
            engine.report(ticket)
            return answers.for_ticket(ticket, door.status_code)

        if ticket.deadline != inf:
            environ["HTTP_X_DEADLINE_MS"] = f"{int((ticket.deadline - ticket.started) * 1000 + 1e-3)}"
        elif door.enforce:
            environ.pop("HTTP_X_DEADLINE_MS", None)
        if socket is not None:
            if has_body(environ):
                run.upload = environ["wsgi.input"] = Upload(environ["wsgi.input"], door.stall_seconds)
            watchdog.watch(run)
        return None

    def _enter(self, run: Run, ticket: GateTicket, environ: WSGIEnvironment, now: float, backlog_since: float) -> None:
        threads = self._threads or self._learn_threads(environ)
        run.ticket = ticket
        if threads == 1:
            ticket.patience = 0.0
        else:
            # One thread must stay free to say no, and to answer the health check.
            occupied.add(id(run))
        try:
            if len(occupied) >= threads > 1 and self._door.enforce:
                until = min(self._engine.scheduler.pool.last_start + _PAUSE, backlog_since + _OLDEST_BACKLOG)
                ticket.crowded = not _another_thread_comes_free(run, threads, until - now)
                now = self._engine.clock()
            self._engine.enter(ticket, now)
            if ticket.state != STARTED and ticket.state != REFUSED:
                socket = run.socket
                self._engine.block(ticket, None if socket is None else partial(connection.caller_left, socket))
        except BaseException:
            run.end()
            raise

    def _age_by_proxy(self, environ: WSGIEnvironment, now: float) -> float:
        """The header can be forged or come from a wrong clock, so believe only as much as we have been busy."""
        idle = not occupied and now - activity.last_end > _IDLE
        if idle:
            activity.busy_since = now
        request_start = environ.get("HTTP_X_REQUEST_START")
        age = None if request_start is None else connection.proxy_age(request_start)
        if age is None:
            return 0.0
        if idle or age < activity.least_stamp_age:
            activity.least_stamp_age = age
        return min(age - activity.least_stamp_age, now - activity.busy_since + _IDLE)

    def _learn_threads(self, environ: WSGIEnvironment) -> float:
        threads = self._given_threads or count_threads(environ)
        # A test client looks like a sync worker, and says nothing of the server that the app will run on.
        if threads > 1 or connection.find_socket(environ) is not None:
            self._threads = threads
            most, concurrency = max(1, threads - 1) * count_workers(), self._door.settings.concurrency
            if most < concurrency:
                logger.warning(
                    "gate %r can never reach concurrency=%d: this server runs at most %d requests at once, as "
                    "a worker with threads keeps one free. Add threads or workers.",
                    *(self._engine.name, concurrency, most),
                )
        return threads


def _another_thread_comes_free(run: Run, threads: float, within: float) -> bool:
    """A burst of quick requests takes every thread for a moment only, so it is not refused for lack of one."""
    until = monotonic() + within
    _pausing.append(run)
    try:
        while _pausing[0] is not run or len(occupied) - len(_pausing) >= threads - 1:
            if monotonic() >= until:
                return False
            sleep(0.001)
        return True
    finally:
        _pausing.remove(run)


def _environ_key(header: str) -> str:
    return "HTTP_" + header.upper().replace("-", "_")


def _read_headers(environ: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in environ.items():
        if key.startswith("HTTP_") or (key in ("CONTENT_TYPE", "CONTENT_LENGTH") and value):
            yield key.removeprefix("HTTP_").replace("_", "-"), value
