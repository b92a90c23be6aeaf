"""`tidegate plan` beside real sockets, how long it takes, and how good the recommended concurrency is.

python -m tests.benchmarks.plan [accuracy] [speed] [advice] [overhead] [--traces DIR] [--seed N]
"""

import asyncio
import json
import resource
import subprocess
import sys
from argparse import ArgumentParser
from bisect import bisect_left
from functools import cache, partial
from math import inf
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter, process_time
from timeit import repeat

from tests.support.recorded import recording_of, served
from tidegate import Gate
from tidegate._config.settings import Settings
from tidegate._policy.flows import Arrival, Request
from tidegate._report.traffic_log import KEPT_REQUESTS
from tidegate._simulation.profile import read_profile, write_profile
from tidegate._simulation.recording import RecordedSample, least_concurrency, peak, recorded_stream
from tidegate._simulation.sample import Behaviour, Load, Sample
from tidegate._simulation.simulator import GateSimulation
from tidegate._simulation.sizing import Target, size
from tidegate._simulation.traffic import Stream, Task, draw_tasks, lognormal
from tidegate._simulation.trial import play
from tidegate._wire import status
from tidegate.cli.plan.csv_traffic import read_csv

from . import traces
from .overload.contenders import CONTENDERS
from .overload.replay import replay
from .overload.results import sum_up
from .workloads import Workload, agent_work, bursts, ramp, stream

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


def trace_cases(directory):
    for name, file in (("code", traces.CODE_FILE), ("conversation", traces.CONVERSATION_FILE)):
        rows, callers = traces.read_rows(Path(directory).expanduser() / file), recorded_stream("default", "ask")
        for scale, max_wait in ((1, 30), (1, 2), (5, 30)):
            tasks = [Task(row.at, row.work * scale, inf, None, callers) for row in rows]
            yield f"{name} trace, runs x{scale}, max_wait={max_wait}", tasks, max_wait


def generated_cases(seed):
    callers = partial(stream, deadlines=(inf,), class_name="default", attempts=1)
    cases = {
        "steady": ([callers(2.0)], 10),
        "bursts": ([callers(bursts(1.0, 5.0, 30, 300))], 30),
        "ramp, no queue": ([callers(ramp(0.2, 3.0))], 0),
        "slowdown": ([callers(1.5, slowdown=(1200, 1800, 4))], 30),
        "two routes": (
            [callers(0.5, agent_work(2)), callers(bursts(1, 4, 120, 900), agent_work(45), route="long")],
            30,
        ),
        "small": ([callers(bursts(0.2, 0.6, 60, 600))], 30),
    }
    for name, (streams, max_wait) in cases.items():
        yield f"{name}, max_wait={max_wait}", draw_tasks(streams, HOUR, seed), max_wait


def planned(tasks, rules, estimated):
    sample = RecordedSample(rules, tasks, Behaviour(), 0, estimated)
    return size(sample, Target(), play(sample, 1)).trial.concurrency


def recommendations(tasks, rules, least):
    observed, enforced = recording_of(tasks, rules, peak(tasks)), recording_of(tasks, rules, max(1, least // 2))
    yield least_concurrency(observed, rules)
    yield least_concurrency(enforced, rules)
    for recording in (observed, enforced):
        yield planned(read_profile(json.loads(write_profile(recording, rules)), 0), rules, estimated=True)
    with TemporaryDirectory() as directory:
        file = Path(directory, "requests.csv")
        file.write_text("arrival,run_time,route\n" + "".join(f"{t.at},{t.work},{t.stream.route}\n" for t in tasks))
        yield planned(read_csv(str(file), ["default"]), rules, estimated=False)


def advice(options):
    yield "Each recommendation, and the share that a replay at it serves. An enforcing gate has half the least."
    yield "The target is 99% or more, within 10% of the least concurrency that serves so many. ! marks a miss."
    yield f"{traces.CREDIT if options.traces else traces.SKIPPED}\n"
    yield "| traffic | least | status, observing | status, enforcing | URL, observing | URL, enforcing | CSV |"
    yield "|---|---|---|---|---|---|---|"
    for name, tasks, max_wait in trace_cases(options.traces) if options.traces else generated_cases(options.seed):
        rules = Settings(1, max_wait).checked()[1]
        share = cache(partial(served, tasks, rules))
        least = 1 + bisect_left(range(1, peak(tasks)), 0.99, key=share)
        cells = [
            f"{slots}: {share(slots):.2%}{'' if share(slots) >= 0.99 and slots <= 1.1 * least else ' !'}"
            for slots in recommendations(tasks, rules, least)
        ]
        yield f"| {name} | {least} | {' | '.join(cells)} |"


def overhead():
    engine, random = Gate(16, store="memory://")._engine, Random(0)
    route = engine.request_class(None).any_route
    for number in range(KEPT_REQUESTS):
        request = Request(Arrival(route, None, number / 5, inf))
        engine.traffic.add(request, random.lognormvariate(2, 1))

    async def watch(what, query, is_done):
        longest, gaps, began, cpu = 0.0, [], perf_counter(), process_time()
        while True:
            asked = perf_counter()
            body = status.respond(engine, query, "").body
            longest = max(longest, perf_counter() - asked)
            if is_done(body, asked - began):
                break
            for _ in range(100):
                slept = perf_counter()
                await asyncio.sleep(0.001)
                gaps.append(perf_counter() - slept - 0.001)
        late = " | ".join(f"{sorted(gaps)[int(share * (len(gaps) - 1))] * 1000:.1f}" for share in (0.5, 0.99, 1))
        return f"| {what} | {asked - began:.1f} | {process_time() - cpu:.1f} | {longest * 1000:.1f} | {late} |"

    yield f"An event loop that asks for the status of a gate that has seen {KEPT_REQUESTS:,} requests.\n"
    yield "| during | seconds | CPU seconds | longest request, ms | timers late, ms: median | p99 | most |"
    yield "|---|---|---|---|---|---|---|"
    yield asyncio.run(watch("the replay", "", lambda body, _: json.loads(body)["recommended_concurrency"]))
    yield asyncio.run(watch("the profile", "format=traffic", lambda body, _: b"routes" in body))
    yield asyncio.run(watch("neither", "", lambda _, seconds: seconds > 5))
    yield ""
    line = "engine.traffic.add(request, 1.0)"
    yield f"Logging a request takes {min(repeat(line, globals=locals(), number=20_000, repeat=50)) / 0.02:.3f} µs."


if __name__ == "__main__":
    parser = ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--traces", metavar="DIR", help="judge the advice on the real traces, not on generated traffic")
    parser.add_argument("--seed", type=int, default=0, help="of the generated traffic")
    options = parser.parse_args()
    parts = {"accuracy": accuracy, "speed": speed, "advice": partial(advice, options), "overhead": overhead}
    if not set(options.parts) <= parts.keys():
        parser.error(f"choose from {', '.join(parts)}")
    for part in options.parts or parts:
        for line in parts[part]():
            print(line, flush=True)
        print()
