"""Overload workloads, in seconds of agent time. Load 1.0 is exactly the service's capacity."""

from dataclasses import dataclass, replace
from random import Random
from statistics import fmean

from tidegate import RequestClass
from tidegate._config.settings import Settings
from tidegate._simulation.traffic import Stream, draw_tasks, lognormal

from .overload.stall import run_time

DURATION = 3600
WORKERS = 16
MAX_WAITS = {"interactive": 30, "background": 300}


@dataclass(frozen=True)
class Workload:
    streams: list
    workers: int = WORKERS
    stall: tuple = (0.0, 0.0)  # from, until
    stall_speed: float = 0.0  # the share of their usual speed at which runs go on meanwhile

    def tasks(self, seed):
        return draw_tasks(self.streams, DURATION, seed)

    def run_time(self, work, started):
        return run_time(work, started, *self.stall, self.stall_speed)

    def rules(self):
        """The one gate configuration that serves every workload."""
        classes = [RequestClass(name, max_wait=max_wait) for name, max_wait in MAX_WAITS.items()]
        return Settings(self.workers, classes=classes).checked()[1]


def agent_work(median):
    return lognormal(median, cap=20)


def stream(load, work=None, deadlines=(120,), workers=WORKERS, class_name="interactive", route="ask", **more):
    """`load` is a number, or steps of (from when, load)."""
    work = work or agent_work(12)
    random = Random(0)
    mean = fmean(work(random) for _ in range(50_000))
    steps = [(0, load)] if isinstance(load, int | float) else load
    return Stream([(at, each * workers / mean) for at, each in steps], work, deadlines, class_name, route, **more)


def bursts(base, peak, length, every):
    starts = range(every // 2, DURATION, every)
    return [(0, base), *(step for start in starts for step in ((start, peak), (start + length, base)))]


def surge(base, peak):
    return [(0, base), (600, peak), (3000, base)]


def ramp(first, last, steps=120):
    return [(DURATION * step / steps, first + (last - first) * step / (steps - 1)) for step in range(steps)]


def background(load):
    return stream(load, agent_work(40), (600,), class_name="background", route="batch", protected=False)


# The seven that the headline figures come from.
STANDARD = {
    "calm": Workload([stream(bursts(0.5, 2.0, 30, 300))]),
    "flood": Workload([stream(bursts(0.3, 0.9, 120, 600)), background(surge(0.2, 3.0))]),
    "slowdown": Workload([stream(bursts(0.6, 2.0, 30, 300), slowdown=(1200, 2400, 4))]),
    "sustained": Workload([stream(2.5, deadlines=(15, 30, 60, 120, 300))]),
    "storm": Workload([stream(surge(0.6, 2.0), deadlines=(60,), patient=False)]),
    "routes": Workload(
        [stream(0.4, agent_work(3), (30,)), stream(2.0, agent_work(45), (300,), route="research", protected=False)]
    ),
    "tenant": Workload(
        [
            stream(0.5, tenants=[f"quiet-{n}" for n in range(8)]),
            stream(surge(0.1, 3.0), tenants=["noisy"], protected=False),
        ]
    ),
}


def _two_humps(random):
    return random.uniform(0.5, 1.5) if random.random() < 0.7 else random.uniform(30, 50)


def _pareto(random):
    return min(5 * random.paretovariate(1.3), 1000)


def _named(count, prefix=""):
    return [f"{prefix}{n}" for n in range(count)]


# The nth tenant sends 1/n as much as the first.
_UNEVEN = [str(n) for n in range(1, 60) for _ in range(120 // n)]

# Other shapes of run time, other pool sizes and other troubles, as a check against tuning to the seven.
VARIED = {
    "fixed": Workload([stream(surge(0.7, 2.0), lambda random: 15.0, (30, 60))]),
    "two-humps": Workload([stream(surge(0.7, 2.0), _two_humps, (60,))]),
    "pareto": Workload([stream(surge(0.7, 2.0), _pareto)]),
    "quick": Workload([stream(surge(0.7, 1.5), agent_work(2), (10,))]),
    "2-workers": Workload([stream(surge(0.6, 2.0), workers=2)], workers=2),
    "64-workers": Workload([stream(surge(0.7, 1.5), workers=64)], workers=64),
    "400-workers": Workload([stream(bursts(0.6, 2.0, 40, 400), agent_work(30), (300,), workers=400)], workers=400),
    "long-bursts": Workload([stream(bursts(0.5, 2.5, 100, 400), attempts=1)]),
    "waves": Workload([stream(bursts(0.5, 4.0, 200, 600))]),
    "stall": Workload([stream(0.8, deadlines=(120, 900))], stall=(1200, 1800)),
    # A stream's `slowdown` would not do: work that arrived during it would stay slow after the backend has recovered.
    "long-stall": Workload([stream(0.6), background(0.6)], stall=(1200, 1800), stall_speed=1 / 40),
    "ramp": Workload([stream(ramp(0.3, 2.0))]),
    "brim": Workload([stream(1.0)]),
    "spikes": Workload([stream(bursts(0.4, 10.0, 5, 200))]),
    "many-tenants": Workload([stream(surge(0.7, 2.0), deadlines=(60,), tenants=_named(5000))]),
    "20-tenants": Workload([stream(surge(0.7, 2.0), tenants=_named(20))]),
    "10-routes": Workload(
        [stream(surge(0.07, 0.2), agent_work(4 + 3 * n), (60 + 20 * n,), route=f"route{n}") for n in range(10)]
    ),
    "routes-30-tenants": Workload([replace(each, tenants=_named(30)) for each in STANDARD["routes"].streams]),
    "storm-uneven-tenants": Workload([replace(each, tenants=_UNEVEN) for each in STANDARD["storm"].streams]),
    "10-noisy": Workload(
        [stream(0.25, tenants=_named(8, "quiet-")), stream(surge(0.2, 4.0), tenants=_named(10), protected=False)]
    ),
    "three-way": Workload(
        [
            stream(bursts(0.3, 1.2, 60, 400), agent_work(4), (30,)),
            stream(0.5, agent_work(30), (300,), route="research"),
            background(1.0),
        ]
    ),
}
