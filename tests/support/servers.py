"""Real servers on loopback, each in its own process group.

with serve("gunicorn-gthread", "package.module:app", workers=2) as server, nginx(server) as proxy:
    with proxy.client() as client:
        client.get("/")
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from .programs import require

ROOT = Path(__file__).parents[2]
ASGI = ("uvicorn", "hypercorn", "hypercorn-trio", "granian")
WSGI = ("gunicorn-sync", "gunicorn-gthread", "gunicorn-gevent", "waitress", "uwsgi")
# Neither gives the app a plain HTTP socket. The second speaks only to nginx.
OTHER_WSGI = ("granian-wsgi", "uwsgi-native")
# Only a failing test waits this long, in seconds. Lower it to see failures sooner.
PATIENCE = float(os.environ.get("TIDEGATE_TEST_PATIENCE", 30))


def until(condition, *, timeout=PATIENCE, explain=None):
    """The first true value of `condition()`. On a timeout, the failure shows what `explain()` gives."""
    give_up_at = time.monotonic() + timeout
    pause = 0.002
    while not (value := condition()):
        if time.monotonic() > give_up_at:
            raise AssertionError(f"still not true after {timeout} s" + (f": {explain()}" if explain else ""))
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server:
    """A process that listens on `address`: a (host, port) pair, or the path of a unix socket."""

    def __init__(self, name, command, address, directory, env=None, cwd=ROOT):
        self.name = name
        self.address = address
        self.unix = isinstance(address, str)
        self.port = None if self.unix else address[1]
        self.url = "http://localhost" if self.unix else f"http://{_host_and_port(address)}"
        self.directory = directory
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        with open(directory / "log", "wb") as log:
            self.process = subprocess.Popen(
                [str(each) for each in command],
                cwd=cwd,
                env={**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1", **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.pid = self.process.pid
        self._stopped = False

    def log(self):
        return (self.directory / "log").read_text(errors="replace")

    def connect(self):
        connection = socket.socket(socket.AF_UNIX if self.unix else socket.AF_INET)
        connection.settimeout(PATIENCE)
        try:
            connection.connect(self.address)
        except OSError:
            connection.close()
            raise
        return connection

    def client(self, **options):
        """An httpx client for this server, which ignores any proxy in the environment."""
        transport = httpx.HTTPTransport(uds=self.address if self.unix else None, verify=False)
        options = {"timeout": PATIENCE, **options}
        return httpx.Client(base_url=self.url, transport=transport, trust_env=False, **options)

    def listens(self):
        with suppress(OSError), self.connect():
            return True
        return False

    def answers(self, path="/health"):
        """Whether a request gets an HTTP response, of any status."""
        with suppress(OSError), self.connect() as connection, connection.makefile("rb") as response:
            connection.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode())
            return response.read().startswith(b"HTTP/")
        return False

    def stop(self, grace=0):
        """Kill the whole process group, after `grace` seconds for the master to act on SIGTERM."""
        if self._stopped:
            return
        self._stopped = True
        if grace:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(grace)
        semaphores = _semaphores_of(self.pid)
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.process.wait()
        for semaphore in semaphores:
            semaphore.unlink(missing_ok=True)


def serve(name, app, *, workers=1, threads=8, preload=False, env=None, args=(), unix=False, cwd=ROOT):
    """Run `module:app` under one of the servers named above. `threads` is for the WSGI servers that have them."""

    def command(address, directory):
        return [*_command(name, address, workers, threads, preload), *args, *_app_argument(name, app)]

    ready = Server.listens if name == "uwsgi-native" else Server.answers
    return launch(name, command, env=env, unix=unix, cwd=cwd, ready=ready)


def nginx(upstream, directives=""):
    """Run nginx in front of `upstream`, with `directives` in its one location."""
    target = f"unix:{upstream.address}" if upstream.unix else _host_and_port(upstream.address)

    def command(address, directory):
        passing = _UWSGI_PASS if upstream.name == "uwsgi-native" else "proxy_pass http://app; proxy_http_version 1.1;"
        config = _NGINX.format(listen=_host_and_port(address), target=target, passing=passing, directives=directives)
        (directory / "nginx.conf").write_text(config)
        return [require("nginx"), "-p", directory, "-c", "nginx.conf", "-e", "stderr"]

    return launch("nginx", command)


@contextmanager
def launch(name, command, *, env=None, unix=False, cwd=ROOT, ready=Server.answers, port=None):
    """Run `command(address, directory)`, and wait until `ready(server)`."""
    # Not pytest's tmp_path, which can be too long for a unix socket.
    with tempfile.TemporaryDirectory(prefix="tidegate-test-") as temporary:
        directory = Path(temporary)
        for tries_left in (2, 1, 0):
            address = str(directory / "socket") if unix else ("127.0.0.1", port or free_port())
            server = Server(name, command(address, directory), address, directory, env, cwd)
            try:
                if _comes_up(server, ready):
                    yield server
                    return
            finally:
                server.stop()
            # Another test can take the port before the server binds it.
            assert tries_left and "in use" in server.log(), f"{name} did not start:\n{server.log()}"


def _semaphores_of(pid):
    """The files of `multiprocessing` that this process has mapped, which it cannot remove once it is killed."""
    found = []
    with suppress(OSError):
        # They are mapped under a temporary name, so only the inode tells.
        mapped = (line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines())
        inodes = {int(fields[4]) for fields in mapped if fields[5:] and fields[5].startswith("/dev/shm/sem.")}
        with os.scandir("/dev/shm") as entries:
            found = [Path(each) for each in entries if each.name.startswith("sem.mp-") and each.inode() in inodes]
    return found


def _comes_up(server, ready):
    until(lambda: server.process.poll() is not None or ready(server), timeout=2 * PATIENCE, explain=server.log)
    return server.process.poll() is None


def _command(name, address, workers, threads, preload):
    assert name in ASGI + WSGI + OTHER_WSGI, f"unknown server {name!r}"
    program, _, kind = name.partition("-")
    assert not preload or program in ("gunicorn", "uwsgi"), f"{name} cannot preload"
    unix = isinstance(address, str)
    bind = f"unix:{address}" if unix else _host_and_port(address)
    if program in ("uvicorn", "granian"):
        where = ["--uds", address] if unix else ["--host", address[0], "--port", address[1]]
        own = ["--no-access-log"] if program == "uvicorn" else ["--interface", kind or "asgi"]
        own += ["--blocking-threads", threads] if kind == "wsgi" else []
        return [require(program), *where, "--workers", workers, *own]
    if program == "hypercorn":
        return [require(program), "--bind", bind, "--workers", workers, "--worker-class", kind or "asyncio"]
    if program == "gunicorn":
        # The control socket would go in the home directory, shared by every gunicorn.
        own = ["--no-control-socket", "--threads", threads if kind == "gthread" else 1]
        own += ["--preload"] if preload else []
        return [require(program), "--bind", bind, "--workers", workers, "--worker-class", kind, *own]
    if program == "waitress":
        assert workers == 1, "waitress has one process"
        where = f"--unix-socket={address}" if unix else f"--listen={bind}"
        return [require("waitress-serve"), where, f"--threads={threads}"]
    protocol = "--socket" if kind == "native" else "--http-socket"
    return [
        *(require(program), protocol, bind.removeprefix("unix:"), "--virtualenv", sys.prefix),
        *("--master", "--processes", workers, "--threads", threads, *([] if preload else ["--lazy-apps"])),
        *("--need-app", "--die-on-term", "--disable-logging", "--buffer-size", 32768),
    ]


def _app_argument(name, app):
    return ["--module", app] if name.startswith("uwsgi") else [app]


def _host_and_port(address):
    return f"{address[0]}:{address[1]}"


_UWSGI_PASS = """
uwsgi_pass app;
uwsgi_param REQUEST_METHOD $request_method;
uwsgi_param PATH_INFO $document_uri;
uwsgi_param QUERY_STRING $query_string;
uwsgi_param CONTENT_LENGTH $content_length;
uwsgi_param SERVER_PROTOCOL $server_protocol;
uwsgi_param SERVER_NAME $server_name;
uwsgi_param SERVER_PORT $server_port;
"""
_NGINX = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_max_body_size 0;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    upstream app {{ server {target}; }}
    server {{
        listen {listen};
        location / {{
            {passing}
            {directives}
        }}
    }}
}}
"""
