"""The tiny embedders and rerankers of make_embedder_goldens.py, with what sentence-transformers gives for them."""

import warnings

import numpy as np
from encoder_goldens import FOLDER, assert_close

import lanec

FOLDERS = {
    path.parent.name: path.parent
    for root in (FOLDER, FOLDER.with_name("pooled_decoders"))
    for path in sorted(root.glob("*/config_sentence_transformers.json"))
}
CONVERTED = [case for case, folder in FOLDERS.items() if folder.with_suffix(".gguf").exists()]
# A GGUF file holds no prompts, and the converter gives a decoder the template of Qwen3-Reranker.
LOST = {"pooling.prompts.query": "the fox: "}
LOST_TEMPLATE = {
    "pooling.template": "<s>{prompt}q:{query}</s>d:{document}</s>yes",
    "pooling.prompts.query": "s:the fox: </s>",
}


def golden(case):
    with np.load(FOLDERS[case] / "expected.npz") as arrays:
        return {name: x.tolist() if x.dtype.kind == "U" else x for name, x in arrays.items()}


def embedder(case, target, gguf=False, **options):
    """Any notice is an error: a slow path, or a weight that is never read."""
    weights = FOLDERS[case].with_suffix(".gguf") if gguf else FOLDERS[case]
    usual = {"cache": "f32", "precision": "full", "threads": 1}
    if gguf:
        usual["config"] = LOST_TEMPLATE if case == "qwen3_scores" else LOST
    with warnings.catch_warnings():
        warnings.simplefilter("error", lanec.Notice)
        return lanec.compile(weights=weights, target=target, **usual | options)


def results(lane, case, texts=None, **options):
    texts = texts or golden(case)["texts"]
    if case.endswith("_scores"):
        return np.array([one.score for one in sorted(lane.rerank(golden(case)["query"], texts, **options))])
    return lane.embed(texts, **options)


def check_embedder(lane, case):
    """The last text holds `<pad>`. A template leaves that as text, and RoBERTa's GGUF file has no position for it."""
    is_converted = lane.model.checkpoint.folder is None
    count = -1 if case == "qwen3_scores" or (is_converted and "roberta" in case) else None
    assert_close(results(lane, case)[:count], golden(case)["plain"][:count])
    assert_close(results(lane, case, prompt_name="query")[:count], golden(case)["prompted"][:count])
