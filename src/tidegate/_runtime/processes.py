"""What the operating system knows about a process."""

import sys
from contextlib import suppress


def start_time(pid: int) -> str | None:
    """What tells a process from a later one with its id. None if there is no such process."""
    if sys.platform == "linux":
        with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as status:
            return status.read().rpartition(b")")[2].split()[19].decode()
        return None
    import subprocess

    command = ["/bin/ps", "-o", "lstart=", "-p", str(pid)]
    started = subprocess.run(command, capture_output=True, text=True, env={"LC_ALL": "C", "TZ": "UTC"}).stdout
    return "".join(filter(str.isalnum, started)) or None
