"""The signal handler, in processes that are no servers."""

import signal
import subprocess
import sys

from tests.support.servers import PATIENCE

START = """
import os, signal, threading, time
from tidegate import Gate

def terminate():
    os.kill(os.getpid(), signal.SIGTERM)

gate = Gate(1)
"""


def run(script):
    done = subprocess.run([sys.executable, "-uc", START + script], capture_output=True, text=True, timeout=PATIENCE)
    assert not done.stderr
    return done.returncode, done.stdout.strip()


def test_the_process_ends_after_the_runs_of_all_its_gates_though_it_is_signalled_twice():
    script = """
busy = Gate(1, name="busy")
gate.drain_on_sigterm()
busy.drain_on_sigterm()
with busy.slot():
    terminate()
    while not busy.draining:
        time.sleep(0.01)
    terminate()
    time.sleep(1)  # longer than an idle process would stay
    print("finished")
threading.Event().wait()
"""
    assert run(script) == (-signal.SIGTERM, "finished")


def test_an_earlier_handler_runs_though_the_main_thread_waits_for_a_lock():
    script = """
signal.signal(signal.SIGTERM, lambda *_: (print("handled"), os._exit(0)))
gate.drain_on_sigterm()
threading.Timer(0.2, terminate).start()
threading.Event().wait()
"""
    assert run(script) == (0, "handled")


def test_an_ignored_signal_stays_ignored():
    script = """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
gate.drain_on_sigterm()
print(signal.getsignal(signal.SIGTERM).name)
"""
    assert run(script) == (0, "SIG_IGN")
