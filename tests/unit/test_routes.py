"""Which class a request falls in. Whatever a framework would hand to a handler must be gated."""

import pytest
from hypothesis import example, given, seed, settings
from hypothesis import strategies as st
from starlette.routing import Match, Route
from werkzeug.exceptions import HTTPException
from werkzeug.routing import Map, Rule

from tidegate import HEALTH_PATHS, Gate, RequestClass
from tidegate._config.patterns import parse_pattern
from tidegate._wire.router import Router

from .apps import PROTOCOLS, Service, admitted, held

UUID = "123e4567-e89b-12d3-a456-426614174000"
both = pytest.mark.parametrize("protocol", PROTOCOLS)


def winner(routes, path, method="GET"):
    return Router([], [(parse_pattern(route), route) for route in routes]).match(method, path)


@pytest.mark.parametrize(
    ("routes", "matching", "others"),
    [
        (["/agent", "/agent/"], ["/agent", "/agent/", "//agent"], ["/agents", "/agent/1", "/Agent", "/", "/a/agent"]),
        (["/"], ["/", ""], ["/a"]),
        (["*", "/*", "/{rest:path}", "/<path:rest>"], ["/", "/a", "/a/b/c/d", "/a//b"], []),
        (["/a/{id}", "/a/<id>", "/a/{id:str}", "/a/<string:id>"], ["/a/1", "/a/é/", "/a/\n"], ["/a", "/a/", "/a/1/2"]),
        (["/{id}", "/<id>"], ["/a", "/\n"], ["/", "/a/b"]),
        (["/a/{id}/b"], ["/a/1/b"], ["/a//b", "/a/1/c"]),
        (["/a/{id:int}", "/a/<int:id>", "/a/<int(min=1):id>"], ["/a/12"], ["/a/x", "/a/1.5", "/a/1x"]),
        (["/a/{id:float}", "/a/<float:id>"], ["/a/1.5"], ["/a/x"]),
        (["/a/{id:uuid}", "/a/<uuid:id>"], [f"/a/{UUID}"], ["/a/1"]),
        (["/a/{rest:path}", "/a/<path:rest>"], ["/a/b", "/a/b/c/d"], ["/ab", "/b/a"]),
        (["/a/{rest:path}/edit"], ["/a/b/edit", "/a/b/c/edit"], ["/a/b", "/a/b/edit/c"]),
        (["/a/{name}.json", "/a/<name>.json"], ["/a/b.json"], ["/a/bxjson", "/a/.json", "/a/b/c.json"]),
        (["/v1/{model}:run"], ["/v1/small:run"], ["/v1/small"]),
        (["/a.b+[c]"], ["/a.b+[c]"], ["/axbbc"]),
    ],
)
def test_patterns(routes, matching, others):
    for route in routes:
        assert [path for path in matching + others if winner([route], path)] == matching, route


@pytest.mark.parametrize("order", [list, reversed])
def test_the_most_specific_pattern_wins_in_any_order(order):
    ranked = ["POST /a/7", "/a/7", "/a/{id:int}", "/a/{id}", "/a/{rest:path}", "/{x}/7", "/{x}/{y}", "POST *", "*"]
    for index, best in enumerate(ranked):
        assert winner(order(ranked[index:]), "/a/7", "POST") == best


def test_a_dead_end_falls_back_to_a_more_general_pattern():
    routes = ["/a/b/c", "/a/{x}/d", "POST /a/b/e", "*"]
    assert [winner(routes, path) for path in ("/a/b/c", "/a/b/d", "/a/b/e")] == ["/a/b/c", "/a/{x}/d", "*"]


def test_methods():
    methods = ["GET", "HEAD", "POST", "PUT", "PROPFIND"]
    assert [each for each in methods if winner(["GET /a"], "/a", each)] == ["GET", "HEAD"]
    assert [each for each in methods if winner(["POST,PUT /a"], "/a", each)] == ["POST", "PUT"]
    assert [each for each in methods if winner(["/a"], "/a", each)] == methods
    assert winner(["GET /a", "HEAD /a"], "/a", "HEAD") == "HEAD /a"


def test_a_last_newline_goes_where_starlette_sends_it():
    routes = ["/a", "/a/{id}", "/{name}"]
    assert (winner(routes, "/a\n"), winner(routes, "/a/\n")) == ("/a", "/a/{id}")


def test_many_patterns():
    routes = [f"/{{tenant}}/r{number}/{{id}}/s{number}" for number in range(300)]
    assert winner([*routes, "*"], "/t/r299/1/s299") == routes[-1]


@both
def test_a_specific_route_in_a_lower_class_beats_a_general_one_above(protocol):
    gate = Gate(1, classes=[RequestClass("high", routes="*"), RequestClass("low", routes="/batch/{id}")])
    Service(protocol, gate).request("/batch/1")
    assert admitted(gate) == {"low": 1}


@both
@pytest.mark.parametrize(("root", "path"), [("/api", "/agent"), ("/agent", "/agent"), ("", "/agent/"), ("", "/café")])
def test_the_path_is_the_one_that_the_app_sees(protocol, root, path):
    gate = Gate(1, routes=["/agent", "/café"])
    Service(protocol, gate).request(path, root=root)
    assert admitted(gate) == {"default": 1}


