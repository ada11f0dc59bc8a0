"""Keys and values outside the range of f16."""

import warnings

import ml_dtypes
import numpy as np
import pytest
from compiling import compile_text
from goldens import FOLDER, expected, golden_config
from safetensors.numpy import load_file
from small_lanes import alone, run_all

import lanec

TOKENS, LOGITS = expected("llama")
# The cache holds `token * gain`, and the result is the mean of what it holds.
MEAN = """
tensor gain[] = 1
tensor keys[context, 1, 32]
tensor values[context, 1, 32]
tensor w[2, 2]
step weigh(x[2]: f32) { return w @ x }
step set_gain(new: f32) { gain := new }
step peek(x: f32) {
  values[0] := x
  return attention(zeros([1, 32]), keys, values, 0)[0]
}
step decode(token, pos) {
  keys[pos] := 1
  values[pos] := token * gain
  return attention(zeros([1, 32]), keys, values, pos)[0]
}
"""
HALVES = {"dtype": "float16"}  # random weights of that type make the default cache f16


def scaled_llama(up, down, gain=2.0**17, **options):
    """The golden's function, with one projection times `gain`, and another over it."""
    weights = {name: x.astype("f4") for name, x in load_file(FOLDER / "llama/model.safetensors").items()}
    weights[f"model.layers.1.self_attn.{up}_proj.weight"] *= gain
    weights[f"model.layers.1.self_attn.{down}_proj.weight"] /= gain
    weights = {name: x.astype(ml_dtypes.bfloat16) for name, x in weights.items()}
    return lanec.compile(weights=weights, config=golden_config("llama"), context=48, threads=1, **options)


def mean_lane(folder, text=MEAN, **options):
    return compile_text(folder, text, config=HALVES, context=40, threads=1, **options)


@pytest.fixture(autouse=True)
def quiet():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*range of f16", lanec.Notice)
        yield


@pytest.mark.parametrize(("up", "down", "target"), [("v", "o", "cpu"), ("k", "q", "cpu"), ("v", "o", "numpy")])
def test_the_default_cache_gives_transformers_logits(up, down, target):
    lane = scaled_llama(up, down, target=target)
    with pytest.warns(lanec.Notice, match="KV cache is f32"):
        np.testing.assert_allclose(lane.sequence().prefill(TOKENS, all_logits=True), LOGITS, atol=1e-4)


@pytest.mark.parametrize(
    ("up", "down", "power", "target"),
    [("v", "o", -21, "cpu"), ("v", "o", -60, "cpu"), ("k", "q", -24, "cpu"), ("k", "q", -60, "numpy")],
)
def test_so_it_does_where_f16_would_underflow(up, down, power, target):
    rounded = scaled_llama(up, down, 2.0**power, target=target, cache="f16").sequence().prefill(TOKENS, all_logits=True)
    assert np.abs(rounded - LOGITS).max() > 0.02
    lane = scaled_llama(up, down, 2.0**power, target=target)
    with pytest.warns(lanec.Notice, match="KV cache is f32"):
        np.testing.assert_allclose(lane.sequence().prefill(TOKENS, all_logits=True), LOGITS, atol=1e-4)


def test_one_small_head_is_found_though_it_is_written_late(tmp_path):
    text = MEAN.replace("1, 32]", "2, 32]").replace("token * gain", "[1, 1e-7 * token][:, none]")
    sequence = mean_lane(tmp_path, text.replace("values, pos)[0]", "values, pos)[1]")).sequence()
    results = [sequence.decode(token)[0] for token in (0, 0, 0, 4)]
    assert results == [0, 0, 0, pytest.approx(1e-7, rel=1e-5)]


def test_small_rows_among_others_and_zeros_stay_in_f16(tmp_path):
    lane = mean_lane(tmp_path, MEAN.replace("token * gain", "token * 1e-7"))
    lane.sequence().prefill([0] * 3)
    lane.sequence().prefill([10**6] + [1] * 35)
    assert not lane.widened and not lane.underflow.unseen


def test_the_engine_goes_on_through_it():
    requests, _ = run_all(scaled_llama("v", "o"), [([1, 2, 3], 5, {}), ([4], 5, {})])
    wide = scaled_llama("v", "o", cache="f32")
    assert [request.tokens for request in requests] == [alone(wide, [1, 2, 3], 5), alone(wide, [4], 5)]


def test_every_sequence_follows_the_lane(tmp_path):
    lane = mean_lane(tmp_path)
    early, pinned, large = (lane.sequence() for _ in range(3))
    early.prefill([2049, 2051])  # f16 rounds both
    pinned.decode(4)
    for _ in range(300):  # so many that the history forgets them
        pinned.call("set_gain", 2.0)
    assert (large.decode(65519)[0], lane.widened) == (65504, False)
    assert lane.decode([pinned, large], [1, 65521])[:, 0].tolist() == [3, 65520]
    assert (early.decode(2050)[0], early.state["values"][:2, 0, 0].tolist()) == (2050, [2049, 2051])


@pytest.mark.parametrize("value", [1e6, -(2.0**-40)])
def test_a_call_without_a_sequence(tmp_path, value):
    assert mean_lane(tmp_path).call("peek", [(value,)])[0][0] == value


def test_an_infinity_is_no_overflow(tmp_path):
    lane = mean_lane(tmp_path, cache="f16")
    assert lane.call("peek", [(-np.inf,)])[0][0] == -np.inf


def test_values_that_a_cache_starts_with(tmp_path):
    lane = mean_lane(tmp_path, MEAN.replace("values[context, 1, 32]", "values[context, 1, 32] = 1e6"))
    assert lane.sequence().state["values"][1, 0, 0] == 1e6


def test_a_file_from_a_wide_cache(tmp_path):
    sequence = mean_lane(tmp_path, cache="f32").sequence()
    sequence.decode(100_000)
    sequence.save(tmp_path / "s")
    assert mean_lane(tmp_path).restore(tmp_path / "s").decode(0)[0] == 50_000


@pytest.mark.parametrize(("cache", "token"), [("f16", 65520), ("q8_0", 127 * 65536)])
def test_a_format_that_was_asked_for_refuses_the_call(tmp_path, cache, token):
    sequence = mean_lane(tmp_path, cache=cache).sequence()
    with pytest.raises(lanec.Error, match="too large for the KV cache"):
        sequence.decode(token)
    assert sequence.decode(127)[0] == 127
