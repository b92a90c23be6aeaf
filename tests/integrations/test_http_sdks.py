"""The real openai and anthropic SDKs, with a pretend model."""

import asyncio
import inspect
import pickle
from contextvars import copy_context
from types import SimpleNamespace

import anthropic
import openai
import pytest

from tidegate import DeadlineExceeded, Ticket
from tidegate.integrations.http import pass_deadline, retry_refusals

from .http_rig import Watched, answer, endless_body, refusal, silence, stalled_body

HELLO = answer(body={"id": "hello", "choices": [], "content": []})


@pytest.fixture(params=[openai.OpenAI, openai.AsyncOpenAI, anthropic.Anthropic, anthropic.AsyncAnthropic])
def sdk(request, backend):
    library = openai if "OpenAI" in request.param.__name__ else anthropic
    make = library.DefaultAsyncHttpxClient if "Async" in request.param.__name__ else library.DefaultHttpxClient
    http = make(trust_env=False, verify=False)
    client = request.param(base_url=backend.url, api_key="unused", http_client=http)

    async def drain(stream):
        return [event async for event in stream]

    def finish(result):
        return runner.run(wait_for(result), context=copy_context()) if inspect.isawaitable(result) else result

    async def wait_for(result):
        return await result

    def ask(client=client, stream=False):
        endpoint = client.chat.completions if library is openai else client.messages
        result = finish(endpoint.create(model="pretend", messages=[], max_tokens=1, stream=stream))
        if stream:
            return finish(drain(result)) if hasattr(result, "__aiter__") else list(result)
        return result.id

    with asyncio.Runner() as runner:
        yield SimpleNamespace(client=client, http=http, ask=ask, library=library)
        finish(client.close())


@pytest.mark.parametrize("hooked", ["client", "http"])
def test_each_of_the_sdks_attempts_has_a_fresh_header(sdk, backend, hooked):
    backend.script = [refusal(milliseconds=20), HELLO]
    assert pass_deadline(getattr(sdk, hooked), [sdk.client.base_url]) is getattr(sdk, hooked)
    with Watched(100) as ticket:
        assert sdk.ask(sdk.client.with_options(max_retries=1)) == "hello"
    first, second = map(int, backend.sent("x-deadline-ms"))
    assert 0 < second < first <= 100_000
    assert ticket.overloads == 1


@pytest.mark.parametrize(
    ("seconds", "slow", "stream"),
    [(0, silence, False), (0.15, silence, False), (0.15, stalled_body, False), (0.15, endless_body, True)],
)
def test_the_deadline_comes_out_as_itself_and_is_not_retried(sdk, backend, seconds, slow, stream):
    backend.script = [slow]
    attempts = []
    count = attempts.append
    if inspect.iscoroutinefunction(sdk.http.send):

        async def count(request):
            attempts.append(request)

    sdk.http.event_hooks["request"].append(count)
    pass_deadline(sdk.client)
    with Ticket(seconds), pytest.raises(DeadlineExceeded) as caught:
        sdk.ask(stream=stream)
    assert len(attempts) == 1
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), DeadlineExceeded)


def test_the_sdk_does_not_sleep_through_the_deadline(sdk, backend):
    backend.script = [refusal(milliseconds=50_000), HELLO]
    pass_deadline(sdk.client)
    with Watched(49) as ticket, pytest.raises(sdk.library.RateLimitError):
        sdk.ask()
    assert ticket.overloads == 1


def test_retries_are_not_doubled(sdk, backend):
    with pytest.raises(TypeError, match="set its max_retries"):
        retry_refusals(sdk.client)
    retry_refusals(sdk.http)
    backend.script = [refusal(headers={"x-should-retry": "true"})]
    with pytest.raises(sdk.library.RateLimitError):
        sdk.ask()
    assert backend.sent("x-stainless-retry-count") == ["0", "1", "2"]
