"""The results as Markdown."""

from ..simulated import cell, share_in
from ..traces import CREDIT
from .callers import BROKEN
from .contenders import PEERS
from .results import worst_lag
from .targets import GATE, targets

# Seconds of agent time. A second is a third of the shortest median run in the standard workloads.
_TOLERATED_LAG = 1.0


def markdown(results):
    generated, traces = results.generated(), results.traces()
    sections = [
        _introduction(results),
        *([_figures(generated), _best_peers(generated)] if generated.workloads else []),
        *([[CREDIT], _figures(traces), _best_peers(traces)] if traces.workloads else []),
        _targets(results),
        _honesty(results),
        _lags(results),
    ]
    return "\n\n".join("\n".join(section) for section in sections if section) + "\n"


def targets_by_seed(runs):
    """How far each target moves between runs."""
    rows = []
    for same in zip(*map(targets, runs), strict=True):
        ordered = sorted(same, key=lambda each: each.ratio)
        spread = " to ".join(_percent(each.ratio) for each in (ordered[0], ordered[-1]))
        rows.append([ordered[0].figure, spread, f"{sum(each.met for each in same)} of {len(same)}"])
    return "\n".join(_table(["figure", "single seeds", "seeds that meet it"], rows)) + "\n"


def _introduction(results):
    yield f"Seed {', '.join(map(str, results.seeds))}, replayed {results.speed:g} times faster."
    yield "Each cell is tasks on time / missed % / waste % / seconds to a no."


def _figures(results):
    rows = [[name, *(cell(each.figures) for each in row.values())] for name, row in results.workloads.items()]
    means = ["mean", *(cell(results.mean(contender)) for contender in results.labels)]
    yield from _table(["workload", *results.labels.values()], [*rows, means])


def _best_peers(results):
    peers = {label: results.mean(name) for name, label in results.labels.items() if name in PEERS}
    if not peers or GATE not in results.labels:
        return []
    rows = []
    for title, field, pick_best, form in [
        ("Tasks on time", "on_time", max, "{:.0f}"),
        ("Missed", "missed", min, "{:.1%}"),
        ("Waste", "waste", min, "{:.1%}"),
        ("Time to a no", "no", min, "{:.1f} s"),
    ]:
        values = {label: getattr(means, field) for label, means in peers.items()}
        best = pick_best(values, key=values.get)
        rows.append([title, best, form.format(values[best]), form.format(getattr(results.mean(GATE), field))])
    return _table(["mean", "best peer", "its figure", results.labels[GATE]], rows)


def _targets(results):
    rows = [
        [
            each.figure,
            f"{'at most' if each.at_most else 'at least'} {_percent(each.bound)} of {each.against}",
            _percent(each.ratio),
            "met" if each.met else "**missed**",
        ]
        for each in targets(results)
    ]
    if not rows:
        return ["No target applies to this choice of workloads and contenders."]
    return _table(["figure", "target", "measured", "result"], rows)


def _honesty(results):
    gate = {name: row[GATE] for name, row in results.workloads.items() if GATE in row}
    rows = [
        [name, f"{each.wait_error:.0%}", share_in(*each.returners)] for name, each in gate.items() if each.wait_error
    ]
    return rows and _table(["workload", "median error of predicted waits", "returners who got in"], rows)


def _percent(ratio):
    return f"{ratio * 100:.4g}%"


def _lags(results):
    tolerated = _TOLERATED_LAG / results.speed * 1000
    yield "Lag in real milliseconds (median / 99th percentile / worst), each for the contender that had most."
    yield f"A run is disturbed if a 99th percentile passes {tolerated:g} ms or a connection breaks.\n"
    rows = []
    for name, row in results.workloads.items():
        callers = worst_lag(each.caller_lag for each in row.values())
        service = worst_lag(each.service_lag for each in row.values())
        broken = sum(each.outcomes.get(BROKEN, 0) for each in row.values())
        verdict = "**disturbed**" if broken or max(callers.p99, service.p99) > tolerated else "steady"
        lags = [" / ".join(f"{each:.1f}" for each in lag) for lag in (callers, service)]
        rows.append([name, *lags, broken, max(each.most_busy for each in row.values()), verdict])
    yield from _table(["workload", "callers", "service", "broken connections", "most workers busy", "run"], rows)


def _table(heads, rows):
    lines = [f"| {' | '.join(map(str, row))} |" for row in (heads, *rows)]
    return [lines[0], "|---" * len(heads) + "|", *lines[1:]]
