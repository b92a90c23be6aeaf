"""What is built, and what importing it needs."""

import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
HEAVY = {"anyio", "asyncio", "limits", "prometheus_client", "redis", "starlette", "werkzeug"}

WITHOUT_POSIX = """
import os, sys
sys.modules.update(fcntl=None, termios=None, resource=None, pwd=None, grp=None)
del os.register_at_fork, os.fork, os.getuid, os.geteuid, os.mkfifo

import tidegate.asgi, tidegate.wsgi
from tidegate import Gate, RequestClass
from werkzeug.test import Client
from werkzeug.wrappers import Response

gate = Gate(1, classes=[RequestClass("all", routes="*", rate="1/day")])
client = Client(tidegate.wsgi.GateMiddleware(Response("ok"), gate=gate))
print(*(client.get("/", buffered=True).status_code for _ in range(2)), gate.snapshot().scope)
"""


def python(*arguments, cwd=None):
    result = subprocess.run([sys.executable, *arguments], cwd=cwd, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    python("-m", "hatchling", "build", "--directory", directory, cwd=ROOT)
    return {path.suffix: path for path in directory.iterdir()}


def test_the_wheel_holds_the_package_and_its_data(built):
    with zipfile.ZipFile(built[".whl"]) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name and not name.endswith(".py")}
    assert names == {"tidegate/py.typed", "tidegate/_wire/status.html"}


def test_the_wheel_imports_on_the_standard_library_alone(built):
    code = "import sys; sys.path.append(sys.argv[1]); import tidegate; print(tidegate.__file__)"
    assert python("-I", "-S", "-c", code, built[".whl"]) == [f"{built['.whl']}/tidegate/__init__.py"]


def test_the_sdist_holds_what_builds_and_tests_it(built):
    with tarfile.open(built[".gz"]) as sdist:
        names = {name.split("/")[1] for name in sdist.getnames()} - {".gitignore", "PKG-INFO"}
    assert names == {"Makefile", "README.md", "docs", "examples", "pyproject.toml", "src", "tests"}


def test_importing_tidegate_loads_no_dependency_and_no_event_loop():
    assert HEAVY & set(python("-c", "import sys, tidegate; print(*sys.modules)")) == set()


def test_a_memory_gate_needs_no_fork_or_file_lock():
    assert python("-c", WITHOUT_POSIX) == ["200", "429", "memory"]
