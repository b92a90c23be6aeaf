"""What must happen before tidegate is used, and the events file that every process appends to."""

import importlib
import json
import os
import time
from pathlib import Path

SETUP = json.loads(os.environ["SETUP"])
DIRECTORY = Path(SETUP["directory"])
_events = os.open(DIRECTORY / "events", os.O_WRONLY | os.O_APPEND)


def note(event, name):
    os.write(_events, json.dumps({"event": event, "name": name, "pid": os.getpid()}).encode() + b"\n")


def is_released(name):
    return (DIRECTORY / f"release-{name}").exists() or (DIRECTORY / "release-all").exists()


def make_gate():
    for clock, seconds in SETUP.get("skew", {}).items():
        real = getattr(time, clock)
        setattr(time, clock, lambda real=real, seconds=seconds: real() + seconds)
    for target, value in SETUP["constants"].items():
        module_name, _, name = f"tidegate.{target}".rpartition(".")
        module = importlib.import_module(module_name)
        assert hasattr(module, name), target
        setattr(module, name, value)

    from tidegate import Gate, RequestClass

    options = {"max_wait": 600, **SETUP["gate"]}
    classes = [RequestClass("high", routes=["/high"]), RequestClass("low", routes=["/run"])]
    return Gate(classes=classes, on_shed=lambda shed: note("shed", shed.reason.value), **options)
