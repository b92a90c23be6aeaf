"""`tidegate plan`: its figures against queueing theory, its search, and what people type."""

import re
import socket
import subprocess
import sys
from argparse import ArgumentTypeError
from math import exp, factorial, inf

import pytest

from tidegate import RequestClass
from tidegate._config.settings import Settings
from tidegate._simulation import sample as sampling
from tidegate._simulation.sample import Behaviour, Load, Sample
from tidegate._simulation.simulator import GateSimulation
from tidegate._simulation.sizing import Target, size
from tidegate._simulation.traffic import Stream, Task
from tidegate._simulation.trial import play
from tidegate.cli import main
from tidegate.cli.plan import plot, values

APP = """
from tidegate import Gate, RequestClass
app = object()
one = Gate(4, deadline=180)
two = Gate(4, enforce=False, classes=[RequestClass("Chat", reserved=2, rate="5/minute"), RequestClass("batch")])
capped = Gate(9, classes=[RequestClass("only", concurrency=2)])
"""
TRAFFIC = "--rate 30/min --median 12s --p95 60s"


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr(sampling, "_AMPLE_REQUESTS", 2000)


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    """Runs the command beside some apps, and gives its status and its output with the spaces evened out."""
    (tmp_path / "shop").mkdir()
    files = {
        "planned.py": APP,
        "shop/__init__.py": "SLOTS = 7",
        "shop/web.py": "from tidegate import Gate\nfrom . import SLOTS\ngate = Gate(SLOTS)",
        "needy.py": "\nimport not_installed_anywhere",
        "quitter.py": "raise SystemExit('set API_KEY')",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(arguments):
        try:
            status = main(["plan", *arguments.split()])
        except SystemExit as stopped:
            status = stopped.code
        return status, " ".join("".join(capsys.readouterr()).split())

    yield run
    for name in ("planned", "shop", "shop.web"):
        sys.modules.pop(name, None)


def sample_of(settings, *loads, **behaviour):
    return Sample(settings.checked()[1], loads, Behaviour(**behaviour), 0.99, seed=0)


@pytest.mark.parametrize("scale", [0.001, 1, 3000])
def test_without_a_queue_the_share_shed_is_erlangs(scale, monkeypatch):
    monkeypatch.undo()
    load = Load("default", 0.5 / scale, 12 * scale, 40 * scale)
    demand = load.rate * load.median * exp(load.sigma**2 / 2)
    blocked = demand**8 / factorial(8) / sum(demand**n / factorial(n) for n in range(9))
    trial = play(sample_of(Settings(8, max_wait=0), load), 8)
    result = trial.classes["default"]
    assert result.shed["queue_full"] / result.requests == pytest.approx(blocked, abs=0.015)
    assert trial.utilisation == pytest.approx(demand * (1 - blocked) / 8, abs=0.015)


@pytest.mark.parametrize("configured", [1, 11, 500])
@pytest.mark.parametrize("target", [Target(), Target(0.8), Target(0.9, p95_wait=1)])
def test_the_concurrency_found_meets_the_target_and_one_less_does_not(configured, target):
    sample = sample_of(Settings(configured), Load("default", 0.5, 12, 60))

    def meets(concurrency):
        result = play(sample, concurrency).classes["default"]
        return result.served / result.requests >= target.served and result.p95_wait <= target.p95_wait

    least = size(sample, target, play(sample, configured)).trial.concurrency
    assert meets(least)
    assert not meets(least - 1)


def test_a_queue_that_fills_slowly_is_not_taken_for_capacity():
    sample = sample_of(Settings(95), Load("default", 1000, 0.1, 0.1))
    slightly_short = play(sample, 95)
    result = slightly_short.classes["default"]
    assert (result.served - result.queue_growth) / result.requests == pytest.approx(0.95, abs=0.01)
    assert size(sample, Target(), slightly_short).trial.concurrency >= 99


def test_a_reserve_keeps_a_low_class_served_under_a_flood():
    def served(reserved):
        classes = [RequestClass("high"), RequestClass("low", reserved=reserved)]
        sample = sample_of(Settings(6, classes=classes), Load("high", 2, 10, 20), Load("low", 0.05, 10, 20))
        low = play(sample, 6).classes["low"]
        return low.served / low.requests

    assert served(0) < 0.3 < 0.95 < served(2)


def test_a_retried_request_counts_once():
    sample = sample_of(Settings(10, max_wait=0), Load("default", 0.5, 12, 40))
    once = play(sample, 10).classes["default"]
    retried = play(sample_of(Settings(10, max_wait=0), *sample.loads, retries=2), 10).classes["default"]
    assert once.served < retried.served < retried.requests == once.requests
    assert retried.served + sum(retried.shed.values()) == retried.requests


@pytest.mark.parametrize(
    ("deadline", "stops", "cancellable", "held", "on_time"),
    [(5, True, False, 5, False), (5, False, False, 8, False), (5, False, True, 5, False), (None, True, False, 8, True)],
)
@pytest.mark.parametrize("callers_deadline", [60, inf])
def test_a_run_and_its_classes_deadline(deadline, stops, cancellable, held, on_time, callers_deadline):
    rules = Settings(1, classes=[RequestClass("default", deadline=deadline, cancellable=cancellable)]).checked()[1]
    task = Task(1.0, 8.0, callers_deadline, None, Stream([], None, attempts=3))
    [attempt] = GateSimulation(rules, stops=stops).play([task])
    assert (attempt.busy, attempt.on_time, attempt.ended) == (held, on_time, 1 + (deadline or 8))


def test_the_report_repeats_for_a_seed(plan):
    status, text = plan(f"planned:one {TRAFFIC}")
    assert status == 0
    assert re.search(r"concurrency=4 \(utilisation .* wait_too_long .* meets it is 1\d\. .* Poisson", text)
    assert plan(f"planned:one {TRAFFIC}")[1] == text
    assert plan(f"planned:one {TRAFFIC} --seed 1")[1].partition("Assumed")[0] != text.partition("Assumed")[0]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (f"planned.py:one {TRAFFIC} --caller-deadline 1m", r"No concurrency .* 5.0% of runs .* deadline of 60 s"),
        (f"planned:capped {TRAFFIC}", r"No concurrency meets it.* own concurrency=2 holds it back"),
        (f"planned:one {TRAFFIC} --no-ceiling --concurrency 20", r"concurrency=20 .* late run keeps its slot"),
        ("planned:two --class chat 1/h 1s 2s --class BATCH 0", r"is 3, and the reserves.* rate= .* enforce=False"),
        (f"shop/web.py:gate {TRAFFIC}", r"concurrency=7 .* no deadline"),
        (f"shop.web {TRAFFIC}", r"concurrency=7 "),
    ],
)
def test_the_report_explains_itself(plan, arguments, expected):
    status, text = plan(arguments)
    assert status == 0
    assert re.search(expected, text), text


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (f"nowhere:gate {TRAFFIC}", "no module 'nowhere'"),
        (f"nowhere.py:gate {TRAFFIC}", "no Python file 'nowhere.py'"),
        (f"planned:gate {TRAFFIC}", "no attribute 'gate': write planned:one or"),
        (f"planned:app {TRAFFIC}", "not a Gate"),
        (f"planned {TRAFFIC}", "has 3 gates"),
        (f"needy:gate {TRAFFIC}", "needy.py:2 with ModuleNotFoundError: No module named 'not_installed_anywhere'"),
        (f"quitter:gate {TRAFFIC}", "set API_KEY"),
        (f"planned:two {TRAFFIC}", "give --class Chat RATE MEDIAN P95 --class batch"),
        ("planned:two --class chat 1/s 1s 2s", "give --class batch"),
        ("planned:two --class chap 1/s 1s 2s", "no class 'chap': use 'Chat' or 'batch'"),
        ("planned:two --class chat 1/s 1s", "a rate, a median and a p95"),
        ("planned:two --class chat 0 --class chat 0", "twice"),
        ("planned:two --class chat 0 --class batch 0", "no traffic"),
        ("planned:two --concurrency 1", "reserved adds up to 2"),
        ("planned:one --rate 1/s --median 1s", "lacks --p95"),
        ("planned:one --rate 1/s --median 2m --p95 3s", "is below the median"),
        ("planned:one --rate 1/s --median 1ms --p95 1h", "over 100 times"),
        ("planned:one --rate 30 --median 1s --p95 2s", "has no unit"),
        ("planned:one --rate 1e6/s --median 12s --p95 60s", "too much traffic"),
        (f"planned:one {TRAFFIC} --retries -1", "give 0 to 5"),
        (f"planned:one {TRAFFIC} --plot plan.txt", ".png"),
        (f"planned:one {TRAFFIC} --plot missing/plan.png", "no directory"),
    ],
)
def test_a_mistake_is_named_before_anything_is_simulated(plan, arguments, expected):
    status, text = plan(arguments)
    assert status == 2
    assert expected in text
    assert "utilisation" not in text


