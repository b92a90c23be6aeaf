"""An OpenAI-compatible model on loopback. The prompt is its script, and it keeps the calls that it got."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def script(calls=0, tool="work", seconds=0.0, width=1, think=0.0, stubborn=False, first=None):
    """Call `tool(seconds)` `calls` times, `width` at once, and then answer. Each reply takes `think` seconds."""
    return json.dumps(locals())


def reply(body):
    messages = body["messages"]
    plan = json.loads(next(each["content"] for each in messages if each["role"] == "user"))
    results = [each["content"] for each in messages if each["role"] == "tool"]
    offered = [each["function"]["name"] for each in body.get("tools", [])]
    choice = body.get("tool_choice")
    if isinstance(choice, dict):
        offered = [name for name in offered if f'"{name}"' in json.dumps(choice)]
    may_work = plan["stubborn"] or (choice != "none" and plan["tool"] in offered)
    time.sleep(plan["think"])

    def call(name, arguments, width=1):
        function = {"name": name, "arguments": json.dumps(arguments)}
        ids = [f"call_{len(results)}_{each}" for each in range(width)]
        return {"tool_calls": [{"id": each, "type": "function", "function": function} for each in ids]}

    if plan["first"] and not results:
        return call(plan["first"], {})
    if may_work and len(results) < plan["calls"]:
        return call(plan["tool"], {"seconds": plan["seconds"]}, plan["width"])
    done = sum("worked" in str(each) for each in results)
    if output_tools := {"final_result", "Report"}.intersection(offered):
        return call(output_tools.pop(), {"done": done})
    return {"content": json.dumps({"done": done}) if "response_format" in body else f"{done} done"}


def completion(body):
    message = {"role": "assistant", "content": None, **reply(body)}
    return {
        "id": f"chat{time.monotonic_ns()}",
        "object": "chat.completion",
        "created": 1,
        "model": body["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": "stop" if message["content"] else "tool_calls"}],
        "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
    }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append(body)
        data = json.dumps(completion(body)).encode()
        with suppress(ConnectionError):  # a ceiling hangs up
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def pretend_model():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
