"""Holds real BERT and T5 checkpoints against transformers: embeddings, scores, and greedy and searched tokens."""

import importlib
from typing import Any

import numpy as np

import lanec

from .agreement import find_torch
from .common import Record, chosen, options, save_result
from .encoder_texts import EMBEDDER, TRANSLATOR, paragraphs, translations
from .tables import Results, distinct, table
from .witnesses import witness

TOKENS, BEAMS = 40, 4
QUERY = "How are exceptions handled?"


def reference(lane: lanec.Lane, kind: str) -> tuple[Any, Any]:
    transformers, folder = importlib.import_module("transformers"), lane.model.checkpoint.folder
    model = getattr(transformers, kind).from_pretrained(folder).requires_grad_(False)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def embeddings(lane: lanec.Lane) -> tuple[str, bool]:
    (model, tokenizer), texts = reference(lane, "AutoModel"), ["", "Ünïcödé, 漢字 and 🙂", *paragraphs(22)]
    theirs = np.array([model(**tokenizer([text], return_tensors="pt"))[0][0].mean(0).numpy() for text in texts])
    ours, theirs = lane.embed(texts).astype(np.float64), theirs.astype(np.float64)
    cosine = ((ours * theirs).sum(axis=1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)).min()
    return f"the least cosine of {len(texts)} texts is 1 - {1 - cosine:.1e}", cosine >= 0.9999


def scores(lane: lanec.Lane) -> tuple[str, bool]:
    (model, tokenizer), texts = reference(lane, "AutoModelForSequenceClassification"), ["", *paragraphs(23)]
    theirs = model(**tokenizer([QUERY] * len(texts), texts, padding=True, return_tensors="pt")).logits[:, 0].numpy()
    ranked = lane.rerank(QUERY, texts)
    difference = max(abs(score - theirs[index]) for index, score in ranked)
    same = [index for index, _ in ranked] == np.argsort(-theirs).tolist()
    return f"{len(texts)} scores within {difference:.1e}, in {'the same' if same else 'another'} order", same


def tokens(lane: lanec.Lane) -> tuple[str, bool]:
    model, tokenizer = reference(lane, "AutoModelForSeq2SeqLM")
    prompts = [*translations(4), "summarize: " + " ".join(paragraphs(3, 50, 70)), ""]  # one passes the last bucket
    same, total = {1: 0, BEAMS: 0}, 0
    for prompt in prompts:
        for beams in same:
            theirs = model.generate(**tokenizer([prompt], return_tensors="pt"), max_new_tokens=TOKENS, num_beams=beams)
            ours = lane.generate(prompt, TOKENS, beams=beams)
            list(ours)
            ended = [tokenizer.eos_token_id] * (ours.finish == "stop")
            same[beams] += ours.tokens + ended == theirs[0, 1:].tolist()
            total += len(ours.tokens)
    counts = f"{same[1]} of {len(prompts)} greedy answers are the same, and {same[BEAMS]} with {BEAMS} beams"
    return f"{counts} ({total} tokens)", set(same.values()) == {len(prompts)}


CHECKS = {
    EMBEDDER: embeddings,
    "google-bert/bert-base-uncased": embeddings,
    "cross-encoder/ms-marco-MiniLM-L6-v2": scores,
    TRANSLATOR: tokens,
    "google/flan-t5-small": tokens,
}


def encoder_agreement_table(results: Results) -> str:
    records = results.get("encoder_agreement", {})
    note = f"In f32, against transformers {distinct(record['transformers'] for record in records.values())}."
    return table(["Checkpoint", "Result"], [[name, record["result"]] for name, record in records.items()], note)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(CHECKS)}")
    arguments = parser.parse_args()
    names, failed = chosen(parser, arguments.names, list(CHECKS)), []
    find_torch()
    importlib.import_module("torch").set_num_threads(arguments.threads)
    for name in names:
        lane = lanec.compile(weights=name, target="cpu", threads=arguments.threads)
        result, passed = CHECKS[name](lane)
        print(f"{name}: {result}", flush=True)
        record: Record = {"result": result, "transformers": importlib.import_module("transformers").__version__}
        save_result("encoder_agreement", name, record | witness(lane, name, passed), arguments.threads)
        failed += [name] * (not passed)
    if failed:
        raise SystemExit(f"error: these differ from transformers: {', '.join(failed)}")


if __name__ == "__main__":
    main()
