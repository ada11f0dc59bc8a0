"""Decoding beside a process that keeps a core busy: the default threads against one. Run it on an idle machine.

The rival is a loop that touches no memory, or a second lanec that decodes with the same threads.
"""

import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.synchronize import Event
from statistics import median

import lanec

from .common import Record, options, ratios, save_result
from .tables import Results, method, spread, table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SECONDS = 1.0  # of each side of a trial
CONTEXT = 64


def decode(lane: lanec.Lane, seconds: float) -> tuple[float, bytes]:
    """Tokens a second, and the logits of the second token."""
    count, began, logits = 0, time.perf_counter(), b""
    while count < 2 or time.perf_counter() - began < seconds:
        if count % CONTEXT == 0:
            sequence = lane.sequence()
        last = sequence.decode(count % CONTEXT)
        logits, count = last.tobytes() if count == 1 else logits, count + 1
    return count / (time.perf_counter() - began), logits


def spin(ready: Event, threads: int) -> None:
    ready.set()
    while parent_lives():
        sum(range(1_000_000))


def second_lanec(ready: Event, threads: int) -> None:
    lane = lanec.compile(weights=MODEL, target="cpu", threads=threads)
    decode(lane, 0)
    ready.set()
    while parent_lives():
        decode(lane, SECONDS)


def parent_lives() -> bool:
    parent = multiprocessing.parent_process()
    return parent is not None and parent.is_alive()


Rival = Callable[[Event, int], None]
RIVALS: dict[str, Rival | None] = {"nothing": None, "a busy loop": spin, "a second lanec": second_lanec}


@contextmanager
def beside(rival: Rival | None, threads: int) -> Iterator[None]:
    if rival is None:
        yield
        return
    spawn = multiprocessing.get_context("spawn")
    ready = spawn.Event()
    process = spawn.Process(target=rival, args=(ready, threads))
    process.start()
    try:
        if not ready.wait(120):
            sys.exit("error: the rival process did not start")
        yield
    finally:
        process.kill()
        process.join()


def compare(many: lanec.Lane, one: lanec.Lane, trials: int) -> Record:
    runs = [(decode(many, SECONDS), decode(one, SECONDS)) for _ in range(trials)]
    if len({logits for pair in runs for _, logits in pair}) > 1:
        sys.exit("error: the threads changed the logits")
    ours, single = ([rate for rate, _ in side] for side in zip(*runs, strict=True))
    return {"all": median(ours), "one": median(single), **ratios(ours, single), "trials": trials}


def busy_table(results: Results) -> str:
    records = results.get("busy", {})
    rows = [[name.capitalize(), f"{r['all']:.1f}", f"{r['one']:.1f}", spread(r)] for name, r in records.items()]
    header = ["Beside", "All threads", "One thread", "Ratio (range)"]
    return table(header, rows, f"Tokens a second, decoding SmolLM2 in `bf16`. {method(list(records.values()))}")


def main() -> None:
    arguments = options(__doc__, trials=7).parse_args()
    many, one = (lanec.compile(weights=MODEL, target="cpu", threads=n) for n in (arguments.threads, 1))
    decode(many, 0), decode(one, 0)
    for name, rival in RIVALS.items():
        with beside(rival, arguments.threads):
            record = compare(many, one, arguments.trials)
        print(f"Beside {name}: {record['all']:.1f} against {record['one']:.1f}, {spread(record)}", flush=True)
        save_result("busy", name, record, arguments.threads)


if __name__ == "__main__":
    main()
