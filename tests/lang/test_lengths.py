"""Slices that the position bounds, against NumPy's own."""

import numpy as np
import pytest
from case_kit import CONTEXT
from lifting import interpreted, lift_text

import lanec

TABLE = np.random.default_rng(0).normal(size=(CONTEXT, 3)).astype(np.float32)
NAMES = {"sum": np.sum, "mean": np.mean, "max": np.max, "min": np.min, "argmax": np.argmax, "cumsum": np.cumsum}
NAMES |= {"arange": np.arange, "ones": np.ones, "concat": np.concatenate, "maximum": np.maximum, "reshape": np.reshape}
NAMES |= {"transpose": np.transpose, "exp": np.exp, "t": TABLE}


def decode(folder, expression):
    text = f"tensor t[context, 3]\nstep decode(token, pos) {{ return {expression} }}"
    return interpreted(lift_text(folder, text).graphs, {"t": TABLE})


@pytest.mark.parametrize(
    "expression",
    [
        "sum(t[:pos + 1], 0)",
        "sum(t[:pos], 0) + len(t[:pos])",
        "mean(t[:pos + 1], 0) + max(t[pos // 2:pos + 1], 0) - min(t[pos:], 0)",
        "argmax(t[maximum(pos - 3, 0):pos + 1, 1]) + transpose(t[1:pos + 9]).shape[1]",
        "(t[:pos + 1] @ t[0]) @ t[:pos + 1]",
        "exp(t[:pos + 1, 0]) @ arange(pos + 1) + ones(pos + 1) @ t[:pos + 1, 2]",
        "sum(arange(pos // 2, pos + 3, 2) ** 2) + sum(arange(pos, 0, -3))",
        "t[:pos + 1][-1] + t[:pos + 1][0] + sum(t[:pos + 1][1:-1:2], 0)",
        "t[:pos + 1][::-1, 0] @ t[:pos + 1, 1] + sum(t[pos::-2, 0] * arange(pos // 2 + 1))",
        "cumsum(t[:pos + 1, 0])[-1] + sum(cumsum(t[:pos + 1, 0]))",
        "concat([t[:pos], t[:2], t[pos:pos + 1]], 0)[:, 0] @ arange(pos + 3)",
        "sum(reshape(t[:pos + 1], [pos + 1, 3, 1]), 0) + sum(t[:pos + 1, :, none] * t[:pos + 1, none], 0)",
        "sum(transpose(t)[..., :pos + 1], 1) + t[:pos + 1][pos // 3]",
    ],
)
def test_as_in_numpy(expression, tmp_path):
    run = decode(tmp_path, expression)
    for pos in (0, 1, 2, 5, CONTEXT - 3):
        wanted = eval(expression, NAMES | {"pos": pos, "none": None})
        np.testing.assert_allclose(run("decode", (0, pos))[0], wanted, rtol=1e-5, atol=1e-5)


def test_a_start_below_zero_is_clipped_and_top_k_is_padded(tmp_path):
    run = decode(tmp_path, "sum(t[pos - 3:pos + 1], 0), top_k(t[:pos + 1, 0], 3)[0], softmax(t[:pos, 0]) @ t[:pos]")
    total, best, mixed = run("decode", (0, 1))
    np.testing.assert_allclose(total, TABLE[:2].sum(0))
    np.testing.assert_array_equal(best, [*sorted(TABLE[:2, 0], reverse=True), -np.inf])
    np.testing.assert_array_equal(mixed, TABLE[0])
    assert not run("decode", (0, 0))[2].any()


def test_an_index_past_the_length_fails_the_call(tmp_path):
    run = decode(tmp_path, "t[:pos + 1][token]")
    np.testing.assert_array_equal(run("decode", (2, 2))[0], TABLE[2])
    with pytest.raises(lanec.Error, match=r"outside an axis of length `pos \+ 1`"):
        run("decode", (3, 2))


def test_prefill_slices_by_its_rows(tmp_path):
    text = "tensor t[context, 3]\nstep prefill(tokens[T], pos) { return t[pos:pos + T] + sum(t[:pos + T], 0) }"
    (result,) = interpreted(lift_text(tmp_path, text).graphs, {"t": TABLE})("prefill", ([1, 2, 3], 4))
    np.testing.assert_allclose(result, TABLE[4:7] + TABLE[:7].sum(0), rtol=1e-5)