@pytest.mark.parametrize(
    ("read", "spellings", "expected"),
    [
        (values.rate, ["30/min", " 30 / MIN ", "0.5/s", "1,800 per hour", "5/10s", "30 RPM", "30 req/m"], 0.5),
        (values.duration, ["90", "90s", "1.5M", "1m30s", " 1 min 30 sec", "90000ms"], 90),
        (values.share, ["99%", "99 %", "99", "0.99"], 0.99),
    ],
)
def test_spellings(read, spellings, expected):
    assert [read(each) for each in spellings] == pytest.approx([expected] * len(spellings))


@pytest.mark.parametrize("read", [values.rate, values.duration, values.share])
@pytest.mark.parametrize("text", ["", "nan", "NaN/s", "inf", "-1s", "1e999", "1e999/s", "1/0s", "1,5s", "3 weeks"])
def test_nonsense_is_refused(read, text):
    with pytest.raises(ArgumentTypeError):
        read(text)


def test_the_plot_has_the_classes_and_the_answer(plan, tmp_path):
    status, text = plan("planned:two --class chat 1/s 2s 8s --class batch 5/min 20s 1m --plot plan.svg")
    least = re.search(r"meets it is (\d+)", text)[1]
    picture = (tmp_path / "plan.svg").read_text()
    assert status == 0
    assert all(label in picture for label in ("class Chat", "class batch", f"least for the target: {least}"))


def test_a_plot_without_matplotlib_says_what_to_install(plan, monkeypatch):
    monkeypatch.setattr(plot, "find_spec", lambda name: None)
    status, text = plan(f"planned:one {TRAFFIC} --plot plan.png")
    assert status == 2
    assert "pip install matplotlib" in text


def test_the_store_stays_shut(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as store:
        url = f"redis://127.0.0.1:{store.getsockname()[1]}"
        (tmp_path / "app.py").write_text(f"from tidegate import Gate\ngate = Gate(20, store={url!r})")
        # With -P, as for the installed command, Python itself leaves the current directory off the path.
        command = [sys.executable, "-P", "-m", "tidegate", "plan", "app:gate", *TRAFFIC.split()]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        store.setblocking(False)
        with pytest.raises(BlockingIOError):
            store.accept()
