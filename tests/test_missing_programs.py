"""On a machine without the optional programs, the tests pass and say what would let the rest run."""

import os
import subprocess
import sys

from tests.support.programs import advice
from tests.support.servers import ROOT

# Hides nginx from `require`, wherever this machine keeps it.
WITHOUT_NGINX = """
import shutil, sys, pytest
which = shutil.which
shutil.which = lambda program, **options: None if program == "nginx" else which(program, **options)
sys.exit(pytest.main(["-p", "no:cacheprovider", "tests/servers/test_backlog.py", "-k", "proxys_stamp and gunicorn"]))
"""


def test_a_test_that_is_skipped_after_its_server_has_started_leaves_only_advice():
    command = [sys.executable, "-c", WITHOUT_NGINX]
    result = subprocess.run(command, cwd=ROOT, env={**os.environ, "CI": ""}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert result.stdout.splitlines()[-1] == "To run the skipped tests, install nginx: apt-get install nginx-light"


def test_the_advice_names_each_program_and_package_once():
    reasons = [f"Skipped: {each} is not installed" for each in ("promtool", "uwsgi", "prometheus", "promtool")]
    assert advice(reasons) == (
        "To run the skipped tests, install prometheus, promtool, uwsgi: apt-get install prometheus; make uwsgi"
    )
    assert advice(["Skipped: for another reason"]) is None
