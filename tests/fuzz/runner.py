"""Runs a fuzzer's cases in child processes, under caps on memory and time, and groups the faults by kind.

A subject is a module with `case(random, scratch)`. A case passes if it returns (a result) or raises `lanec.Error`
(a refusal). Its seed alone decides its input. `scratch` is an empty folder of its own.
"""

import math
import multiprocessing
import os
import resource
import signal
import tempfile
import time
import traceback
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from lanec.base.errors import Error

ROOT = Path(__file__).parents[2]
RESULT, REFUSAL, FAULT = "results", "refusals", "faults"
WAITING_FACTOR = 30  # A case that only waits uses no CPU. It gets this many times its cap, by the clock.


class OutOfTime(BaseException):
    """Not an `Exception`, so that no handler in the product can swallow it."""


@dataclass
class Tally:
    outcomes: Counter = field(default_factory=Counter)
    faults: dict = field(default_factory=dict)  # kind -> seeds
    cpu_seconds: float = 0.0

    def __str__(self):
        kinds = [f"{len(seeds):5} × {kind}: seeds {seeds[:5]}" for kind, seeds in self.faults.items()]
        counts = ", ".join(f"{self.outcomes[outcome]} {outcome}" for outcome in (RESULT, REFUSAL, FAULT))
        return "\n".join(
            [*kinds, f"{self.outcomes.total()} cases in {self.cpu_seconds / 60:.2f} CPU minutes: {counts}"]
        )


def attempt(case, seed, folder=None):
    """Runs one case in this process. A fault is raised, with its seed."""
    with tempfile.TemporaryDirectory(prefix="lanec-fuzz-", dir=folder) as scratch:
        try:
            case(Random(seed), Path(scratch))
        except Error as error:
            assert str(error), "a refusal without a message"
            return REFUSAL
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
    return RESULT


def replay(case, seeds):
    """The short run for a test: in this process, without caps. Gives the counts of `RESULT` and `REFUSAL`."""
    return Counter(attempt(case, seed) for seed in seeds)


def kind_of(error):
    """The type of a fault, and the innermost line of this project that it passed."""
    files = (str(ROOT / ".venv"), __file__)
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename.startswith(str(ROOT))]
    frames = [f for f in frames if not f.filename.startswith(files)]
    place = f" at {Path(frames[-1].filename).relative_to(ROOT)}:{frames[-1].lineno}" if frames else ""
    return type(error).__name__ + place


def cpu_seconds():
    """Of this process and of the children that it has waited for, such as a C compiler."""
    return sum(os.times()[:4])


def work(case, pipe, folder, seconds, memory):
    """The child: answers each seed with the outcome, the fault's kind and text, and the CPU time taken."""

    def out_of_time(*_):
        raise OutOfTime(f"over {seconds} CPU seconds")

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    signal.signal(signal.SIGPROF, out_of_time)
    while True:
        seed, start = pipe.recv(), cpu_seconds()
        # Native code never reaches the handler above, so the kernel ends it a little later.
        last = math.ceil(time.process_time() + 2 * seconds)
        resource.setrlimit(resource.RLIMIT_CPU, (last, resource.getrlimit(resource.RLIMIT_CPU)[1]))
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            answer = attempt(case, seed, folder), "", ""
        except BaseException as error:
            answer = FAULT, kind_of(error), "".join(traceback.format_exception(error, limit=-6))
        signal.setitimer(signal.ITIMER_PROF, 0)
        pipe.send((*answer, cpu_seconds() - start))


class Worker:
    """A child process that runs cases."""

    def __init__(self, case, folder, seconds, memory):
        self.seconds, self.taken = seconds, 0.0
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(
            target=work, args=(case, theirs, folder, seconds, memory)
        )
        self.process.start()
        theirs.close()

    def run(self, seed):
        self.pipe.send(seed)
        if not self.pipe.poll(WAITING_FACTOR * self.seconds):
            return FAULT, "hang", "", 0.0
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            code = self.process.exitcode
            cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
            return FAULT, f"crash ({cause})", "", 2.0 * self.seconds if cause == "SIGXCPU" else 0.0

    def close(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


def fuzz(case, seeds, minutes=math.inf, seconds=10.0, memory=2 << 30):
    """Tries `seeds` for `minutes` of CPU time, a case in `seconds` and `memory` bytes. Prints new kinds of fault."""
    tally = Tally()
    with tempfile.TemporaryDirectory(prefix="lanec-fuzz-") as folder:
        worker = Worker(case, folder, seconds, memory)
        try:
            for seed in seeds:
                outcome, kind, text, taken = worker.run(seed)
                tally.outcomes[outcome] += 1
                tally.cpu_seconds += taken
                if outcome == FAULT:
                    if kind not in tally.faults:
                        print(f"--- {kind}; --replay {seed}\n{text[-3000:]}", flush=True)
                    tally.faults.setdefault(kind, []).append(seed)
                worker.taken += taken
                # A fault may leave any state behind. With age, the kernel's count of CPU time drifts from ours.
                if outcome == FAULT or worker.taken > 3 * seconds:
                    worker.close()
                    worker = Worker(case, folder, seconds, memory)
                if tally.cpu_seconds >= 60 * minutes:
                    break
        except KeyboardInterrupt:
            print("interrupted")
        finally:
            worker.close()
    return tally
