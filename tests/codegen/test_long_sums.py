"""Sums of many equal terms, which a running total gets wrong by percents, against the same sums in float64."""

import numpy as np
import pytest
from compiling import compile_text

import lanec

WEIGHTS = np.full(300_001, 0.3, np.float32)
SUMS = {
    "sum": (lambda x: x.sum(), (30_000_000,)),
    "mean of a prime number of terms": (lambda x: x.mean(), (3_000_017,)),
    "variance": (lambda x: np.concatenate([x, -x]).var(), (2_000_000,)),
    "down columns": (lambda x: x.sum(0), (1_000_003, 3)),
    "along a middle axis": (lambda x: x.sum(1), (2, 70_001, 16)),
    "rows": (lambda x: x.sum(1), (4, 30_000)),
    "dot": (lambda x: x @ x, (3_000_017,)),
    "dot with a constant": (lambda x: x @ WEIGHTS, WEIGHTS.shape),
    "gram matrices": (lambda x: x.swapaxes(1, 2) @ x, (2, 400_003, 3)),
}


@pytest.mark.slow
@pytest.mark.parametrize(("function", "shape"), SUMS.values(), ids=SUMS)
def test_a_traced_sum_keeps_its_digits(function, shape):
    x = np.full(shape, 0.1, np.float32)
    np.testing.assert_allclose(lanec.jit(function)(x), function(np.float64(x)), 6e-6)


def test_a_cumulative_sum_is_numpys():
    x = np.random.default_rng(0).random(3_000_000, np.float32)
    np.testing.assert_array_equal(lanec.jit(np.cumsum)(x), np.cumsum(x))


def test_the_bits_of_a_long_sum_do_not_depend_on_the_threads():
    x = np.random.default_rng(0).normal(size=1_000_003).astype(np.float32)
    assert len({lanec.jit(lambda x: x.sum(), threads=threads)(x).tobytes() for threads in (1, 3)}) == 1


def test_a_programs_sums_keep_their_digits(tmp_path):
    text = "step f(x[2000003]: f32, y[T, 2]: f32) { return sum(x), sum(y, axis = 0), ones([T]) @ y }"
    lane = compile_text(tmp_path, text)
    x = np.full(2_000_003, 0.1, np.float32)
    for rows in (1, 100, 32_768, 983_100):
        fixed, counted, product = lane.sequence().call("f", x, x[: 2 * rows].reshape(rows, 2))
        np.testing.assert_allclose([fixed, *counted, *product], np.array([len(x), *[rows] * 4]) * float(x[0]), 6e-6)
