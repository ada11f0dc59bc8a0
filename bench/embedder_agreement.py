"""Holds trained embedders and rerankers against sentence-transformers, which must be installed.

With `--llama-cpp`, each is also converted to GGUF by that folder's converter, and run from the file.
"""

import importlib
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import lanec

from .agreement import find_torch
from .common import Record, chosen, options, run, save_result
from .encoder_texts import EMBEDDER, paragraphs
from .tables import Results, distinct, table
from .witnesses import witness

TOLERANCE = 1e-4  # in a score, or in a vector of length 1
QUERY = "How are exceptions handled?"
TEXTS = ["", "Ünïcödé,  漢字 and 🙂", "Где находится библиотека?", *paragraphs(8), " ".join(paragraphs(4, 50, 70))]


class Check(NamedTuple):
    task: str = "embed"
    converts: bool = True  # whether a GGUF file can hold all of it
    mode: str | None = None  # the pooling, for a checkpoint that has none


CHECKS = {
    EMBEDDER: Check(),
    "ibm-granite/granite-embedding-30m-english": Check(),
    "ibm-granite/granite-embedding-107m-multilingual": Check(),
    "ibm-granite/granite-embedding-small-english-r2": Check(),
    "sentence-transformers/all-mpnet-base-v2": Check(converts=False),
    "sentence-transformers/distiluse-base-multilingual-cased-v2": Check(converts=False),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": Check("rerank"),
    "HuggingFaceTB/SmolLM2-135M-Instruct": Check(converts=False, mode="lasttoken"),
}


def theirs(folder: Path, check: Check) -> np.ndarray:
    library = importlib.import_module("sentence_transformers")
    in_f32 = {"model_kwargs": {"dtype": "float32"}}
    if check.task == "rerank":
        pairs = [(QUERY, text) for text in TEXTS]
        return library.CrossEncoder(str(folder), **in_f32).predict(pairs, apply_softmax=True, batch_size=1)[:, -1]
    model = library.SentenceTransformer(str(folder), **in_f32)
    if check.mode:  # as plain text, though the tokenizer has a chat template
        model[0].modality_config.pop("message", None)
        model[1] = type(model[1])(model[0].get_embedding_dimension(), check.mode)
    return unit(model.encode(texts_for(check), batch_size=1))


def texts_for(check: Check) -> list[str]:
    """A decoder's tokenizer may give an empty text no tokens."""
    return TEXTS[bool(check.mode) :]


def ours(lane: lanec.Lane, check: Check) -> np.ndarray:
    if check.task == "rerank":
        return np.array([one.score for one in sorted(lane.rerank(QUERY, TEXTS, truncate=True))])
    return unit(lane.embed(texts_for(check), truncate=True))


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def agreement(name: str, llama_cpp: Path | None, threads: int) -> Record:
    check, settings = CHECKS[name], dict[str, Any](target="cpu", threads=threads, cache="f32")
    with lanec.compile(weights=name, config={"pooling.mode": check.mode} if check.mode else {}, **settings) as lane:
        folder, found = lane.model.checkpoint.folder, ours(lane, check)
    assert folder is not None
    expected = theirs(folder, check)
    differences = {"safetensors": float(np.abs(found - expected).max())}
    if llama_cpp and check.converts:
        with tempfile.TemporaryDirectory() as scratch:
            file, limit = Path(scratch, "model.gguf"), lane.config.get("pooling", {}).get("max_tokens")
            run(sys.executable, llama_cpp / "convert_hf_to_gguf.py", folder, "--outfile", file, "--outtype", "f32")
            with lanec.compile(weights=file, config={"pooling.max_tokens": limit}, **settings) as converted:
                differences["gguf"] = float(np.abs(ours(converted, check) - expected).max())
    version = importlib.import_module("sentence_transformers").__version__
    return {**differences, "version": version} | witness(lane, name, max(differences.values()) <= TOLERANCE)


def embedder_agreement_table(results: Results) -> str:
    records = results.get("embedder_agreement", {})
    rows = [
        [name, f"`{x['model_type']}`", *(f"{x[key]:.1e}" if key in x else "" for key in ("safetensors", "gguf"))]
        for name, x in records.items()
    ]
    versions = distinct(record["version"] for record in records.values())
    note = (
        f"The largest difference in a score or in a vector of length 1, in f32, from sentence-transformers {versions}."
    )
    return table(["Checkpoint", "`model_type`", "safetensors", "GGUF"], rows, note)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(CHECKS)}")
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER")
    arguments, failed = parser.parse_args(), []
    find_torch()
    importlib.import_module("torch").set_num_threads(arguments.threads)
    for name in chosen(parser, arguments.names, list(CHECKS)):
        record = agreement(name, arguments.llama_cpp, arguments.threads)
        print(record, flush=True)
        save_result("embedder_agreement", name, record, arguments.threads)
        failed += [name] * (not record["passed"])
    if failed:
        raise SystemExit(f"error: these differ from sentence-transformers: {', '.join(failed)}")


if __name__ == "__main__":
    main()
