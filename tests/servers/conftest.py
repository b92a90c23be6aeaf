from contextlib import ExitStack
from functools import cache

import pytest

from tests.support.servers import ASGI, nginx, serve

from .probe import THREADS, Probe

_ARGS = {
    # Uwsgi would end a slow caller's request by itself, after four seconds.
    "uwsgi": ("--socket-timeout", 100),
}


@pytest.fixture(scope="session")
def running():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="session")
def start(running):
    """Start each server once. A name that ends in `+unix` listens on a unix socket, and `nginx>` puts nginx first."""

    @cache
    def start(label, *args):
        if label.startswith("nginx>"):
            upstream = start(label.removeprefix("nginx>"), *args)
            return running.enter_context(nginx(upstream, "proxy_buffering off; uwsgi_buffering off;"))
        name, _, unix = label.partition("+")
        app = f"tests.servers.apps.{'asgi' if name in ASGI else 'wsgi'}:app"
        args = (*_ARGS.get(name, ()), *args)
        return running.enter_context(serve(name, app, threads=THREADS, args=args, unix=bool(unix)))

    return start


@pytest.fixture
def server(request, start):
    label = request.param
    return start(label) if isinstance(label, str) else start(*label)


@pytest.fixture
def probe(server, tmp_path):
    probe = Probe(server, tmp_path)
    yield probe
    print(probe.log()[-5000:])
    probe.close()


@pytest.fixture
def proxy(server):
    with nginx(server, 'proxy_set_header X-Request-Start "t=${msec}";') as proxy:
        yield proxy
