"""What `run` adds to each agent library's own cost, with a model that answers from memory."""

import json
from statistics import median
from time import process_time

import httpx2
from openai import AsyncOpenAI

from tests.integrations.pretend_model import completion, script
from tests.integrations.runners import RUNNERS
from tidegate import Ticket

STEPS = 6


async def work(seconds: float) -> str:
    """Do nothing."""
    return "worked"


async def time_runs(runner, steps, times):
    """CPU seconds for a plain run, and what pacing adds. The two take turns, so that drift falls on both."""
    plain, paced = runner.agent([work], paced=False), runner.agent([work])
    prompt, alone, added = script(calls=steps - 1), [], []
    for _ in range(times):
        began = process_time()
        await runner.plain(plain, prompt)
        between = process_time()
        with Ticket(600):
            await runner.run(paced, prompt)
        alone.append(between - began)
        added.append(process_time() - between - alone[-1])
    return median(alone), median(added)


async def measure(times=40):
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, json=completion(json.loads(request.content))))
    rows = []
    for kind in RUNNERS:
        runner = kind("http://127.0.0.1/v1")
        runner.client = AsyncOpenAI(
            base_url=runner.url, api_key="pretend", http_client=httpx2.AsyncClient(transport=transport)
        )
        for steps in (1, STEPS):
            alone, added = await time_runs(runner, steps, times)
            what = f"{kind.name}: added to a run of {steps} step{'s' * (steps > 1)}"
            rows.append((what, f"{added * 1e6:,.0f} µs", f"the run alone: {alone * 1e6:,.0f} µs", ""))
    return rows
