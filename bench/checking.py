"""What it costs to check a draft: a forward pass of a few rows, each with its logits, against a pass of one."""

import time
from statistics import median

import lanec
from lanec.tools.workload import random_tokens

from . import peer
from .common import Record, chosen, options, ratios, save_result
from .rows import RACED
from .tables import Results, method, spread, table

DEFAULT = ["qwen3_4b-q4_k_m", "smollm2-16bit", "granite-q4_k_m"]
COUNTS = (2, 3, 4, 8, 16)
DEPTH = 64


def costs(lane: lanec.Lane, trials: int) -> Record:
    start, seconds = lane.sequence(), {count: list[float]() for count in (1, *COUNTS)}
    start.prefill(random_tokens(lane, DEPTH))
    for trial in range(trials + 1):
        for count, times in seconds.items():
            tokens = random_tokens(lane, count, seed=trial)
            began = time.perf_counter()
            start.prefill(tokens, all_logits=True)
            times.append(time.perf_counter() - began)
            start.rollback(DEPTH)
    record = {str(count): ratios(seconds[count][1:], seconds[1][1:]) for count in COUNTS}
    return {**record, "trials": trials, "seconds": median(seconds[1])}


def checking_table(results: Results) -> str:
    records = results.get("checking", {})
    rows = [
        [RACED[name].title, f"{r['seconds'] * 1e3:.1f}", *(spread(r[str(count)]) for count in COUNTS)]
        for name, r in records.items()
    ]
    header = ["Model", "One row, ms", *(f"{count} rows" for count in COUNTS)]
    return table(header, rows, f"Time, over that of one row. {method(list(records.values()))}")


def main() -> None:
    parser = options(__doc__, trials=9)
    parser.add_argument("rows", nargs="*", help=f"default: {' '.join(DEFAULT)}")
    arguments = parser.parse_args()
    for name in chosen(parser, arguments.rows or DEFAULT, list(RACED)):
        with lanec.compile(
            weights=peer.model_file(RACED[name].files[0]), target="cpu", threads=arguments.threads
        ) as lane:
            record = costs(lane, arguments.trials)
        print(
            f"{RACED[name].title}:", ", ".join(f"{n} rows {record[str(n)]['ratio']:.2f}x" for n in COUNTS), flush=True
        )
        save_result("checking", name, record, arguments.threads)


if __name__ == "__main__":
    main()
