"""What `meter` estimates, and what it makes of each provider's usage and headers."""

import base64
import json
from dataclasses import astuple
from random import Random

import httpx
import pytest
from pytest import approx

from tidegate.integrations.http import meter
from tidegate.integrations.http.limit_headers import layout_of, read_limits

from .meter_rig import DAILY, Account, sse, stream_events

CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
IMAGE = base64.b64encode(Random(0).randbytes(600_000)).decode()
PROMPT = "word " * 800  # 1,000 tokens at first sight
DATE = "Tue, 29 Oct 2002 23:57:37 GMT"


def provider(quota, usage=None, headers=None, **reply):
    """Gives `post(path, ...)` to a metered client whose every call gets this answer."""
    reply = reply or {"json": {"usage": usage}}
    transport = httpx.MockTransport(lambda request: httpx.Response(200, headers=headers, **reply))
    client = meter(httpx.Client(transport=transport, base_url="http://provider.test"), quota)

    def post(path=CHAT, content=PROMPT, **more):
        return client.post(path, json={"messages": [{"role": "user", "content": content}], "model": "large", **more})

    post.client = client
    return post


@pytest.fixture
def unlimited():
    return Account(None).quota


@pytest.mark.parametrize(
    ("path", "more", "expected"),
    [
        (CHAT, {}, 1256),
        (CHAT, {"max_tokens": 50}, 1050),
        (CHAT, {"max_completion_tokens": 4000, "n": 2}, 8000),
        (CHAT, {"max_tokens": "many", "n": None}, 1256),
        (CHAT, {"tools": [{"max_tokens": 9000}]}, 1256),
        ("/v1/responses/", {"max_output_tokens": 4000}, 4000),
        ("/v1/embeddings", {}, 1000),
        ("/openai/deployments/mine/chat/completions?api-version=1", {"max_tokens": 4000}, 5000),
        ("http://mine.openai.azure.com/openai/v1/responses", {"max_output_tokens": 4000}, 5000),
        (MESSAGES + "?beta=true", {"max_tokens": 64_000}, 1256),
    ],
)
def test_max_tokens_counts_as_each_provider_says(unlimited, estimates, path, more, expected):
    provider(unlimited)(path, **more)
    assert estimates[0].tokens == approx(expected, abs=30)


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ({"image_url": {"url": f"data:image/png;base64,{IMAGE}"}}, 1500),
        ({"source": {"type": "base64", "data": IMAGE}}, 1500),
        ({"file": {"file_data": IMAGE}}, 1500),
        ({"text": IMAGE}, 200_000),
    ],
    ids=["openai", "anthropic", "file", "pasted as text"],
)
def test_an_attachment_is_not_counted_by_its_length(unlimited, estimates, part, expected):
    provider(unlimited)(content=[part, {"text": PROMPT}, part])
    assert estimates[0].input_tokens == approx(2 * expected + 1000, abs=100)


@pytest.mark.parametrize(
    ("path", "usage", "headers", "expected"),
    [
        (CHAT, {"prompt_tokens": 1900, "completion_tokens": 40}, {}, 1940),
        (CHAT, {"prompt_tokens": 9000, "completion_tokens": 40}, {}, 9040),
        (CHAT, {"prompt_tokens": 1000, "prompt_tokens_details": {"cached_tokens": 900}}, {}, 1000),
        (MESSAGES, {"input_tokens": 100, "cache_read_input_tokens": 900, "output_tokens": 40}, {}, 140),
        (
            CHAT,
            {"prompt_tokens": 1000, "prompt_tokens_details": {"cached_tokens": 900}},
            {f"llm_provider-anthropic-ratelimit-requests-{field}": "999" for field in ("limit", "remaining")},
            100,
        ),
    ],
    ids=["dense text", "stored conversation", "openai's cache", "anthropic's cache", "anthropic behind litellm"],
)
def test_the_estimate_learns_for_each_model(unlimited, estimates, path, usage, headers, expected):
    post = provider(unlimited, usage, headers)
    post(path), post(path), post(path, model="small")
    assert [each.tokens for each in estimates] == approx([1270, expected, 1270], abs=10)


def test_a_small_call_with_much_input_does_not_inflate_a_large_one(unlimited, estimates):
    post = provider(unlimited, {"prompt_tokens": 5000})
    post(content="hello"), post(content=PROMPT * 10)
    assert estimates[1].tokens == approx(25_000, abs=100)


def test_an_estimate_that_has_outgrown_the_limit_does_not_lock_the_model_out(unlimited):
    headers = {"x-ratelimit-limit-tokens": "5000", "x-ratelimit-remaining-tokens": "5000"}
    post = provider(unlimited, {"prompt_tokens": 50_000}, headers)
    assert [post().status_code, post().status_code] == [200, 200]


def test_only_so_many_models_are_remembered(unlimited, estimates):
    post = provider(unlimited, {"prompt_tokens": 7})
    for name in ["m0", *(f"m{number}" for number in range(300)), "m0"]:
        post(model=name)
    assert estimates[1].tokens == approx(7)
    assert estimates[-1] == estimates[0]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"<html>\xff",
        b'{"usage": null}',
        b'{"usage": {"prompt_tokens": 7',
        b'{"usage": {"prompt_tokens": 0, "completion_tokens": 0}}',
        b'{"usage": {"prompt_tokens": "7", "completion_tokens": -1, "prompt_tokens_details": 3}}',
        b'{"usage": {"input_tokens": NaN, "output_tokens": 1e999}}',
        pytest.param(b'{"usage": {"input_tokens": ' + b"[" * 4000, id="deep"),
    ],
)
def test_the_estimate_stands_without_a_readable_usage(account, body):
    assert provider(account.quota, content=body)().content == body
    assert account.spent() == approx(1270, abs=10)


