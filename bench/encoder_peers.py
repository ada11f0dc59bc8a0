"""One trial of a peer in `bench.encoders`, in the converter's environment: encoder_peers.py JOB, where JOB is JSON."""

import importlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

Job = dict[str, Any]
Work = Callable[[list[str]], list[Any]]


def onnxruntime_work(peer: Any, job: Job, tokenizer: Tokenizer) -> Work:
    """Texts of like length share a batch, so that little of it is padding."""
    options = peer.SessionOptions()
    options.intra_op_num_threads = job["threads"]
    session = peer.InferenceSession(job["model"], options, providers=["CPUExecutionProvider"])
    whole = np.int32 if "int32" in session.get_inputs()[0].type else np.int64

    def work(texts: list[str]) -> list[Any]:
        ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order, vectors = sorted(range(len(ids)), key=lambda index: len(ids[index])), dict[int, Any]()
        for start in range(0, len(order), job["batch"]):
            some = order[start : start + job["batch"]]
            tokens = np.zeros((len(some), len(ids[some[-1]])), whole)
            mask = tokens.copy()
            for row, index in enumerate(some):
                tokens[row, : len(ids[index])], mask[row, : len(ids[index])] = ids[index], 1
            hidden = session.run(None, {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask})[0]
            sums = (mask.astype(np.float32)[:, None] @ hidden)[:, 0]
            vectors |= dict(zip(some, sums / np.linalg.norm(sums, axis=1, keepdims=True), strict=True))
        return [vectors[index] for index in range(len(ids))]

    return work


def ctranslate2_work(peer: Any, job: Job, tokenizer: Tokenizer) -> Work:
    model = peer.Translator(job["model"], compute_type=job["compute_type"], intra_threads=job["threads"])
    lengths = {"min_decoding_length": job["tokens"], "max_decoding_length": job["tokens"]}

    def work(texts: list[str]) -> list[Any]:
        sources = [encoding.tokens for encoding in tokenizer.encode_batch(texts)]
        results = model.translate_batch(sources, max_batch_size=job["batch"], beam_size=job["beams"], **lengths)
        return [[tokenizer.token_to_id(piece) for piece in result.hypotheses[0]] for result in results]

    return work


def convert(job: Job) -> Job:
    partial = Path(job["model"]).with_suffix(".partial")
    if job["peer"] == "ctranslate2":
        converter = importlib.import_module("ctranslate2.converters").TransformersConverter(job["convert"])
        converter.convert(str(partial), force=True)
    else:
        fused = importlib.import_module("onnxruntime.transformers.optimizer").optimize_model(job["convert"], "bert")
        fused.save_model_to_file(str(partial))
    return {"model": str(partial.rename(job["model"]))}


def trial(job: Job) -> Job:
    sys.modules.update(dict.fromkeys(("torch", "transformers")))  # type: ignore[arg-type]  # slow, and only converters need them
    peer, tokenizer = importlib.import_module(job["peer"]), Tokenizer.from_file(job["tokenizer"])
    tokenizer.no_padding()
    tokenizer.no_truncation()
    work = (ctranslate2_work if job["peer"] == "ctranslate2" else onnxruntime_work)(peer, job, tokenizer)
    work(sorted(job["texts"], key=len)[-job["batch"] :])  # the largest batch warms the weights and the allocator
    began = time.perf_counter()
    results = work(job["texts"])
    seconds = time.perf_counter() - began
    return {"seconds": seconds, "results": np.array(results).tolist(), "version": peer.__version__}


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    print(json.dumps(convert(given) if "convert" in given else trial(given)))
