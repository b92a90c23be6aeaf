"""How the service and its test talk: through files in one directory."""

import os
from pathlib import Path

DIRECTORY = Path(os.environ["RECORD_DIRECTORY"])


def note(event, name):
    (DIRECTORY / f"{event}-{name}").touch()


def is_released():
    return (DIRECTORY / "release").exists()
