"""Tests leave no files behind. In CI a skipped test fails, so that a missing program cannot switch tests off unseen."""

import os

import pytest

pytest.register_assert_rewrite("tests.support", "tests.servers", "tests.workers")

from tests.support.programs import advice  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def host_store_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIDEGATE_DIR", str(tmp_path_factory.mktemp("host-stores")))
        yield


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


def pytest_unconfigure(config):
    """This comes after pytest's own summary, so the advice is the last line."""
    if reporter := config.pluginmanager.get_plugin("terminalreporter"):
        if line := advice(str(report.longrepr) for report in reporter.stats.get("skipped", ())):
            reporter.write_line(line)


def _fail_if_skipped(report):
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("CI", "").lower() == "true":
        report.outcome = "failed"
        report.longrepr = f"CI=true allows no skips. {report.longrepr[2]}"
    return report
