"""The overload benchmark's own parts: its traces, its model of HAProxy, and its counts on however slow a machine."""

from collections import defaultdict

import pytest

from tidegate._simulation.outcome import Figures
from tidegate._simulation.traffic import Stream, Task, draw_tasks

from . import simulated
from .overload.benchmark import report
from .overload.callers import BROKEN
from .overload.contenders import CONTENDERS, PEERS_AND_GATE
from .overload.replay import replay
from .overload.results import Lag, Result, Results, sum_up
from .overload.tables import markdown
from .overload.together import join, load
from .proxy_model import TUNINGS, ProxySimulation
from .traces import CODE_FILE, COLUMNS, CONVERSATION_FILE, TraceError, read_rows, trace_workloads
from .workloads import STANDARD, Workload, stream

HEADER = ",".join(COLUMNS)


def test_a_short_replay_accounts_for_every_attempt(tmp_path):
    workload = Workload([stream(4.0, lambda random: 10.0, (60,), workers=2, tenants=["a", "b"])], workers=2)
    tasks = draw_tasks(workload.streams, 40, seed=0)
    contenders = {name: CONTENDERS[name] for name in ("uvicorn", "haproxy-short", "haproxy-fair", "tidegate")}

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
    assert "| workload | uvicorn limit | HAProxy short | HAProxy fair | tidegate |" in markdown(twice)


def test_the_summary_names_the_best_peers_and_the_missed_targets():
    def row(changed):
        by_name = dict.fromkeys(PEERS_AND_GATE, Figures(900, 0.2, 0.04, 15)) | changed
        return {
            name: Result(each, {}, 0, None, (0, 0), 16, Lag(0, 0, 0), Lag(0, 0, 0)) for name, each in by_name.items()
        }

    usual = {"tidegate": Figures(980, 0.2, 0.032, 4), "envoy": Figures(800, 0.4, 0.05, 2)}
    workloads = {name: row(usual) for name in STANDARD}
    workloads["storm"] = row({**usual, "haproxy-fair-short": Figures(1020, 0.2, 0.04, 15)})
    workloads["trace-code"] = row({"tidegate": Figures(990, 0.9, 0.9, 90)})

    summary = markdown(Results([0], 100, {name: CONTENDERS[name].label for name in PEERS_AND_GATE}, workloads))

    assert "| Time to a no | Envoy | 2.0 s | 4.0 s |" in summary
    assert "| Missed, mean of the seven | at most 100% of HAProxy fair | 100% | met |" in summary
    assert "| Waste, mean of the seven | at most 75% of HAProxy fair | 80% | **missed** |" in summary
    assert (
        "| On time, `storm` | at least 97% of the best tuning (HAProxy fair-short) | 96.08% | **missed** |" in summary
    )
    assert "| On time, `trace-code` |" in summary
    assert summary.count("**missed**") == 2


def one_attempt(at, work=1.0, tenant=None, class_name="interactive"):
    return Task(at, work, 600, tenant, Stream([], None, class_name=class_name, attempts=1))


def test_the_fair_model_caps_a_flow_with_its_runs_counted_and_serves_a_light_flow_first():
    noisy = [one_attempt(0, work=1 + n / 100, tenant="noisy") for n in range(50)]
    late = [one_attempt(0.5, class_name="background"), one_attempt(0.5, tenant="quiet"), one_attempt(9, tenant="noisy")]

    *flood, background, quiet, after = ProxySimulation(Workload([]), TUNINGS["fair"]).play(noisy + late)

    assert [each.on_time for each in flood] == [True] * 48 + [False] * 2
    assert background.reason == "queue_full"
    assert quiet.started == 1
    assert after.on_time


@pytest.mark.parametrize(
    ("started", "work", "speed", "expected"),
    [(0, 50, 0.1, 50), (90, 15, 0.1, 60), (150, 20, 0.1, 65), (90, 30, 0.1, 120), (200, 5, 0.1, 5), (150, 1, 0, 51)],
)
def test_a_run_is_slow_only_while_the_stall_lasts(started, work, speed, expected):
    assert Workload([], stall=(100, 200), stall_speed=speed).run_time(work, started) == pytest.approx(expected)


@pytest.fixture
def traces(tmp_path):
    rows = [f"2023-11-16 18:{n // 60:02}:{n % 60:02}.5000000,{100 * (n % 7)},{n % 50}" for n in range(201)]
    for name in (CODE_FILE, CONVERSATION_FILE):
        (tmp_path / name).write_text("\n".join([HEADER, *rows]))
    return tmp_path


def test_a_trace_gives_times_from_its_first_request_and_work_from_tokens(tmp_path):
    path = tmp_path / CODE_FILE
    path.write_text(f"{HEADER}\r\n2023-11-16 19:00:01.2500000,0,120\r\n2023-11-16 18:59:59.7500000,5000,40\r\n")
    assert read_rows(path) == [pytest.approx((0, 2.3)), pytest.approx((1.5, 3.3))]


def test_a_trace_is_thinned_by_the_seed_and_scaled_to_its_load(traces):
    workload = trace_workloads(traces)["trace-both"]
    tasks = workload.tasks(0)
    assert tasks == workload.tasks(0) != workload.tasks(1)
    assert [task.at for task in tasks] == sorted(task.at for task in tasks)
    for route, mean_load, share_kept, deadline in [("code", 0.3, 0.6, 30), ("conversation", 1.2, 0.12, 120)]:
        on_route = [task for task in tasks if task.stream.route == route]
        assert sum(task.work for task in on_route) == pytest.approx(mean_load * workload.workers * 200)
        assert len(on_route) / 201 == pytest.approx(share_kept, abs=0.1)
        assert {task.deadline for task in on_route} == {deadline}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [("a,b\n1,2", "needs the columns"), (HEADER, "at least two"), (f"{HEADER}\n2023-11-16 18:00:00,5", "line 2")],
)
def test_a_malformed_trace_is_named(traces, text, complaint):
    (traces / CODE_FILE).write_text(text)
    with pytest.raises(TraceError, match=f"{CODE_FILE}.*{complaint}"):
        trace_workloads(traces)


def test_the_command_plays_a_trace_and_names_a_missing_file(traces, capsys):
    simulated.main(["1", "trace-code", "--traces", str(traces)])
    assert "| trace-code |" in capsys.readouterr().out

    (traces / CONVERSATION_FILE).unlink()
    with pytest.raises(SystemExit):
        simulated.main(["--traces", str(traces)])
    assert f"cannot read {traces / CONVERSATION_FILE}" in capsys.readouterr().err
