"""Services drawn from a seed. Each family changes one thing about the basic one."""

from dataclasses import dataclass, field, replace
from math import inf, pi, sin
from random import Random
from statistics import fmean

from tidegate._simulation.traffic import Stream, Task, lognormal

# About this many requests are played, which is enough to show a loss of a few per cent.
REQUESTS = 3000
INSTANT = 0.003


@dataclass(frozen=True)
class Callers(Stream):
    attempts: int = 1
    hang_up_after: float = inf  # seconds; unlike a deadline, the service is not told
    unauthorized: bool = False  # each of their requests is answered with a 401


@dataclass(frozen=True)
class Service:
    slots: int
    median: float  # of the run times, in seconds
    run_times: str
    arrivals: str
    load: float
    tenants: int
    deadline: float
    background: bool
    max_wait: float = 30.0
    routes: tuple = (1.0,)  # each route's median run time, as a multiple of `median`
    uneven_tenants: bool = False
    attempts: int = 1
    obeys_retry_after: bool = True
    hang_up_after: float = inf
    threads: float = inf
    requests: int = REQUESTS
    restarts: int = 1  # the traffic is played so many times, each time to a new gate
    seed: str = field(default="", repr=False)

    def plays(self):
        return [_draw_tasks(self, Random(f"{self.seed}/{number}")) for number in range(self.restarts)]


def _sometimes(share, rare, usual):
    return lambda random: rare(random) if random.random() < share else usual(random)


_USUAL = lognormal(1, 0.8, cap=30)

# Each draws a multiple of the median. A 0 stands for an answer that takes next to no time.
RUN_TIMES = {
    "even": lognormal(1, 0.2),
    "usual": _USUAL,
    "heavy": lognormal(1, 1.4, cap=30),
    "cache-hits": _sometimes(0.8, lambda random: 0, _USUAL),
    "401s": _sometimes(0.8, lambda random: 0, _USUAL),
    "long-streams": _sometimes(0.02, lambda random: 200 * _USUAL(random), _USUAL),
}
OTHER_RUN_TIMES = {
    "fixed": lambda random: 1,
    "exponential": lambda random: random.expovariate(0.7),
    "weibull": lambda random: random.weibullvariate(1.8, 0.6),
    "pareto": lambda random: min(random.paretovariate(1.4) / 1.6, 100),
    "two-humps": _sometimes(0.25, lambda random: random.uniform(6, 10), lambda random: random.uniform(0.5, 1.5)),
}

# Each gives the rate of arrivals, as a multiple of the mean, at a point between 0 and 1 of the play.
ARRIVALS = {
    "steady": lambda point: 1,
    "batches": lambda point: 1,
    "pulses": lambda point: 3 if point * 10 % 1 < 0.15 else 0.65,
    "ramp": lambda point: 0.3 + 1.4 * point,
    "stall": lambda point: 1,
}
OTHER_ARRIVALS = {
    "waves": lambda point: 1 + 0.8 * sin(8 * pi * point),
    "on-and-off": lambda point: 2 if point * 25 % 1 < 0.5 else 0,
    "step": lambda point: 0.5 if point < 0.5 else 1.5,
    "falling": lambda point: 1.7 - 1.4 * point,
}
_HIGHEST_RATE = 3


def _basic(random):
    median = random.choice([0.2, 2, 8, 20])
    return Service(
        slots=random.choice([1, 2, 4, 8, 8, 16, 16, 64]),
        median=median,
        run_times=random.choice(list(RUN_TIMES)),
        arrivals=random.choice(list(ARRIVALS)),
        load=random.choice([0.3, 0.5, 0.7, 0.9, 1.3, 2]),
        tenants=random.choice([1, 1, 5, 200]),
        deadline=random.choice([inf, inf, 10 + 6 * median, 30 + 20 * median]),
        background=random.random() < 0.3,
    )


def _mixed(random, service):
    names = random.sample(
        ["routes", "retries", "hang-ups", "other-tails", "other-arrivals", "other-waits", "uneven-tenants"], 3
    )
    return {setting: value for name in names for setting, value in FAMILIES[name](random, service).items()}


