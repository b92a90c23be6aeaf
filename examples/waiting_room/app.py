"""A page that shows people their place in the queue, and when to come back if there is no room.

    uvicorn --app-dir examples/waiting_room app:app

Open http://localhost:8000 and ask from a few tabs, or put a crowd ahead of you:

    for _ in 1 2 3 4 5 6; do curl -s localhost:8000/ask --json '{"prompt": "hello"}' & done
"""

import asyncio
from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import FileResponse
from pydantic import BaseModel

from tidegate import Gate, RequestClass, protect

# With service_time as a first guess, even the first people to wait get an estimate.
gate = Gate(concurrency=1, max_waiting=5, classes=[RequestClass("ask", routes=["POST /ask"], service_time=4)])
app = FastAPI()
protect(app, gate, status_path="/status")


class Question(BaseModel):
    prompt: str


async def run_agent(prompt: str) -> str:
    await asyncio.sleep(4)  # stands in for model and tool calls
    return f"A pretend answer to: {prompt}"


@app.get("/")
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))


@app.post("/ask")
async def ask(question: Question) -> dict[str, str]:
    return {"answer": await run_agent(question.prompt)}
