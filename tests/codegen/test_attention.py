"""Attention on every machine, against the interpreter."""

from functools import cache

import numpy as np
import pytest
from compiling import compile_text
from machines import ON_HOST, SAME_FLOATS, machine_fixture

import lanec
from lanec.codegen.cpu.emit import emit
from lanec.ir.formats import CACHE_FORMATS
from lanec.ir.pipeline import compile_steps

machine = machine_fixture(*SAME_FLOATS)

LENGTH, TOKENS, POISON = 700, 40, 40
LAYERS = [  # key heads, group, features, width, options
    (1, 1, 128, 128, ""),
    (2, 3, 64, 64, ""),
    (1, 9, 8, 8, "window = 2"),
    (2, 2, 24, 40, "window = 33, sink = sinks[:4]"),
    (1, 7, 32, 32, "window = 300"),
    (1, 4, 20, 12, "sink = sinks[:4], scale = 2.0"),
    (1, 5, 32, 96, "window = 70, score = capped"),
    (1, 6, 16, 48, ""),
    (1, 8, 9, 17, "window = 129"),
]
WINDOWS = [int(options.split()[2].strip(",")) if "window" in options else LENGTH for *_, options in LAYERS]
CALLS = [f'attend("{index}", token, pos, {", ".join(map(str, x)).strip(", ")})' for index, x in enumerate(LAYERS)]
PROGRAM = f"""
tensor sinks[4]
fn capped(s, head, query, key) {{ return 3 * tanh(s / 3) - 0.01 * head * (query - key) }}
layer project(name, token, heads, size) {{
  tensor table[{TOKENS + 1}, heads * size]
  return reshape(table[token], [heads, size])
}}
layer attend(name, token, pos, heads, group, features, width, window = none, sink = none, scale = none, score = none) {{
  tensor keys[context, heads, features]
  tensor values[context, heads, width]
  keys[pos] := project("k", token, heads, features)
  values[pos] := project("v", token, heads, width)
  q = project("q", token, heads * group, features)
  return flatten(attention(q, keys, values, pos, window = window, sink = sink, scale = scale, score = score))
}}
step decode(token, pos) {{
  return concat([{", ".join(CALLS)}])
}}
"""
ENDS = np.cumsum([heads * group * width for heads, group, _, width, _ in LAYERS])[:-1]
TEXT = np.random.default_rng(0).integers(0, TOKENS, LENGTH)


@cache
def weights():
    random, arrays = np.random.default_rng(1), {"sinks": np.float32([0, 5, -3, 1])}
    for index, (heads, group, features, width, _) in enumerate(LAYERS):
        for name, size in {"q": heads * group * features, "k": heads * features, "v": heads * width}.items():
            table = arrays[f"{index}.{name}.table"] = random.normal(size=(TOKENS + 1, size)).astype(np.float32)
            table[POISON] = np.nan
    return arrays


@pytest.fixture(scope="module")
def compile_lane(tmp_path_factory):
    folder = tmp_path_factory.mktemp("attention")
    return lambda **options: compile_text(folder, PROGRAM, weights(), context=LENGTH, **options)


@pytest.fixture(scope="module")
def interpreted(compile_lane):
    return cache(lambda format: feed(compile_lane(target="numpy", cache=format), TEXT))


def feed(lane, tokens, cuts=()):
    sequence = lane.sequence()
    return np.concatenate([sequence.prefill(piece, all_logits=True) for piece in np.split(tokens, cuts)])


@pytest.mark.slow
def test_attention(machine, compile_lane, interpreted):
    # Emulation is slow. Odd sizes of a q8_0 cache are widened to f32 tiles, so two formats reach all of the code.
    formats, length = (CACHE_FORMATS, LENGTH) if machine in ON_HOST else (("f16", "q8_0"), 290)
    for format in formats:
        lane, text = compile_lane(target="cpu", cache=format, threads=2), TEXT[:length]
        whole = feed(lane, text)
        if format == "q8_0":
            check_the_rounding_to_16_bits(whole, interpreted(format)[:length], interpreted("f32")[:length])
        else:
            np.testing.assert_allclose(whole, interpreted(format)[:length], 0, 2e-5, err_msg=format)

        # Few rows are split by spans of keys, and many by runs of queries.
        cuts = [cut for cut in (1, 3, 32, 33, 255, 256, 257, 260, 511, 514, 699) if cut < length]
        np.testing.assert_array_equal(feed(compile_lane(target="cpu", cache=format, threads=3), text, cuts), whole)
        check_a_batch(lane, whole, [5, 290, 64] if machine in ON_HOST else [5, 33])
        check_that_unseen_rows_are_not_read(lane, whole[: 400 if machine in ON_HOST else 115])


