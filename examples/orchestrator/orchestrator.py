"""The orchestrator service: one call to the runner for each prompt, as many at once as its gate can spare."""

import asyncio
import os
from typing import Any

import httpx
from fastapi import FastAPI
from pydantic import BaseModel

from tidegate import DeadlineExceeded, Gate, Overloaded, current_ticket, protect
from tidegate.integrations.http import pass_deadline

gate = Gate(concurrency=4, max_wait=5, deadline=60, routes=["POST /research"], name="orchestrator")
app = FastAPI()
protect(app, gate)

runner = pass_deadline(httpx.AsyncClient(base_url=os.environ["RUNNER_URL"], timeout=60), hosts=["127.0.0.1"])


class Job(BaseModel):
    prompts: list[str]


async def ask_runner(prompt: str) -> Any:
    response = await runner.post("/run", json={"prompt": prompt})
    # These two errors shed one child. Any other fails the whole map.
    if response.status_code == 429:
        raise Overloaded(response.json()["reason"], response.json()["retry_after"])
    if response.status_code in (408, 504):
        raise DeadlineExceeded("the runner ran out of time")
    return response.raise_for_status().json()


@app.post("/research")
async def research(job: Job) -> dict[str, Any]:
    had = current_ticket().remaining()
    await asyncio.sleep(0.1)  # stands in for planning
    children = await gate.map(ask_runner, job.prompts)
    shed = [{"prompt": child.item, "why": str(child.error)} for child in children.shed]
    return {"had": had, "answers": children.results, "shed": shed}
