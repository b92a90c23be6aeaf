"""Ten times capacity leaves nothing behind. The long form: SOAK_REQUESTS=1000000 pytest tests/soak -rP"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from .flood import CONCURRENCY, SAMPLES

REQUESTS = int(os.environ.get("SOAK_REQUESTS", 12_000))


def growth(samples, figure):
    """From the second quarter to the last. The least of each, as the requests in progress come and go."""
    values, quarter = [sample[figure] for sample in samples], SAMPLES // 4
    return min(values[-quarter:]) - min(values[quarter : 2 * quarter])


@pytest.mark.timeout(120 + REQUESTS / 500)
@pytest.mark.parametrize(
    ("store", "mode"), [("memory://", "enforce"), ("host://soak", "enforce"), ("memory://", "observe")]
)
def test_a_flood_leaks_no_slot_and_no_memory(store, mode):
    result = subprocess.run(
        [sys.executable, "-m", "tests.soak.flood", str(REQUESTS), store, mode],
        cwd=Path(__file__).parents[2],
        # Otherwise glibc maps 64 MB for each new thread, and the cap would count threads.
        env={**os.environ, "MALLOC_ARENA_MAX": "1"},
        text=True,
        capture_output=True,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    print(result.stdout)
    seen = json.loads(result.stdout)
    shed = sum(seen["shed"].values())

    assert (seen["unplanned"], seen["left over"], seen["fresh"]) == ([], 0, CONCURRENCY)
    assert seen["admitted"] + shed == seen["offered"]
    assert seen["through wsgi"] > 0
    if mode == "enforce":
        assert seen["most inside"] <= CONCURRENCY
        assert seen["reported"] == shed > REQUESTS / 2
        assert seen["shed"].keys() >= {"abandoned", "expired"}
    else:
        assert shed == 0 < seen["would shed"]

    # One object kept for each request would be REQUESTS / 2 blocks.
    assert growth(seen["samples"], "blocks") < 5000
    assert growth(seen["samples"], "resident") < 4 * 2**20
    assert growth(seen["samples"], "series") == 0
