"""The directory through which a test and its app's handlers signal each other."""

import json

from .servers import until


class Journal:
    def __init__(self, directory):
        self.directory = directory
        (directory / "events").touch()

    def release(self, name="all"):
        (self.directory / f"release-{name}").touch()

    def hold_again(self):
        (self.directory / "release-all").unlink(missing_ok=True)

    def events(self, *kinds):
        lines = (self.directory / "events").read_text().split("\n")[:-1]
        return [event for event in map(json.loads, lines) if event["event"] in kinds]

    def names(self, kind):
        return [event["name"] for event in self.events(kind)]

    def until_event(self, kind, name):
        until(lambda: name in self.names(kind), explain=lambda: self.events("start", "end", "shed")[-20:])
