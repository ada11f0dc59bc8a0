"""Races each way to use a cache, in bench/caches.step, against ordinary attention in the same model."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import lanec

from .common import PREFILL, Record, chosen, options, ratios, save_result
from .tables import Results, method, spread, table

PROGRAM = Path(__file__).with_suffix(".step")
KINDS = {
    "relu": "`where(seen, relu(s), 0) @ values`",
    "softmax": "`softmax(where(seen, s, -inf)) @ values`",
    "slice": "The same, over `keys[:pos + 1]`",
    "reduction": "A masked `max` and a masked `sum`",
    "chosen": "512 keys chosen by an indexer",
    "gates": "A `score` that reads forget gates",
    "compressed": "Written at `pos // 4`",
    "ring": "Written at `pos % 64`",
}
SHAPES = {"width": 1024, "heads": 16, "key_heads": 8, "head_dim": 128, "hidden": 3072, "layers": 4}  # Qwen3-0.6B's
SHORT, LONG, DEPTH = 1024, 131_072, 16_384
DECODES = 32


def tokens(count: int) -> list[int]:
    return [n * n % 251 for n in range(count)]


def prefill_rate(lane: lanec.Lane) -> Callable[[], float]:
    def rate() -> float:
        with lane.sequence() as sequence:
            began = time.perf_counter()
            sequence.prefill(tokens(PREFILL), all_logits=True)  # or the last layer would run for one row
            return PREFILL / (time.perf_counter() - began)

    return rate


def decode_rate(lane: lanec.Lane, depth: int) -> Callable[[], float]:
    start = lane.sequence()
    start.prefill(tokens(depth))

    def rate() -> float:
        with start.fork() as sequence:
            began = time.perf_counter()
            for token in tokens(DECODES):
                sequence.decode(token)
            return DECODES / (time.perf_counter() - began)

    return rate


def race(ours: Callable[[], float], theirs: Callable[[], float], trials: int) -> Record:
    pairs = [(ours(), theirs()) for _ in range(trials + 1)][1:]
    return ratios(*map(list, zip(*pairs, strict=True)))


def compare(kind: str, trials: int, threads: int, quant: str, deep: bool) -> Record:
    with ExitStack() as stack:
        short, long, dense = (
            stack.enter_context(
                lanec.compile(
                    PROGRAM,
                    weights="random",
                    config=SHAPES | {"kind": each},
                    target="cpu",
                    context=size,
                    threads=threads,
                    quant=quant,
                )
            )
            for each, size in ((kind, SHORT), (kind, LONG), ("dense", LONG))
        )
        record: Record = {"trials": trials, "quant": quant}
        record["context"] = race(decode_rate(long, 64), decode_rate(short, 64), trials)
        record["prefill"] = race(prefill_rate(long), prefill_rate(dense), trials)
        if deep:
            record["depth"] = race(decode_rate(long, DEPTH), decode_rate(dense, DEPTH), trials)
    return record


def caches_table(results: Results) -> str:
    records = results.get("caches", {})
    columns = ("context", "prefill", "depth")
    rows = [[KINDS[kind], *(spread(x[key]) if key in x else "" for key in columns)] for kind, x in records.items()]
    header = ["Cache", f"Decode at 64: context {LONG:,} over {SHORT:,}", "Prefill", f"Decode at {DEPTH:,}"]
    note = (
        f"Ratios of speeds. The last two are over ordinary attention, and prefill is {PREFILL} tokens. The model has "
        f"four layers of Qwen3-0.6B's shapes, with random Q8_0 weights. {method(list(records.values()))}"
    )
    return table(header, rows, note)


def main() -> None:
    parser = options(__doc__, trials=7)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(KINDS)}")
    parser.add_argument("--deep", nargs="*", default=["chosen"], help=f"those to decode at {DEPTH:,} too")
    arguments = parser.parse_args()
    for kind in chosen(parser, arguments.names, list(KINDS)):
        record = compare(kind, arguments.trials, arguments.threads, "q8_0", kind in arguments.deep)
        print(kind, *(f"{key} {x['ratio']:.2f}x" for key, x in record.items() if isinstance(x, dict)), flush=True)
        save_result("caches", kind, record, arguments.threads)


if __name__ == "__main__":
    main()
