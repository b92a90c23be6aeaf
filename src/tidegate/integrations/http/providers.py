"""Which URLs are model calls, and what each provider charges to its limits for one."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from ..._policy.buckets import Cost

_MODEL_PATH = re.compile(r"(?:/deployments/([^/]+))?/((?:chat/)?completions|responses(?:/compact)?|embeddings)/?$")
_AZURE_HOSTS = (b".azure.com", b".azure.us", b".azure.cn", b".azure-api.net")


@dataclass(slots=True)
class Usage:
    """A call's tokens. `input` includes `cached`, which were read from the provider's prompt cache."""

    input: float
    cached: float
    output: float


# From the usage, and the most output that the request allows or 0.
Rule = Callable[[Usage, float], Cost]


def as_used(usage: Usage, max_output: float) -> Cost:
    return Cost(1, usage.input + usage.output, usage.input, usage.output)


def as_openai(usage: Usage, max_output: float) -> Cost:
    return Cost(1, max(usage.input + usage.output, max_output), usage.input, usage.output)


def as_azure(usage: Usage, max_output: float) -> Cost:
    return Cost(1, usage.input + (max_output or usage.output), usage.input, usage.output)


def as_anthropic(usage: Usage, max_output: float) -> Cost:
    uncached = usage.input - usage.cached
    return Cost(1, uncached + usage.output, uncached, usage.output)


@dataclass(frozen=True, slots=True)
class Endpoint:
    rule: Rule
    deployment: str | None = None
    has_output: bool = True


@lru_cache(maxsize=256)
def endpoint_at(host: bytes, path: str) -> Endpoint | None:
    if path.rstrip("/").endswith("/v1/messages"):
        return Endpoint(as_anthropic)
    if not (match := _MODEL_PATH.search(path)):
        return None
    deployment, operation = match.groups()
    rule = as_azure if deployment or host.endswith(_AZURE_HOSTS) else as_openai
    return Endpoint(rule, deployment, operation != "embeddings")