@pytest.mark.parametrize("size", [1, 7, 10_000])
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@pytest.mark.parametrize("api", ["chat", "messages"])
def test_a_stream_may_be_split_anywhere(account, api, newline, size):
    body = sse(*stream_events(api, words=2)).replace(b"\n", newline)
    pieces = (body[at : at + size] for at in range(0, len(body), size))
    assert provider(account.quota, headers={"content-type": "text/event-stream"}, content=pieces)().content == body
    assert account.spent() == approx(730, abs=3)


def test_a_redirected_call_is_charged_once(account):
    def reply(request):
        if request.url.host == "old.test":
            return httpx.Response(307, headers={"location": f"http://new.test{CHAT}"})
        return httpx.Response(200, json={"usage": {"prompt_tokens": 70}, "tools": [{"usage": {"type": "string"}}]})

    client = meter(httpx.Client(transport=httpx.MockTransport(reply), follow_redirects=True), account.quota)
    client.post(f"http://old.test{CHAT}", json={"model": "large"})
    assert account.spent() == approx(70, abs=3)


def test_other_requests_pass_untouched(account):
    post = provider(account.quota, {"prompt_tokens": 7})
    for path in (MESSAGES + "/count_tokens", MESSAGES + "/batches", CHAT + "/id", "/v1/threads/1/messages", "/agent"):
        post(path)
    post.client.get(CHAT)
    for body in (b"", b"[]", b"{", b'{"model": 7}'):
        assert post.client.post(CHAT, content=body).status_code == 200
    assert not account.limits()


def test_a_body_of_bytes_is_metered_and_no_prompt_is_taken_for_the_model(account):
    body = {"messages": [{"input": {"model": "secret"}}], "model": "large", "tools": [{"model": "secret"}]}
    provider(account.quota, {"prompt_tokens": 70}).client.post(MESSAGES, content=json.dumps(body))
    assert [(each.model, each.available) for each in account.limits()] == [("large", approx(DAILY - 70, abs=3))]


def limit(pattern, *values):
    fields = ("limit", "remaining", "reset", "renewalperiod")
    return {pattern.format(field): value for field, value in zip(fields, values, strict=False) if value is not None}


TOKENS, INPUT = "x-ratelimit-{}-tokens", "anthropic-ratelimit-input-tokens-{}"
ANTHROPIC = {
    "date": DATE,
    **limit(INPUT, 6000, 3000, "2002-10-29T23:57:57Z"),
    **limit("anthropic-ratelimit-output-tokens-{}", 600, 500, "2002-10-29T23:58:30Z"),
}
APART = [("input_tokens", 6000, 3000, 22, 60), ("output_tokens", 600, 500, approx(10), 60)]
HEADERS = {
    "openai": (
        limit(TOKENS, 900, 10, "1m0.5s") | limit("x-ratelimit-{}-requests", 500, 499, "120ms"),
        [("tokens", 900, 10, 60.5, 60), ("requests", 500, 499, 0.12, 60)],
    ),
    "a project's": (
        limit(TOKENS, 900, 800) | limit("x-ratelimit-{}-project-tokens", 90, 5),
        [("tokens", 90, 5, None, 60)],
    ),
    "daily": (limit(TOKENS, 1500000, 1495621, "4m12s"), [("tokens", 1500000, 1495621, 252, 86400)]),
    "azure": (limit(TOKENS, 900, 10, 7, 10), [("tokens", 900, 10, 7, 10)]),
    "azure, no reset": (limit(TOKENS, 900, 10, 0), [("tokens", 900, 10, None, 60)]),
    "azure, no limit": (limit(TOKENS, None, 10), []),
    "azure, unknown": (limit(TOKENS, -1, -1, 0), []),
    "anthropic": (ANTHROPIC | limit("anthropic-ratelimit-tokens-{}", 6600, 3500), APART),
    "a workspace's": (
        ANTHROPIC | limit("anthropic-ratelimit-tokens-{}", 2000, 100),
        [*APART, ("tokens", 2000, 100, None, 60)],
    ),
    "no date": (limit(INPUT, 6000, 3000, "2002-10-29T23:57:57Z"), [("input_tokens", 6000, 3000, None, 60)]),
    "litellm's key": (
        limit("x-ratelimit-api_key-{}-tokens", 90, 5) | limit("llm_provider-" + TOKENS, 900, 800),
        [("tokens", 90, 5, None, 60)],
    ),
    "litellm's copy": (
        limit(TOKENS, 900, 10) | limit("llm_provider-" + TOKENS, 900, 10, "59s"),
        [("tokens", 900, 10, 59, 60)],
    ),
    "litellm to anthropic": ({f"llm_provider-{name}": value for name, value in ANTHROPIC.items()}, APART),
    "more than the limit": (limit(TOKENS, 900, 999), [("tokens", 900, 900, None, 60)]),
    **{f"limit {text}": (limit(TOKENS, text, 1), []) for text in ("", "None", "nan", "inf", "0", "é")},
    **{f"remaining {text}": (limit(TOKENS, 9, text), []) for text in ("", "None", "nan", "inf", "-1")},
    **{
        f"reset {text}": ({"date": DATE} | limit(TOKENS, 9, 1, text, text), [("tokens", 9, 1, None, 60)])
        for text in ("", "soons", "nan", "inf", "-5", "1790000000", "9:é", "2002-10-29T23:57:57")
    },
}


@pytest.mark.parametrize(("headers", "expected"), HEADERS.values(), ids=HEADERS)
def test_headers(headers, expected):
    raw = {name.title().encode(): str(value).encode() for name, value in headers.items()}
    reports, _ = read_limits(raw, layout_of(tuple(raw)), elapsed=2)
    assert sorted(map(astuple, reports)) == sorted(expected)
