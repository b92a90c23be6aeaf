"""`tidegate plan` beside real sockets, and how long it takes: `python -m tests.benchmarks.plan [accuracy | speed]`."""

import resource
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter, process_time

from tidegate._simulation.sample import Behaviour, Load, Sample
from tidegate._simulation.simulator import GateSimulation
from tidegate._simulation.traffic import Stream, draw_tasks, lognormal
from tidegate._simulation.trial import play

from .overload.contenders import CONTENDERS
from .overload.replay import replay
from .overload.results import sum_up
from .workloads import Workload

SPEED = 100
WARM_UP, HOUR = 300, 3600
# Each is more than 16 slots can do.
OVERLOADS = {
    "1.2 times capacity": ([Load("interactive", 1.0, 12, 60)], Behaviour(0, 120)),
    "2.5 times, with retries": ([Load("interactive", 2.2, 12, 60)], Behaviour(2, 120)),
    "2 times, short deadline": ([Load("interactive", 2.0, 12, 60)], Behaviour(0, 30)),
    "two classes": ([Load("interactive", 1.0, 8, 30), Load("background", 0.4, 40, 120)], Behaviour(0, 300)),
}
APP = """
from tidegate import Gate, RequestClass
one = Gate(16, deadline=180)
two = Gate(16, classes=[RequestClass("chat", deadline=60, reserved=2), RequestClass("batch", max_wait=300)])
"""
COMMANDS = [
    "app:one --rate 30/min --median 12s --p95 60s",
    "app:one --rate 2/s --median 12s --p95 60s",
    "app:one --rate 2/s --median 12s --p95 60s --retries 2",
    "app:two --class chat 1/s 8s 30s --class batch 24/min 40s 2m",
    "app:two --class chat 1/s 8s 30s --class batch 2/min 40s 2m",
]


def workload_of(loads, behaviour):
    """Drawn apart from the plan's own sample, as real traffic would be."""
    return Workload(
        [
            Stream(
                [(0, each.rate)],
                lognormal(each.median, each.sigma),
                (behaviour.caller_deadline,),
                each.class_name,
                "ask",
                attempts=1 + behaviour.retries,
            )
            for each in loads
        ]
    )


def on_time(attempts):
    return sum(each.on_time for each in attempts if WARM_UP <= each.task.at < WARM_UP + HOUR)


def accuracy():
    yield f"Requests on time in an hour of steady overload, replayed {SPEED} times faster. The target is within 5%."
    yield "The simulator also plays the very tasks that were sent, which takes that hour's luck out of the error.\n"
    yield "| overload | real sockets | plan | error | same tasks simulated | error | p99 lag of callers |"
    yield "|---|---|---|---|---|---|---|"
    for name, (loads, behaviour) in OVERLOADS.items():
        workload = workload_of(loads, behaviour)
        trial = play(Sample(workload.rules(), loads, behaviour, 0.99, seed=0), workload.workers)
        results = [(each.rate, trial.classes[each.class_name]) for each in loads]
        planned = sum(rate * HOUR * each.served / each.requests for rate, each in results)
        tasks = draw_tasks(workload.streams, WARM_UP + HOUR + WARM_UP, seed=0)
        [replayed] = replay(workload, tasks, {"tidegate": CONTENDERS["tidegate"]}, SPEED).values()
        real, same = on_time(replayed.attempts), on_time(GateSimulation(workload.rules()).play(tasks))
        errors = f"{planned:.0f} | {planned / real - 1:+.1%} | {same} | {same / real - 1:+.1%}"
        yield f"| {name} | {real} | {errors} | {sum_up(replayed).caller_lag.p99:.1f} ms |"


def children_time():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def timed(action, cpu_time):
    runs = []
    for _ in range(3):
        wall, cpu = perf_counter(), cpu_time()
        action()
        runs.append((perf_counter() - wall, cpu_time() - cpu))
    return " | ".join(f"{median(each):.2f}" for each in zip(*runs, strict=True))


def speed():
    yield "Seconds, the median of three. The target is under 2. A command includes Python's start and the search.\n"
    yield "| what | wall | CPU |"
    yield "|---|---|---|"
    workload = workload_of(*OVERLOADS["2.5 times, with retries"])
    hour = timed(lambda: GateSimulation(workload.rules()).play(workload.tasks(0)), process_time)
    yield f"| one hour at 2.5 times capacity, with retries | {hour} |"
    with TemporaryDirectory() as directory:
        Path(directory, "app.py").write_text(APP)
        for arguments in COMMANDS:
            command = [sys.executable, "-m", "tidegate", "plan", *arguments.split()]
            run = partial(subprocess.run, command, cwd=directory, check=True, stdout=subprocess.DEVNULL)
            yield f"| `tidegate plan {arguments}` | {timed(run, children_time)} |"


if __name__ == "__main__":
    parts = {"accuracy": accuracy, "speed": speed}
    if not set(sys.argv[1:]) <= parts.keys():
        sys.exit(__doc__)
    for part in sys.argv[1:] or parts:
        for line in parts[part]():
            print(line, flush=True)
        print()
