"""The responses that the gate gives in the app's place."""

import json
from importlib import import_module
from math import ceil, inf, nan

import httpx2
import pytest

from tidegate import DeadlineExceeded, Gate, Overloaded, Reason, RequestClass

from .apps import PROTOCOLS, Service, held

pytestmark = pytest.mark.parametrize("protocol", PROTOCOLS)


def answer_to(protocol, error, **options):
    def handler():
        raise error

    gate = Gate(1, classes=[RequestClass("chat", routes="*")])
    try:
        return Service(protocol, gate, handler, **options).request()
    finally:
        assert gate.snapshot().running == 0


def problem(response):
    assert response.headers["Content-Type"] == "application/problem+json"
    assert int(response.headers["Content-Length"]) == len(response.body)
    body = json.loads(response.body, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))
    assert body["status"] == response.status
    assert body["title"] and body["detail"]
    return body


@pytest.mark.parametrize(("options", "status"), [({}, 429), ({"status_code": 503}, 503)])
def test_a_refusal(protocol, options, status):
    name = 'chat "é" 100%'
    gate = Gate(1, classes=[RequestClass(name, routes="*", max_waiting=0, service_time=5)])
    with held(gate):
        response = Service(protocol, gate, **options).request()
    body = problem(response)
    assert (response.status, body["reason"], body["class"]) == (status, "queue_full", name)
    assert body["retry_after"] >= body["estimated_wait"] > 0
    assert int(response.headers["retry-after-ms"]) == round(body["retry_after"] * 1000)
    assert int(response.headers["Retry-After"]) == ceil(body["retry_after"])
    assert "Retry-After" in response.headers["Access-Control-Expose-Headers"]
    assert response.headers["x-should-retry"] == "true"


@pytest.mark.parametrize(
    ("seconds", "whole", "milliseconds"),
    [(0, 1, 1), (0.25, 1, 250), (1, 1, 1000), (2.007, 3, 2007), (60, 60, 60000), (3600, 60, 60000), (inf, 60, 60000)],
)
def test_retry_after_is_whole_and_from_1_to_60(protocol, seconds, whole, milliseconds):
    response = answer_to(protocol, Overloaded("queue_full", seconds))
    assert (response.headers["Retry-After"], response.headers["retry-after-ms"]) == (str(whole), str(milliseconds))
    assert problem(response)["retry_after"] == milliseconds / 1000


def test_the_estimated_wait_is_not_capped(protocol):
    assert problem(answer_to(protocol, Overloaded("queue_full", 3600)))["estimated_wait"] == 3600


@pytest.mark.parametrize("wait", [inf, nan])
def test_an_unknown_wait_is_still_json(protocol, wait):
    assert problem(answer_to(protocol, Overloaded(estimated_wait=wait)))["estimated_wait"] > 3600


@pytest.mark.parametrize("reason", Reason)
def test_overloaded_in_a_handler_is_a_refusal(protocol, reason):
    body = problem(answer_to(protocol, Overloaded(reason, 2), status_code=503))
    assert (body["status"], body["reason"], body["class"]) == (503, reason, "chat")


@pytest.mark.parametrize(
    "error", [DeadlineExceeded(), ExceptionGroup("tools", [ExceptionGroup("inner", [DeadlineExceeded()])])], ids=repr
)
def test_a_ceiling_is_a_final_504(protocol, error):
    response = answer_to(protocol, error)
    assert (response.status, response.headers["x-should-retry"], problem(response)["class"]) == (504, "false", "chat")
    assert "Retry-After" not in response.headers


@pytest.mark.parametrize("error", [TimeoutError(), ExceptionGroup("tools", [DeadlineExceeded(), KeyError()])], ids=repr)
def test_other_errors_reach_the_server(protocol, error):
    with pytest.raises(type(error)):
        answer_to(protocol, error)


@pytest.mark.parametrize(("value", "status"), [("0", 408), ("soon", 400)])
def test_a_callers_mistake_is_never_a_5xx(protocol, value, status):
    response = Service(protocol, Gate(1, routes="*"), status_code=503).request(headers={"X-Deadline-Ms": value})
    assert (problem(response)["status"], response.headers["x-should-retry"]) == (status, "false")


def test_the_response_and_the_record_give_one_reason(protocol):
    sheds = []
    gate = Gate(1, classes=[RequestClass("chat", routes="*", rate="1/day")], on_shed=sheds.append)
    service = Service(protocol, gate)
    service.request()
    reasons = [problem(service.request(headers=headers))["reason"] for headers in ({}, {"X-Deadline-Ms": "0"})]
    assert reasons == [shed.reason for shed in sheds]
    assert reasons[0] == "rate_limited"


def test_a_spent_daily_rate_tells_its_true_time_and_forbids_a_retry(protocol):
    service = Service(protocol, Gate(1, classes=[RequestClass("chat", routes="*", rate="1/day")]))
    service.request()
    response = service.request()
    assert int(response.headers["Retry-After"]) == pytest.approx(86400, abs=60)
    assert response.headers["x-should-retry"] == "false"


@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_the_sdks_can_show_a_refusal(protocol, sdk):
    answer = answer_to(protocol, Overloaded("wait_too_long"))
    module = import_module(sdk)
    # The oldest anthropic that we support is built on httpx.
    http = httpx2 if issubclass(module.DefaultHttpxClient, httpx2.Client) else import_module("httpx")
    transport = http.MockTransport(lambda _: http.Response(429, headers=list(answer.headers), content=answer.body))
    client = module.Client(api_key="none", max_retries=0, http_client=http.Client(transport=transport))
    with pytest.raises(module.RateLimitError, match="longest allowed wait") as caught:
        client.models.list()
    assert caught.value.type == "rate_limit_error"
    assert sdk == "anthropic" or caught.value.code == "wait_too_long"


@pytest.mark.parametrize(("body", "start"), [("Später", "Später".encode()), (object(), b'{"title"')])
def test_an_own_body_may_be_text_and_a_bad_one_is_replaced(protocol, body, start):
    response = answer_to(protocol, Overloaded(), refusal_body=lambda error: body)
    assert (response.status, response.headers["Retry-After"]) == (429, "1")
    assert response.body.startswith(start)
