"""The overload benchmark's books balance, however slow the machine."""

from collections import defaultdict

from tidegate.simulation.traffic import draw_tasks

from .overload.benchmark import report
from .overload.callers import BROKEN
from .overload.contenders import CONTENDERS
from .overload.replay import replay
from .overload.results import Results, sum_up
from .overload.tables import markdown
from .overload.together import join, load
from .workloads import Workload, stream


def test_a_short_replay_accounts_for_every_attempt(tmp_path):
    workload = Workload([stream(4.0, lambda random: 10.0, (60,), workers=2, tenants=["a", "b"])], workers=2)
    tasks = draw_tasks(workload.streams, 40, seed=0)
    contenders = {name: CONTENDERS[name] for name in ("uvicorn", "haproxy-short", "tidegate")}

    replays = replay(workload, tasks, contenders, speed=50)

    for played in replays.values():
        by_task = defaultdict(list)
        for attempt in played.attempts:
            by_task[attempt.task.at].append(attempt)
            assert attempt.ended > attempt.sent
            assert attempt.on_time == (attempt.reason is None)
            assert attempt.reason != BROKEN
            assert not attempt.on_time or attempt.sent < attempt.started < attempt.ended
        assert sorted(by_task) == [task.at for task in tasks]
        for attempts in by_task.values():
            assert [each.number for each in attempts] == [1, 2, 3][: len(attempts)]
            assert not any(each.on_time for each in attempts[:-1])
        result = sum_up(played)
        assert sum(result.outcomes.values()) == len(played.caller_lags) == len(played.attempts)
        assert result.figures.on_time == result.outcomes.get("on time", 0) < len(tasks)
        assert 1 <= result.most_busy <= workload.workers

    labels = {name: each.label for name, each in contenders.items()}
    row = {name: sum_up(each) for name, each in replays.items()}
    results = Results([0], 50, labels, {"brief": row})
    report(results, markdown(results), tmp_path)
    twice = join([load(tmp_path), results])
    assert twice.figures("tidegate") == results.figures("tidegate")
    assert sum(twice.workloads["brief"]["tidegate"].outcomes.values()) == 2 * len(replays["tidegate"].attempts)
    assert "| workload | uvicorn limit | HAProxy short | tidegate |" in markdown(twice)
