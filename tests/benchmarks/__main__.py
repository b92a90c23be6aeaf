"""`make bench`: every benchmark in turn. The tables and the plot go to build/bench."""

import subprocess
import sys
from pathlib import Path

OUT = Path("build/bench")


def run(module, *arguments, save_as=None):
    print(f"\n== {module}", flush=True)
    command = [sys.executable, "-m", f"{__package__}.{module}", *arguments]
    output = subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE if save_as else None).stdout
    if save_as:
        print(output)
        (OUT / save_as).write_text(output)


OUT.mkdir(parents=True, exist_ok=True)
try:
    run("cost", save_as="cost.md")
    run("simulated", "16", save_as="simulated.md")
    run("provider", save_as="adaptive.md")
    run("plan", save_as="plan.md")
    run("overload", *sys.argv[1:])
    run("overload", *sys.argv[1:], "--contenders", "tidegate", "host", "redis", "--out", OUT / "workers")
    cheap = ["--workloads", "sustained", "calm", "--contenders", "haproxy-patient", "haproxy-short", "cheap-mode"]
    run("overload", *sys.argv[1:], *cheap, "--out", OUT / "cheap-mode")
except subprocess.CalledProcessError as failed:
    sys.exit(failed.returncode)
except KeyboardInterrupt:
    sys.exit(130)