def check_the_rounding_to_16_bits(rounded, exact, unquantised):
    """Each layer that reads levels in place is off by less than a fiftieth of what the cache itself costs."""
    layers = zip(*(np.split(x, ENDS, 1) for x in (rounded - exact, exact - unquantised)), LAYERS, strict=True)
    for added, own, (_, _, features, *_) in layers:
        assert np.abs(added).max() < (2e-5 if features % 4 else np.abs(own).max() / 50)


@pytest.mark.slow
def test_full_precision_rounds_nothing_beside_a_q8_0_cache(compile_lane, interpreted):
    whole = feed(compile_lane(target="cpu", cache="q8_0", threads=2, precision="full"), TEXT)
    np.testing.assert_allclose(whole, interpreted("q8_0"), 0, 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "view", "in_place"),
    [
        ("2, 64", "{}", 2),
        ("128", "reshape({}, [context, 2, 64])", 2),
        ("2, 96", "{}[:, :, 32:]", 2),
        ("2, 96", "{}[:, :, 16:80]", 0),  # across the blocks of scales
        ("2, 64", "{} * 2", 0),
    ],
)
def test_views_of_a_q8_0_cache(row, view, in_place, tmp_path):
    program = f"""
    tensor q[{TOKENS}, 4, 64]
    tensor kv[{TOKENS}, 2, {row}]
    tensor keys[context, {row}]
    tensor values[context, {row}]
    step decode(token, pos) {{
      keys[pos] := kv[token, 0]
      values[pos] := kv[token, 1]
      return flatten(attention(q[token], {view.format("keys")}, {view.format("values")}, pos))
    }}"""
    lane, reference = (
        compile_text(tmp_path, program, "random", context=200, cache="q8_0", target=target, threads=1)
        for target in ("cpu", "numpy")
    )
    assert emit(compile_steps(lane.model.graphs, "q8_0", lane.model.job()).codes).count(".scales =") == in_place
    expected = feed(reference, TEXT[:150])
    np.testing.assert_allclose(feed(lane, TEXT[:150]), expected, 0, 1e-4 * np.abs(expected).max())


def check_a_batch(lane, whole, lengths):
    sequences = [lane.sequence() for _ in lengths]
    for sequence, length in zip(sequences, lengths, strict=True):
        sequence.prefill(TEXT[:length])
    np.testing.assert_array_equal(lane.decode(sequences, TEXT[lengths]), whole[lengths])


def check_that_unseen_rows_are_not_read(lane, whole):
    positions, bad = np.arange(len(whole)), 77
    poisoned = feed(lane, np.where(positions == bad, POISON, TEXT[positions]), [len(whole) - 1])
    for got, clean, window in zip(np.split(poisoned, ENDS, 1), np.split(whole, ENDS, 1), WINDOWS, strict=True):
        sees = (positions >= bad) & (positions < bad + window)
        assert np.isnan(got[sees]).all()
        np.testing.assert_array_equal(got[~sees], clean[~sees])


@pytest.mark.slow
def test_each_row_of_a_call_keeps_its_own_window(tmp_path):
    """Heads of 16 features could be read in place, as for one query, but these rows share tiles."""
    program = tmp_path / "rows.step"
    program.write_text("step f(q[T, 2, 16]: f32, k[T, 1, 16]: f32) { return attention(q, k, 2 * k, window = 4) }")
    random = np.random.default_rng(0)
    call = random.normal(size=(36, 2, 16)), random.normal(size=(36, 1, 16))
    ours, exact = (lanec.compile(program, weights={}, target=name).call("f", [call]) for name in ("cpu", "numpy"))
    np.testing.assert_allclose(ours, exact, rtol=0, atol=1e-5)
