"""A long run of one fuzzer: `python -m tests.fuzz SUBJECT --minutes N --seed S`."""

import argparse
import importlib
import itertools
import signal
import sys

from tests.fuzz.runner import ROOT, attempt, fuzz

CASES_A_RUN = 10**9


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("subject", help="a module of tests/fuzz that has `case(random, scratch)`")
    parser.add_argument("--minutes", type=float, default=1, help="CPU minutes in all")
    parser.add_argument("--seed", type=int, default=0, help="runs with different seeds share no case")
    parser.add_argument("--seconds", type=float, default=10, help="the cap on a case's CPU time")
    parser.add_argument("--memory", type=float, default=2, help="the cap on the child's memory, in GiB")
    parser.add_argument("--replay", type=int, metavar="SEED", help="run the one case that a fault named, without caps")
    options = parser.parse_args()

    sys.stdout.reconfigure(errors="backslashreplace")
    sys.path.insert(0, str(ROOT / "tests" / "support"))
    case = importlib.import_module(f"tests.fuzz.{options.subject}").case
    if options.replay is not None:
        print(f"passed, as one of the {attempt(case, options.replay)}")
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A run that is stopped still gives its counts.
    seeds = itertools.count(options.seed * CASES_A_RUN)
    tally = fuzz(case, seeds, options.minutes, options.seconds, int(options.memory * 2**30))
    print(tally)
    return 1 if tally.faults else 0


if __name__ == "__main__":
    sys.exit(main())
