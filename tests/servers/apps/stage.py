"""What both apps share: the gate that a test asks for, and the files through which it watches and steers runs.

Files, because a sync worker cannot answer a control request while it runs another.
"""

import gc
import json
import sys
import time
from contextlib import contextmanager
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path

from tidegate import DeadlineExceeded, Gate, Overloaded, RequestClass, current_ticket

TICK = 0.005
ERRORS = {"overloaded": lambda: Overloaded("queue_full", 7), "deadline": DeadlineExceeded}
COMPLETION = {"choices": [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "hello"}}]}


class Stage:
    def __init__(self, directory, gate, options, install, prefix):
        self.directory = Path(directory)
        self.options = {"metrics_path": "/metrics", **options}
        self.install = install
        self.prefix = prefix
        self.bytes_read = 0
        if "classes" in gate:
            gate["classes"] = [RequestClass(**each) for each in gate["classes"]]
        self.gate = Gate(**gate, on_shed=self._note_shed)

    def note(self, event, name, **facts):
        with open(self.directory / "events", "a") as events:
            events.write(json.dumps({"event": event, "name": name, "at": time.monotonic(), **facts}) + "\n")

    @contextmanager
    def running(self, name):
        self.note("start", name)
        try:
            yield
        finally:
            self.note("end", name)

    def holds(self, name):
        return not ((self.directory / f"release-{name}").exists() or (self.directory / "release-all").exists())

    def hold(self, name):
        while self.holds(name):
            time.sleep(TICK)

    def figures(self, what):
        if what == "memory":
            gc.collect()
            return {"blocks": sys.getallocatedblocks()}
        return {**asdict(self.gate.snapshot()), "bytes_read": self.bytes_read}

    def _note_shed(self, shed):
        self.note("shed", shed.reason, retry_after=shed.retry_after)


def report(headers, body=b""):
    """What a handler sees."""
    ticket = current_ticket()
    return {
        "header": headers.get("x-deadline-ms"),
        "remaining": ticket.remaining(),
        "waited": ticket.waited,
        "digest": sha256(body).hexdigest(),
    }
