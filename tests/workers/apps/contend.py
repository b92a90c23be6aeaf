"""Forks workers that each take the gate's slot again and again: `contend WORKERS ROUNDS`."""

import os
import sys
import time
import traceback

from .setup import make_gate, note


def work(gate, rounds, starting_gun):
    gate.snapshot()
    os.read(starting_gun, 1)
    for number in range(rounds):
        with gate.slot():
            note("start", number)
            time.sleep(0.0005)
            note("end", number)


if __name__ == "__main__":
    workers, rounds = map(int, sys.argv[1:])
    gate = make_gate()
    starting_gun, trigger = os.pipe()
    for _ in range(workers):
        if os.fork() == 0:
            os.close(trigger)
            try:
                work(gate, rounds, starting_gun)
            except BaseException:
                traceback.print_exc()
            sys.exit()
    os.close(trigger)
    for _ in range(workers):
        os.wait()
