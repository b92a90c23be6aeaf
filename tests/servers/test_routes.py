"""Every path to a handler leads through the same class, and browsers can read a refusal."""

import pytest

from .probe import CONCURRENT, both_installs, on

ROUTES = ["GET /run", "/other", "GET /included/run", "GET /mounted/run"]


def assert_only_the_routes_are_refused(probe):
    probe.hold()
    for path in ("/run", "/run/", "/%72un", "/included/run", "/mounted/run"):
        assert probe.send(path).status == 429, path
    head = probe.send(method="HEAD")
    assert (head.status, head.body) == (429, b"")
    assert probe.send("/runs").status == 200
    assert probe.send(method="POST", headers={"Content-Length": 0}).status == 200


@on(*CONCURRENT)
@both_installs
@pytest.mark.parametrize("prefix", ["", "/outer"], ids=["alone", "mounted"])
def test_routes_match_the_path_that_the_app_sees(probe, install, prefix):
    probe.install(max_waiting=0, routes=ROUTES, install=install, prefix=prefix)
    assert_only_the_routes_are_refused(probe)


@on(("uvicorn", "--root-path", "/api"))
def test_the_servers_root_path_is_taken_off(probe):
    probe.install(max_waiting=0, routes=ROUTES)
    assert_only_the_routes_are_refused(probe)


@on("gunicorn-gthread")
def test_the_servers_script_name_is_taken_off(probe):
    probe.install(max_waiting=0, routes=ROUTES)
    probe.hold()
    # Gunicorn takes this header from a proxy on loopback.
    assert probe.send("/api/run", headers={"SCRIPT_NAME": "/api"}).status == 429
    assert probe.send("/api/runs", headers={"SCRIPT_NAME": "/api"}).status == 200


@on(*CONCURRENT)
@both_installs
def test_a_preflight_is_answered_when_full(probe, install):
    probe.install(max_waiting=0, install=install)
    probe.hold()
    call = probe.send(method="OPTIONS", headers={"Origin": "http://localhost", "Access-Control-Request-Method": "POST"})
    assert (call.status, call.headers["access-control-allow-origin"]) == (200, "*")


@on(*CONCURRENT)
def test_a_script_can_read_a_refusal(probe):
    probe.install(max_waiting=0)
    probe.hold()
    call = probe.send(headers={"Origin": "http://localhost"})
    assert (call.status, call.headers["access-control-allow-origin"]) == (429, "*")
    assert "retry-after" in call.headers["access-control-expose-headers"].lower().split(", ")
