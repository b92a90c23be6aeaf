"""Stands in for an OpenAI-compatible provider. Its prompt is "TOPIC: N", and it reads N pages before it answers."""

import asyncio
import uuid
from typing import Annotated, Any

from fastapi import FastAPI, Header

app = FastAPI()


@app.post("/v1/chat/completions")
async def complete(body: dict[str, Any], x_deadline_ms: Annotated[int, Header()]) -> dict[str, Any]:
    await asyncio.sleep(0.1 if body["model"] == "large" else 0.02)
    messages = body["messages"]
    topic, _, pages = next(each["content"] for each in messages if each["role"] == "user").rpartition(": ")
    read = sum(each["role"] == "tool" and each["content"].startswith("Page") for each in messages)
    message: dict[str, Any] = {"role": "assistant"}
    if read < int(pages) and body.get("tool_choice") != "none":
        function = {"name": "read_page", "arguments": f'{{"number": {read + 1}}}'}
        message["tool_calls"] = [{"id": uuid.uuid4().hex, "type": "function", "function": function}]
    else:
        message["content"] = f"{topic}: {read} of {pages} pages, by the {body['model']} model with {x_deadline_ms} ms"
    return {
        "id": uuid.uuid4().hex,
        "object": "chat.completion",
        "created": 1,
        "model": body["model"],
        "choices": [
            {"index": 0, "message": message, "finish_reason": "stop" if "content" in message else "tool_calls"}
        ],
    }
