"""`python -m tests.benchmarks.sweep`: a table of what the gate costs each family of generated services."""

from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

from .compare import HARMED_BELOW, compare, summarise
from .queues import Gated, Semaphore
from .services import FAMILIES


def more_patient_semaphore(service):
    """It differs from the plain one by luck alone, and so shows how much of any harm is luck."""
    return Semaphore(replace(service, max_wait=service.max_wait * 1.02))


def row(name, comparisons):
    figures = summarise(comparisons)
    shares = " | ".join(f"{share:.1%}" for share in (figures.harmed, figures.worst, figures.mean))
    return f"| {name} | {figures.services} | {shares} | {figures.sooner:.2f} times |"


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--services", type=int, default=200, help="of each family")
    parser.add_argument("--first-seed", type=int, default=10_000)
    parser.add_argument("--worst", type=int, default=0, help="describe this many of the worst services")
    parser.add_argument("--luck", action="store_true", help="play a semaphore that waits 2%% longer, not the gate")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.services)
    rival = more_patient_semaphore if options.luck else Gated

    print(f"| family | services | below {HARMED_BELOW:.0%} of the semaphore | worst | mean | refusals come sooner by |")
    print("|---|---|---|---|---|---|")
    everything = []
    with ProcessPoolExecutor() as processes:
        for family in options.families:
            comparisons = list(processes.map(partial(compare, family, rival=rival), seeds))
            print(row(family, comparisons), flush=True)
            everything += comparisons
    print(row("all", everything))
    for each in sorted(everything, key=lambda each: each.share)[: options.worst]:
        print(f"{each.share:.1%} of {each.semaphore.answers} answers, {each.service.seed}: {each.service}")


if __name__ == "__main__":
    main()
