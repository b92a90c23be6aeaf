"""The runner service: one pydantic-ai run for each request, answered before the caller's deadline."""

import asyncio
import os
from typing import Any

from fastapi import FastAPI
from openai import AsyncOpenAI
from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tidegate import Gate, current_ticket, protect
from tidegate.integrations.http import pass_deadline
from tidegate.integrations.pydantic_ai import run

gate = Gate(concurrency=4, max_wait=5, deadline=60, routes=["POST /run"], name="runner")
app = FastAPI()
protect(app, gate)

client = pass_deadline(AsyncOpenAI(base_url=os.environ["MODEL_URL"], api_key="pretend"), hosts=["127.0.0.1"])
provider = OpenAIProvider(openai_client=client)
large, small = OpenAIChatModel("large", provider=provider), OpenAIChatModel("small", provider=provider)
agent = Agent(large, name="reader")


@agent.tool_plain
async def read_page(number: int) -> str:
    await asyncio.sleep(0.4)
    return f"Page {number}"


class Task(BaseModel):
    prompt: str


@app.post("/run")
async def run_task(task: Task) -> dict[str, Any]:
    had = current_ticket().remaining()
    answer = await run(agent, task.prompt, max_steps=30, cheap_model=small)
    return {"had": had, "text": answer.output, "partial": answer.partial}
