"""Races bf16 weights packed in 12 bits against plain ones, and checks that their logits have the same bits."""

import sys
import time
from statistics import median

import numpy as np

import lanec
from lanec.lanes.lane import Lane

from .common import PREFILL, Record, chosen, options, ratios, save_result
from .rows import CHECKPOINTS
from .tables import Results, method, spread, table

CASES = {"decode": (1, 16), "3 rows": (3, 4), "8 rows": (8, 2), "prefill": (PREFILL, 1)}  # rows, and calls of them
TITLES = {"smollm2": "SmolLM2-135M", "granite": "Granite 1B-A400M"}


def run(lane: Lane, rows: int, calls: int) -> tuple[float, bytes]:
    """Tokens a second, and the logits: each row's, as checking drafts needs, but only the last of a prompt."""
    tokens = np.random.default_rng(0).integers(0, 40000, (calls, rows))
    with lane.sequence() as sequence:
        began = time.perf_counter()
        logits = [sequence.decode(x[0]) if rows == 1 else sequence.prefill(x, rows < PREFILL) for x in tokens]
        return tokens.size / (time.perf_counter() - began), np.array(logits).tobytes()


def compare(lanes: list[Lane], rows: int, calls: int, trials: int) -> Record:
    speeds, seen = {lane: list[float]() for lane in lanes}, set()
    for trial in range(trials):
        for lane in lanes[:: (1, -1)[trial % 2]]:
            speed, logits = run(lane, rows, calls)
            speeds[lane].append(speed)
            seen.add(logits)
    if len(seen) > 1:
        sys.exit("error: packing changed the logits")
    packed, plain = speeds.values()
    return {"packed": median(packed), "plain": median(plain), **ratios(packed, plain)}


def twelve_bits_table(results: Results) -> str:
    records = results.get("twelve_bits", {})
    rows = [
        [TITLES[name], case, "{packed:.1f} / {plain:.1f}".format(**r[case]), spread(r[case])]
        for name, r in records.items()
        for case in CASES
    ]
    sizes = ("{} takes {:,.0f} MB in place of {:,.0f}.".format(TITLES[name], *r["mb"]) for name, r in records.items())
    header = ["Model", "Phase", "Tokens a second, 12 / 16 bits", "Ratio (range)"]
    return table(header, rows, " ".join([method(list(records.values())), *sizes]))


def main() -> None:
    parser = options(__doc__, trials=7)
    parser.add_argument("models", nargs="*", help=f"default: {' '.join(TITLES)}")
    arguments = parser.parse_args()
    for name in chosen(parser, arguments.models, list(TITLES)):
        lanes = [
            lanec.compile(weights=CHECKPOINTS[name], target="cpu", threads=arguments.threads, without=off)
            for off in ((), ("twelve_bits",))
        ]
        for lane in lanes:
            run(lane, 64, 1)  # maps the weights
        record: Record = {"mb": [lane.backend.weight_bytes / 1e6 for lane in lanes], "trials": arguments.trials}
        for case, (rows, calls) in CASES.items():
            record[case] = compare(lanes, rows, calls, arguments.trials)
            summary = "{ratio:.2f}x ({lowest:.2f} to {highest:.2f}), {packed:.1f} against {plain:.1f} tokens a second"
            print(f"{name}, {case}: {summary.format(**record[case])}", flush=True)
        save_result("twelve_bits", name, record, arguments.threads)


if __name__ == "__main__":
    main()
