"""Tiny checkpoints with transformers' logits, and the check that a target gives them."""

import json
import os
import warnings
from pathlib import Path

import numpy as np

import lanec

FOLDER = Path(__file__).parents[1] / "programs" / "goldens"
GOLDENS = sorted(path.parent.name for path in FOLDER.glob("*/config.json"))
# Between them these reach each kind of layer, so they alone run without `--slow`.
QUICK = ["llama", "gemma3", "gemma4", "gpt2", "gpt_oss", "granitemoe", "mamba", "bamba", "qwen3_next", "deepseek_v32"]
GGUFS = sorted(path.stem for path in FOLDER.glob("*.gguf"))
GGUF_CONFIGS = {"qwen4_exp": {"indexer_compress_ratio": 4}}  # the converter wrote its ratios as zeros
EVERYTHING = os.environ.get("LANEC_TEST_ALL") == "1"
CONTEXT = 48
FIRST_CALL = 23  # tokens; the rest are a second prefill, which starts from state


def golden_config(case):
    return json.loads((FOLDER / case / "config.json").read_text())


def expected(case):
    """The tokens, and the logits after each."""
    with np.load(FOLDER / case / "expected.npz") as arrays:
        return arrays["tokens"], arrays["logits"]


def golden_lane(case, target, gguf=False, program=None, **options):
    """Any notice is an error: a slow path, a converted matrix, or a weight that is never read."""
    weights = FOLDER / (f"{case}.gguf" if gguf else case)
    if gguf:
        options = {"config": GGUF_CONFIGS.get(case)} | options
    if target == "cuda":  # the weights are bf16, and the logits are those of f32
        options = {"precision": "full"} | options
    with warnings.catch_warnings():
        warnings.simplefilter("error", lanec.Notice)
        return lanec.compile(program, weights=weights, target=target, **{"cache": "f32", "context": CONTEXT} | options)


def check_golden(case, target, gguf=False, same_bits=False, tolerance=1e-4, **options):
    """Holds decoding and derived prefill against transformers, and with `same_bits` against each other."""
    lane = golden_lane(case, target, gguf, **options)
    tokens, logits = expected(case)
    with lane.sequence() as sequence:
        sequence.expect(len(tokens))  # as transformers' one forward pass does, for LongRoPE
        decoded = np.stack([sequence.decode(token) for token in tokens])
    with lane.sequence() as sequence:
        sequence.expect(len(tokens))
        parts = np.split(tokens, [FIRST_CALL])
        prefilled = np.concatenate([sequence.prefill(part, all_logits=True) for part in parts])
    with lane.sequence() as sequence:
        last = sequence.prefill(tokens)  # skips the work that only the other rows' logits need
    np.testing.assert_allclose(decoded, logits, rtol=0, atol=tolerance, err_msg="decode")
    np.testing.assert_allclose(prefilled, logits, rtol=0, atol=tolerance, err_msg="prefill")
    np.testing.assert_allclose(last, logits[-1], rtol=0, atol=tolerance, err_msg="prefill, last row")
    if same_bits:
        np.testing.assert_array_equal(prefilled, decoded)
        np.testing.assert_array_equal(last, decoded[-1])
