"""What `lanec run` keeps of the decoding speed of `lanec bench`, once it also samples, spells and prints each token.

The two commands' own loops alternate in one process: whole runs differ by more than they do. Drafts are off.
"""

import tempfile
import time
from contextlib import redirect_stdout
from statistics import median, quantiles
from typing import Any

import lanec
from lanec.cli.output import stream
from lanec.tools.bench import bench

from . import peer
from .common import Record, chosen, options, save_result
from .rows import ROWS, each_runnable
from .tables import Results, method, spread, table

PROMPT, TOKENS = "Why is the sky blue?", 24
SAMPLINGS: dict[str, dict[str, Any]] = {"greedy": {}, "sampled": {"temperature": 0.8, "top_p": 0.95, "seed": 0}}


def run_speed(lane: lanec.Lane, sampling: str) -> float:
    """The text goes to a file: the reader of a pipe would take a core from the threads."""
    generation = lane.generate(PROMPT, TOKENS + 1, raw=True, ignore_end=True, speculate=None, **SAMPLINGS[sampling])
    with tempfile.TemporaryFile("w") as text, redirect_stdout(text):
        began = time.perf_counter()
        stream(generation)
        return TOKENS / (time.perf_counter() - began - generation.prefill_seconds)


def measure(lane: lanec.Lane, trials: int) -> Record:
    bare, shares = [], {name: list[float]() for name in SAMPLINGS}
    for _ in range(trials):
        bare.append(bench(lane, prefill=0, decode=TOKENS, depth=len(lane.encode(PROMPT, raw=True)), repeat=1)["decode"])
        for name in SAMPLINGS:
            shares[name].append(run_speed(lane, name) / bare[-1])
    quartiles = {
        name: dict(zip(("lowest", "ratio", "highest"), quantiles(x), strict=True)) for name, x in shares.items()
    }
    return {"trials": trials, "bench": median(bare), **quartiles}


def generation_table(results: Results) -> str:
    records = results.get("generation", {})
    rows = [[ROWS[row].title, *(spread(r[x]) for x in SAMPLINGS)] for row, r in records.items()]
    header = ["Model", "`lanec run` (quartiles)", "With temperature and top-p"]
    return table(header, rows, method(list(records.values())))


def main() -> None:
    parser = options(__doc__, trials=40)
    parser.add_argument("rows", nargs="*", default=["smollm2-16bit", "smollm2-q4_0"], help="default: %(default)s")
    arguments = parser.parse_args()
    for row in each_runnable(chosen(parser, arguments.rows, list(ROWS))):
        lane = lanec.compile(weights=peer.model_file(ROWS[row].files[0]), target="cpu", threads=arguments.threads)
        record = measure(lane, max(2, arguments.trials))
        print(row, record, flush=True)
        save_result("generation", row, record, arguments.threads)


if __name__ == "__main__":
    main()
