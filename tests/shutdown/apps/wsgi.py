import sys
import time

import flask_service

from .record import is_released, note


def run_agent(prompt, steps):
    time.sleep(0.01)
    if prompt != "chat":
        note("started", prompt)
        while not is_released():
            time.sleep(0.01)
    return prompt


flask_service.run_agent = run_agent
if "waitress" in sys.modules:  # it has no hook, and sets no handler later
    flask_service.gate.drain_on_sigterm()


def app(environ, start_response):
    if environ.get("QUERY_STRING"):
        note("accepted", environ["QUERY_STRING"])
    return flask_service.app(environ, start_response)
