"""Holds real checkpoints, with caches in f32, against transformers in f32: their logits, and their greedy tokens."""

import importlib
import importlib.util
import sys

import numpy as np

import lanec
from lanec.tools.reference import Transformers

from . import peer
from .common import Record, chosen, options, run, save_result
from .tables import Results, distinct, machine, table

MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}
PROMPT = "Why is the sky blue?"
TOKENS = 64
LIMIT = 2e-3


def find_torch() -> None:
    """Without the `verify` extra, the converter's environment serves: it is made from the same Python."""
    if importlib.util.find_spec("torch") is None:
        where = run(peer.converter_python(), "-c", "import sysconfig; print(sysconfig.get_path('purelib'))")
        sys.path.append(where.stdout.strip())


def greedy(reference: Transformers, prompt: list[int]) -> list[int]:
    """Goes on past end tokens."""
    tokens = list(prompt)
    for _ in range(TOKENS):
        tokens.append(int(reference.logits(tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def agreement(weights: str, threads: int) -> Record:
    lane = lanec.compile(weights=weights, cache="f32", target="cpu", threads=threads)
    reference = Transformers(lane.model.checkpoint, lane.config)
    prompt = lane.encode(PROMPT)
    generation = lane.generate(prompt, TOKENS, temperature=0, ignore_end=True)
    list(generation)
    theirs = greedy(reference, prompt)
    tokens = [*prompt, *theirs]
    with lane.sequence() as whole, lane.sequence() as stepwise:
        ours = np.array([whole.prefill(tokens, all_logits=True), [stepwise.decode(token) for token in tokens]])
    single = reference.logits(tokens)
    reference.model.double()  # shows how much of the difference is the reference's own rounding
    double = reference.logits(tokens)
    by_position = np.abs(ours - single).max(axis=(0, 2))
    return {
        "difference": float(by_position.max()),
        "positions": len(tokens),
        "within_limit": int((by_position <= LIMIT).sum()),
        "lanec_from_f64": float(np.abs(ours - double).max()),
        "transformers_from_f64": float(np.abs(single - double).max()),
        "largest_logit": float(np.abs(single).max()),
        "same_tokens": sum(a == b for a, b in zip(generation.tokens, theirs, strict=True)),
        "transformers": importlib.import_module("transformers").__version__,
    }


def cells(record: Record) -> dict[str, str]:
    return {
        "Same greedy tokens": f"{record['same_tokens']} of {TOKENS}",
        "Largest logit": f"{record['largest_logit']:.0f}",
        "Largest difference": f"{record['difference']:.1e}",
        f"Positions within {LIMIT:g}": f"{record['within_limit']} of {record['positions']}",
        "lanec from f64": f"{record['lanec_from_f64']:.1e}",
        "transformers from f64": f"{record['transformers_from_f64']:.1e}",
    }


def agreement_table(results: Results) -> str:
    records = results.get("agreement", {})
    rows = [{"Checkpoint": MODELS[name], **cells(record)} for name, record in records.items()]
    version = distinct(record["transformers"] for record in records.values())
    note = f"Over decoding and prefill, against transformers {version} in f32, on {machine(records.values())}."
    return table(list(rows[0]) if rows else [], [list(row.values()) for row in rows], note)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(MODELS)}")
    arguments = parser.parse_args()
    names = chosen(parser, arguments.names, list(MODELS))
    find_torch()
    for name in names:
        record = agreement(MODELS[name], arguments.threads)
        print(name, *(f"  {title}: {cell}" for title, cell in cells(record).items()), sep="\n", flush=True)
        save_result("agreement", name, record, arguments.threads)


if __name__ == "__main__":
    main()
