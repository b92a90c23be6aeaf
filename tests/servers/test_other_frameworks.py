"""However a framework reads a request's path and whatever it makes of an exception, the gate keeps up."""

from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.support.servers import PATIENCE, serve

UUID = "123e4567-e89b-12d3-a456-426614174000"


@pytest.fixture(scope="module")
def send():
    # h11 passes on a method in lower case, and a whole URL as the path.
    with serve("uvicorn", "tests.servers.apps.other_frameworks:app", args=["--http", "h11"]) as server:

        def send(app, request, **headers):
            with closing(HTTPConnection(*server.address, timeout=PATIENCE)) as connection:
                named = {f"X-{name}": value for name, value in {"app": app, **headers}.items()}
                connection.request(*request.split(), headers={"Host": "localhost", **named})
                response = connection.getresponse()
                return response.status, response.read().decode(), response.headers

        yield send


@pytest.mark.parametrize(
    ("app", "root", "request_line", "class_name"),
    [
        ("django", "", "POST /v1/agent", "agent"),
        ("django", "", "POST /site/v1/agent", "agent"),
        ("django", "/v1", "POST /v1/agent", "agent"),
        ("django", "", "post /v1/agent", "agent"),
        ("django", "", "POST /site/health", "ungated"),
        ("litestar", "", "POST /v1//agent", "agent"),
        ("litestar", "/api", "POST /api/v1///agent/", "agent"),
        ("litestar", "/api", "POST /apiv1/agent", "agent"),
        ("litestar", "/api", "POST /anything/api/v1/agent", "agent"),
        ("litestar", "/api", "POST /api/health", "ungated"),
        ("litestar", "", "POST /int/+1_0", "agent"),
        ("litestar", "", "POST /int/%201", "agent"),
        ("litestar", "", "POST /float/.5E-3", "agent"),
        ("litestar", "", "POST /float/Infinity", "agent"),
        ("litestar", "", f"POST /uuid/urn:uuid:{UUID}", "agent"),
        ("litestar", "", f"POST /uuid/%7B{UUID}%7D", "agent"),
        ("litestar-hidden", "", "POST /v1//agent", "agent"),
        ("litestar-inside", "/v1", "POST /v1/v1//agent", "agent"),
        ("mounting", "", "POST /lite/v1//agent", "agent"),
        ("quart", "", "post /v1/agent", "agent"),
        ("quart", "", "POST http://localhost/v1/agent", "agent"),
        ("quart", "/api", "POST /apiv1/agent", "agent"),
        ("quart-inside", "/api", "POST /apiv1/agent", "agent"),
        ("quart", "/api", "POST /api/health", "ungated"),
        # Starlette gives these to another handler, so they must not win the agent's class.
        ("starlette", "", "POST /v1//agent", "rest"),
        ("starlette", "", "POST /site/v1/agent", "rest"),
        ("starlette", "/api", "POST /anything/api/v1/agent", "rest"),
    ],
)
def test_a_request_is_in_the_class_of_the_handler_that_it_reaches(send, app, root, request_line, class_name):
    assert send(app, request_line, root=root)[:2] == (200, class_name)


@pytest.mark.parametrize("app", ["django", "quart", "quart-inside", "litestar", "litestar-inside"])
@pytest.mark.parametrize("request_line", ["POST /v1/agent", "POST /health"], ids=["gated", "ungated"])
def test_our_exceptions_get_our_answers(send, app, request_line):
    status, _, headers = send(app, request_line, Raise="overloaded")
    assert (status, headers["Retry-After"]) == (429, "7")
    assert [send(app, request_line, Raise=error)[0] for error in ("late", "own")] == [504, 500]