@both
def test_unmatched_requests_pass_untouched_and_are_counted(protocol):
    gate = Gate(1, routes="POST /agent", max_wait=0)
    service = Service(protocol, gate)
    with held(gate):
        assert service.request("/agents", {"X-Deadline-Ms": "soon"}).status == 200
        assert service.request("/agent", method="GET").status == 200
        assert service.request("/agent").status == 429
    assert service.runs[0].header == "soon"
    assert gate.snapshot().unmatched == 2


@both
def test_health_checks_and_preflights_pass_a_full_gate(protocol):
    gate = Gate(1, routes="*", max_wait=0)
    service = Service(protocol, gate)
    with held(gate):
        assert {service.request(path, method="GET").status for path in HEALTH_PATHS} == {200}
        assert service.request(method="OPTIONS", headers={"Access-Control-Request-Method": "POST"}).status == 200
        assert service.request(method="OPTIONS").status == 429
        assert service.request("/health/deep").status == 429
    assert gate.snapshot().unmatched == 0


@both
def test_exempt_replaces_the_health_paths(protocol):
    gate = Gate(1, routes="*", max_wait=0)
    service = Service(protocol, gate, exempt=["GET /static/<path:file>"], metrics_path="/figures")
    with held(gate):
        assert service.request("/static/a/b.css", method="GET").status == 200
        assert service.request("/static/a/b.css").status == 429
        assert service.request("/health", method="GET").status == 429
        assert b"tidegate_in_flight" in service.request("/figures", method="GET").body


# Each segment is (Starlette's spelling, Flask's, values that are likely to fit it).
TEXT = st.text("ab1.-é٣ \n", min_size=1, max_size=3)
PATHS = st.lists(TEXT | st.just(""), max_size=3).map("/".join)
SEGMENTS = st.sampled_from(
    [
        ("a", "a", st.just("a")),
        ("b", "b", st.just("b")),
        ("{x#}", "<x#>", TEXT),
        ("{x#:int}", "<int:x#>", st.sampled_from(["0", "007", "٣"])),
        ("{x#:float}", "<float:x#>", st.sampled_from(["1", "1.5"])),
        ("{x#:uuid}", "<uuid:x#>", st.sampled_from([UUID, UUID.upper(), UUID.replace("-", "")])),
        ("{x#}.b", "<x#>.b", TEXT.map("{}.b".format)),
        ("a{x#}-{y#:int}", "a<x#>-<int:y#>", TEXT.map("a{}-1".format)),
        ("{x#:path}", "<path:x#>", PATHS),
        ("a{x#:path}", "a<path:x#>", PATHS.map("a{}".format)),
    ]
)


@st.composite
def route_and_path(draw, spelling):
    segments = draw(st.lists(SEGMENTS, max_size=3))
    route = "/" + "/".join(each[spelling].replace("#", str(index)) for index, each in enumerate(segments))
    slash = "/" if segments and draw(st.booleans()) else ""
    path = "/" + "/".join(draw(each[2]) for each in segments) + slash
    return route + slash, draw(st.sampled_from(["", "", "/"])) + path + draw(st.sampled_from(["", "", "/", "\n"]))


def starlette_runs(route, path):
    scope = {"type": "http", "method": "HEAD", "path": path}
    return Route(route, lambda request: None, methods=["GET"]).matches(scope)[0] is Match.FULL


def werkzeug_runs(route, path):
    try:
        rule = Rule(route, endpoint="run", methods=["GET"], strict_slashes=False)
        return bool(Map([rule]).bind("localhost").match(path, "HEAD"))
    except HTTPException:
        return False


def assert_gated(runs, route, path):
    if runs(route, path):
        assert winner([f"GET {route}"], path, "HEAD")
        # Other patterns change the shape of the tree, and may win, but must not hide it.
        assert winner([f"GET {route}", "POST /a/b/a/b/{x}", "POST /{x}/a", "POST *"], path, "HEAD")


@seed(1)
@settings(max_examples=500, deadline=None, database=None)
@given(route_and_path(0))
@example(("/a/{x}", "/a/\n"))
@example(("/{x:path}/a", "//a"))
@example(("/a/{x:path}/b/{y:path}", "/a/1/b/"))
@example(("/a/{x:path}/{y:path}", "/a//"))
def test_what_starlette_would_run_is_gated(case):
    assert_gated(starlette_runs, *case)


@seed(1)
@settings(max_examples=500, deadline=None, database=None)
@given(route_and_path(1))
@example(("/a", "//a"))
def test_what_werkzeug_would_run_is_gated(case):
    assert_gated(werkzeug_runs, *case)


@pytest.mark.parametrize(("runs", "route"), [(starlette_runs, "/a/{x:int}"), (werkzeug_runs, "/a/<int:x>")])
def test_the_frameworks_are_asked_rightly(runs, route):
    assert (runs(route, "/a/1"), runs(route, "/a/b")) == (True, False)
