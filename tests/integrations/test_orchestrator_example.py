"""The orchestrator example, by the command in its docstring."""

import re
import subprocess
import sys

from tests.support.servers import ROOT


def test_a_deadline_shrinks_from_caller_to_model_and_the_answers_come_in_time():
    ran = subprocess.run(
        [sys.executable, "examples/orchestrator"], cwd=ROOT, capture_output=True, text=True, timeout=100
    )
    assert ran.returncode == 0, ran.stderr

    def milliseconds(after):
        return [int(each) for each in re.findall(rf"{after} (\d+) ms", ran.stdout)]

    [orchestrator], [took] = milliseconds("orchestrator had"), milliseconds("answered after")
    for runner, model in zip(milliseconds("runner had"), milliseconds("model with"), strict=True):
        assert 3000 >= orchestrator > runner > model > 0
    assert took < 3000
    assert "whole: tides: 2 of 2 pages" in ran.stdout
    assert re.findall(r"partial: (\w+): [1-4] of 20 pages, by the small model", ran.stdout) == ["currents", "storms"]
