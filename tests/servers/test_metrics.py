"""The scrape, after requests have ended in every way."""

import subprocess
from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from tests.support.programs import require

from .probe import MAIN, WATCHFUL, on


def scrape_after_mixed_traffic(probe):
    probe.install(max_waiting=1, routes=["/run", "/other", "/raise"], name="mixed")
    holder = probe.hold()
    assert probe.send(headers={"X-Deadline-Ms": 0}).status == 408
    probe.queue().hang_up()
    probe.until_gauges(waiting=0)
    waiter = probe.queue()
    assert probe.send().status == 429
    assert probe.send("/runs").status == 200
    assert probe.send("/health").status == 200
    probe.release()
    assert (holder.status, waiter.status) == (200, 200)
    assert probe.send("/raise", error="overloaded").status == 429
    probe.until_gauges(running=0)
    return probe.send("/metrics").body.decode()


@on(*WATCHFUL)
def test_every_request_is_counted_exactly_once(probe):
    totals = Counter()
    for family in text_string_to_metric_families(scrape_after_mixed_traffic(probe)):
        for sample in family.samples:
            if sample.labels.get("gate") == "mixed":
                totals[sample.name] += sample.value
                totals[sample.labels.get("reason")] += sample.value
    assert totals["tidegate_admitted_total"] == 3
    assert totals["tidegate_wait_seconds_count"] == totals["tidegate_service_seconds_count"] == 3
    assert totals["tidegate_shed_total"] == 3
    assert totals["expired"] == totals["abandoned"] == totals["queue_full"] == 1
    assert totals["tidegate_unmatched_total"] == 1


@on(*MAIN)
def test_promtool_accepts_the_scrape(probe):
    scrape = scrape_after_mixed_traffic(probe)
    result = subprocess.run([require("promtool"), "check", "metrics"], input=scrape, text=True, capture_output=True)
    assert "tidegate_wait_seconds_bucket" in scrape
    assert result.returncode == 0, result.stdout + result.stderr
