"""The `classify` and `tenant` hooks."""

import pytest

from tidegate import Gate, RequestClass

from .apps import PROTOCOLS, Service, admitted, held

pytestmark = pytest.mark.parametrize("protocol", PROTOCOLS)


def make_gate(**settings):
    return Gate(1, classes=[RequestClass("paid"), RequestClass("free", routes="/agent")], max_wait=0, **settings)


def view_of(protocol, hook, *request, **options):
    views = []
    Service(protocol, Gate(1, routes="*"), **{hook: views.append}).request(*request, **options)
    (view,) = views
    return view


@pytest.mark.parametrize("hook", ["classify", "tenant"])
def test_the_view_is_the_same_under_both_protocols(protocol, hook):
    headers = [("X-Plan", "é"), ("Content-Type", "text/plain"), ("X-Tag", "a"), ("x-tag", "b")]
    view = view_of(protocol, hook, "/café/1/", headers, method="PUT", root="/api")
    assert (view.method, view.path) == ("PUT", "/café/1/")
    assert dict(view.headers) == {"host": "localhost", "x-plan": "é", "content-type": "text/plain", "x-tag": "a,b"}
    assert view.headers["X-PLAN"] == "é"
    assert view.headers.get("Authorization") is None
    assert view.raw["method" if protocol == "asgi" else "REQUEST_METHOD"] == "PUT"


def test_the_root_of_a_mounted_app_is_a_slash(protocol):
    assert view_of(protocol, "classify", "", root="/api").path == "/"


def test_the_view_is_read_only_and_its_repr_has_no_secrets(protocol):
    view = view_of(protocol, "classify", "/agent", {"Authorization": "hunter2"})
    with pytest.raises(AttributeError):
        view.path = "/other"
    with pytest.raises(TypeError):
        view.headers["x-plan"] = "paid"
    assert "hunter2" not in repr(view)


@pytest.mark.parametrize(
    ("answer", "path", "expected"),
    [
        ("paid", "/agent", {"paid": 1}),
        (" Paid ", "/agent", {"paid": 1}),
        ("paid", "/other", {"paid": 1}),
        (None, "/agent", {"free": 1}),
        (None, "/other", {}),
    ],
)
def test_classify_decides_and_none_falls_back_to_the_routes(protocol, answer, path, expected):
    gate = make_gate()
    assert Service(protocol, gate, classify=lambda request: answer).request(path).status == 200
    assert admitted(gate) == expected
    assert gate.snapshot().unmatched == (0 if expected else 1)


def test_classify_needs_no_routes(protocol):
    gate = Gate(1)
    Service(protocol, gate, classify=lambda request: "default").request()
    assert admitted(gate) == {"default": 1}


def test_hooks_are_not_asked_about_requests_that_pass_by(protocol):
    classified, identified = [], []
    service = Service(protocol, make_gate(), classify=classified.append, tenant=identified.append)
    service.request("/health")
    service.request(method="OPTIONS", headers={"Access-Control-Request-Method": "POST"})
    service.request("/other")
    assert ([view.path for view in classified], identified) == (["/other"], [])


@pytest.mark.parametrize("hook", ["classify", "tenant"])
def test_a_hook_that_raises_costs_no_slot(protocol, hook):
    gate = make_gate()
    service = Service(protocol, gate, **{hook: lambda request: request.headers["X-Plan"]})
    with pytest.raises(KeyError):
        service.request()
    assert (admitted(gate), service.runs) == ({}, [])
    assert service.request(headers={"X-Plan": "free"}).status == 200


def test_an_unknown_class_names_the_known_ones(protocol):
    gate = make_gate()
    with pytest.raises(ValueError, match=r"'gold'.*'paid', 'free'"):
        Service(protocol, gate, classify=lambda request: "gold").request()
    assert not admitted(gate)


def test_the_shed_record_has_the_tenant_and_the_pattern_but_no_raw_path(protocol):
    sheds = []
    gate = make_gate(on_shed=sheds.append)
    service = Service(protocol, gate, classify=lambda request: "paid", tenant=lambda request: 7)
    with held(gate):
        service.request("/agent")
        service.request("/users/42")
    assert [(shed.class_name, shed.tenant, shed.route) for shed in sheds] == [
        ("paid", "7", "/agent"),
        ("paid", "7", "*"),
    ]


def test_each_tenant_has_its_own_rate(protocol):
    gate = Gate(1, classes=[RequestClass("chat", routes="*", rate="1/day")])
    service = Service(protocol, gate, tenant=lambda request: request.headers.get("X-User"))
    users = ["ann", "bob", "ann", "x" * 500 + "1", "x" * 500 + "2"]
    assert [service.request(headers={"X-User": user}).status for user in users] == [200, 200, 429, 200, 200]
