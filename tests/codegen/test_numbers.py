"""Sums and windows with known values, through derived prefill in every way to cut the rows; and large activations."""

import json
from itertools import combinations

import ml_dtypes
import numpy as np
import pytest
from compiling import compile_text
from goldens import FOLDER
from safetensors import deserialize

import lanec

SERIES = """
tensor recent[4]
tensor values[context, 1, 1]
fn late(s, head, query, key) { return where(key < 598, -inf, s) }
step decode(token, pos) {
  recent := concat([recent[1:], f32(token)[none]])
  values[pos] := 2 ** (token - 1)
  return sum(recent), attention(zeros([1, 1]), values * 0, values, pos, window = 2)[0, 0]
}
step masked(v[T, 1, 1]: f32) { return attention(zeros([1, 1]), v, v, score = late) }
"""


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    return compile_text(tmp_path_factory.mktemp("series"), SERIES, target="cpu", threads=2)


def test_a_running_sum_and_a_window_in_any_chunks(series):
    for cuts in (cuts for count in range(5) for cuts in combinations(range(1, 5), count)):
        sequence = series.sequence()
        pieces = [sequence.prefill(tokens, all_logits=True) for tokens in np.split(np.arange(1, 6), cuts)]
        sums, means = (np.concatenate(parts).tolist() for parts in zip(*pieces, strict=True))
        assert (sums, means) == ([1, 3, 6, 10, 14], [1, 1.5, 3, 6, 12]), cuts


@pytest.mark.parametrize(("keys", "mean"), [(600, 598.5), (598, 0)])
def test_whole_spans_of_keys_are_masked(series, keys, mean):
    assert series.sequence().call("masked", np.arange(keys, dtype="f4").reshape(-1, 1, 1)) == mean


def test_t5_with_activations_past_the_range_of_f16():
    folder = FOLDER.with_name("encoder_goldens") / "t5"
    weights = {
        name: np.frombuffer(x["data"], ml_dtypes.bfloat16).astype(np.float32).reshape(x["shape"])
        for name, x in deserialize((folder / "model.safetensors").read_bytes())
    }
    weights["encoder.block.0.layer.1.layer_norm.weight"] *= np.float32(1e5)  # an MLP's input, and so the residual
    options = {"weights": weights, "config": json.loads((folder / "config.json").read_text()), "context": 32}
    results = []
    for target in ("cpu", "numpy"):
        lane = lanec.compile("t5", target=target, quant="f16", cache="f16", capture="encoder.*.return", **options)
        sequence = lane.sequence()
        sequence.call("encode", np.arange(9))
        assert np.abs(sequence.captured["encoder.block.0.layer.return"]).max() > 70_000
        results.append(sequence.decode(0))
    assert np.isfinite(results).all()
    np.testing.assert_allclose(*results, rtol=0, atol=2e-3)
