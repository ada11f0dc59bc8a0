"""Holds real checkpoints, with caches in f32, against transformers in f32: their logits, and their greedy tokens."""

import importlib
import importlib.util
import sys

import numpy as np

import lanec
from lanec.tools.reference import Transformers

from . import peer
from .common import Record, load_results, options, run, save_result
from .tables import Results, distinct, machine, table
from .witnesses import witness

PROMPT = "Why is the sky blue?"
TOKENS, CONTEXT = 64, 1024
LIMIT = 2e-3


def find_torch() -> None:
    """Without the `verify` extra, the converter's environment serves: it is made from the same Python."""
    if importlib.util.find_spec("torch") is None:
        where = run(peer.converter_python(), "-c", "import sysconfig; print(sysconfig.get_path('purelib'))")
        sys.path.append(where.stdout.strip())


def agreement(weights: str, threads: int) -> Record:
    lane = lanec.compile(weights=weights, cache="f32", target="cpu", threads=threads, context=CONTEXT)
    prompt = lane.encode(PROMPT)
    generation = lane.generate(prompt, TOKENS, temperature=0, ignore_end=True)
    list(generation)
    tokens = [*prompt, *generation.tokens]
    with lane.sequence() as whole, lane.sequence() as stepwise:
        ours = np.array([whole.prefill(tokens, all_logits=True), [stepwise.decode(token) for token in tokens]])
    reference = Transformers(lane.model.checkpoint, lane.config)
    single = reference.logits(tokens)
    by_position = np.abs(ours - single).max(axis=(0, 2))
    record = {
        "difference": float(by_position.max()),
        "positions": len(tokens),
        "within_limit": int((by_position <= LIMIT).sum()),
        "largest_logit": float(np.abs(single).max()),
        "same_tokens": int((single[len(prompt) - 1 : -1].argmax(axis=1) == generation.tokens).sum()),
        "transformers": importlib.import_module("transformers").__version__,
    }
    is_close = record["difference"] <= LIMIT
    if not is_close:  # the reference's own rounding may be the cause
        reference.model.double()
        double = reference.logits(tokens)
        record["lanec_from_f64"] = float(np.abs(ours - double).max())
        record["transformers_from_f64"] = float(np.abs(single - double).max())
        is_close = record["lanec_from_f64"] <= 2 * record["transformers_from_f64"]
    return record | witness(lane, weights, is_close and record["same_tokens"] == TOKENS)


def cells(record: Record) -> dict[str, str]:
    rounding = {"lanec from f64": "lanec_from_f64", "transformers from f64": "transformers_from_f64"}
    return {
        "Same greedy tokens": f"{record['same_tokens']} of {TOKENS}",
        "Largest logit": f"{record['largest_logit']:.0f}",
        "Largest difference": f"{record['difference']:.1e}",
        f"Positions within {LIMIT:g}": f"{record['within_limit']} of {record['positions']}",
        **{title: f"{record[key]:.1e}" if key in record else "" for title, key in rounding.items()},
    }


def agreement_table(results: Results) -> str:
    records = results.get("agreement", {})
    rows = [{"Checkpoint": name, **cells(record)} for name, record in records.items()]
    version = distinct(record["transformers"] for record in records.values())
    note = f"Over decoding and prefill, against transformers {version} in f32, on {machine(records.values())}."
    return table(list(rows[0]) if rows else [], [list(row.values()) for row in rows], note)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("names", nargs="*", help="Hugging Face ids; default: those of the last results")
    arguments = parser.parse_args()
    find_torch()
    importlib.import_module("torch").set_num_threads(arguments.threads)
    failed = []
    for name in arguments.names or load_results()["agreement"]:
        record = agreement(name, arguments.threads)
        print(name, *(f"  {title}: {cell}" for title, cell in cells(record).items() if cell), sep="\n", flush=True)
        save_result("agreement", name, record, arguments.threads)
        failed += [name] * (not record["passed"])
    if failed:
        raise SystemExit(f"error: these differ from transformers: {', '.join(failed)}")


if __name__ == "__main__":
    main()
