"""Attention over paged caches: split over keys, in runs, and on tensor cores, against the interpreter."""

import numpy as np
import pytest
from compiling import compile_text
from cuda_rig import emulated

from lanec.lanes.state.sequence import feed

VOCABULARY = 50
PROGRAM = """
tensor qs[50, {heads}, {features}]
tensor ks[50, 2, {features}]
tensor vs[50, 2, {width}]
tensor sinks[{heads}]
tensor keys[context, 2, {features}]
tensor values[context, 2, {width}]
fn sloped(s, head, query_pos, key_pos) {{ return 4 * tanh(s / 4) - (query_pos - key_pos) * 0.5 ** (head + 3) }}
fn late(s, head, query_pos, key_pos) {{ return where(key_pos < 40, -inf, s) }}
step decode(token, pos) {{
  keys[pos] := ks[token]
  values[pos] := vs[token]
  return attention(qs[token] * {size}, keys, values, pos, scale = 0.25 / {size}, {options})
}}
"""
# The cache, the query heads, the features, the values' width, the queries' size, the options, and the kernel of runs.
SETTINGS = {
    "grouped": ("f16", 8, 64, 64, 1, "window = none", "attention_tiled"),
    "options": ("f16", 6, 32, 16, 1e6, "window = 37, sink = sinks, score = sloped", "attention_tiled"),
    "masked": ("f16", 2, 16, 48, 1, "score = late", "attention_tiled"),
    "odd": ("f16", 4, 24, 8, 1, "window = none", "attention8"),
    "f32": ("f32", 10, 18, 38, 1, "window = 70, sink = sinks, score = sloped", "attention3"),
    "q8_0": ("q8_0", 4, 32, 32, 1, "window = none", "attention8"),
}


def lanes(folder, setting):
    cache, heads, features, width, size, options, kernel = SETTINGS[setting]
    shapes = {"qs": (VOCABULARY, heads, features), "ks": (VOCABULARY, 2, features), "vs": (VOCABULARY, 2, width)}
    random = np.random.default_rng(heads)
    weights = {name: random.normal(size=x).astype(np.float32) for name, x in (shapes | {"sinks": heads}).items()}
    text = PROGRAM.format(heads=heads, features=features, width=width, size=size, options=options)
    both = [compile_text(folder, text, weights, target=x, cache=cache, context=1200) for x in ("cuda", "numpy")]
    assert f"_{kernel}(" in both[0].backend.build.generated.source
    return *both, 3e-3 if kernel == "attention_tiled" else 1e-5  # tensor cores round queries and weights to f16


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=count).tolist()


@pytest.mark.parametrize("setting", SETTINGS)
def test_prefill_decode_and_mixed_batches(setting, tmp_path):
    def results(lane):
        first, second, third = sequences = [lane.sequence() for _ in range(3)]
        yield first.prefill(tokens(150), all_logits=True)
        yield first.decode(1)
        yield lane.decode(sequences, [2, 3, 4])
        yield feed([second, first, third], [tokens(70, 1), [5], tokens(75, 2)], [70, 1, 9])

    with emulated("sm_75" if setting == "masked" else "sm_90", seed=len(setting), multiprocessors=8):
        ours, theirs, tolerance = lanes(tmp_path, setting)
        for got, expected in zip(results(ours), results(theirs), strict=True):
            np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance, equal_nan=False)


def test_one_query_has_many_kv_splits(tmp_path):
    with emulated(multiprocessors=132):
        sequences = [lane.sequence() for lane in lanes(tmp_path, "grouped")[:2]]
        for count in (990, 70):  # a block of keys for each of 32 splits, and then two
            for sequence in sequences:
                sequence.prefill(tokens(count))
            for token in (1, 2, 3):
                ours, theirs = (sequence.decode(token) for sequence in sequences)
                np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)