# Each gives what it changes. Nothing in the policy was chosen on the last three.
FAMILIES = {
    "basic": lambda random, service: {},
    "routes": lambda random, service: {"routes": random.choice([(1, 1), (0.2, 1), (0.1, 0.5, 2), (0.3, 0.6, 1, 1.5)])},
    "retries": lambda random, service: {"attempts": 3},
    "hasty-retries": lambda random, service: {"attempts": 3, "obeys_retry_after": False},
    "hang-ups": lambda random, service: {"hang_up_after": random.choice([5, 20]) + 4 * service.median},
    "cold-starts": lambda random, service: {"requests": 30 + 10 * service.slots, "restarts": 20},
    "other-tails": lambda random, service: {"run_times": random.choice(list(OTHER_RUN_TIMES))},
    "other-arrivals": lambda random, service: {"arrivals": random.choice(list(OTHER_ARRIVALS))},
    "other-waits": lambda random, service: {"max_wait": random.choice([2, 5, 10, 120])},
    "uneven-tenants": lambda random, service: {"tenants": random.choice([3, 12, 60]), "uneven_tenants": True},
    "tight-deadlines": lambda random, service: {"deadline": random.choice([2, 3, 5]) * service.median},
    "other-sizes": lambda random, service: {"slots": random.choice([3, 6, 32, 150]), "tenants": random.choice([2, 25])},
    "mixed": _mixed,
    "threads": lambda random, service: {"threads": random.choice([4, 8, 16]) * service.slots + 1},
}


def draw_service(family, seed):
    random = Random(f"{family}/{seed}")
    service = _basic(random)
    return replace(service, seed=f"{family}/{seed}", **FAMILIES[family](random, service))


def _draw_tasks(service, random):
    draw = (RUN_TIMES | OTHER_RUN_TIMES)[service.run_times]
    mean_work = fmean(draw(random) for _ in range(10_000)) * service.median * fmean(service.routes)
    rate = service.load * service.slots / mean_work
    # A play should outlast several of the longest waits, unless that takes far too many requests.
    duration = min(max(service.requests / rate, 10 * service.max_wait), 4 * service.requests / rate)
    batch = random.choice([3, 5]) * service.slots if service.arrivals == "batches" else 1
    pace = (ARRIVALS | OTHER_ARRIVALS)[service.arrivals]
    tenants = [str(number) for number in range(service.tenants)]
    weights = [1 / (1 + number) for number in range(service.tenants)] if service.uneven_tenants else None
    routes = [(_callers(service, f"route-{number}"), scale) for number, scale in enumerate(service.routes)]
    instant = {
        callers.route: replace(callers, protected=False, unauthorized=service.run_times == "401s")
        for callers, _ in routes
    }

    tasks = []
    for at in _poisson(_HIGHEST_RATE * rate / batch, duration, random):
        if random.uniform(0, _HIGHEST_RATE) >= pace(at / duration):
            continue
        slowdown = 30 if service.arrivals == "stall" and 0.2 < at / duration < 0.35 else 1
        for tenant in random.choices(tenants, weights, k=batch):
            callers, scale = random.choice(routes)
            work = draw(random) * service.median * scale * slowdown
            tasks.append(
                Task(at, work or INSTANT, service.deadline, tenant, callers if work else instant[callers.route])
            )
    if service.background:
        # Background work alone would just fill the slots.
        callers, mean_work = Callers((), draw, class_name="background", protected=False), 3 * service.median
        arrivals = list(_poisson(service.slots / mean_work, duration, random))[: 5 * service.requests]
        tasks += [Task(at, mean_work * random.uniform(0.5, 1.5), inf, None, callers) for at in arrivals]
    return sorted(tasks, key=lambda task: task.at)


def _callers(service, route):
    return Callers(
        rate=(),
        work=_USUAL,
        class_name="interactive",
        route=route,
        attempts=service.attempts,
        patient=service.obeys_retry_after,
        hang_up_after=service.hang_up_after,
    )


def _poisson(rate, duration, random):
    at = 0.0
    while (at := at + random.expovariate(rate)) < duration:
        yield at
