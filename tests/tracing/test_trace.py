"""The explicit form of a trace."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lanec
from lanec import ops

X, Y = np.random.default_rng(0).normal(size=(2, 300, 300)).astype(np.float32)


def test_the_values_that_are_still_held_are_the_outputs():
    with lanec.trace() as t:
        x, y = t.input(X), t.input(Y)
        total = x + y
        dropped = total * 2
        top = ops.max(dropped)
        del dropped
    assert_array_equal(total, X + Y)
    assert_array_equal(top.numpy(), 2 * (X + Y).max(-1))
    assert np.sum(total) == np.sum(X + Y) and len(t.outputs) == 2
    assert_array_equal(t.handle(Y, Y)[0], 2 * Y)
    with lanec.trace() as again:  # a finished value is an ordinary array
        half = again.input(total) / 2 + top
    assert_allclose(half, (X + Y) / 2 + top.numpy(), 1e-6)


UPDATES = {
    "elementwise": lambda x, y: x - 0.5 * y,
    "transposed": lambda x, y: x.T + y,
    "shifted": lambda x, y: np.concatenate([y[:1], x[:-1]]),
    "normalised": lambda x, y: x / abs(x).max(1, keepdims=True),
    "centred": lambda x, y: x - x.max(),
    "first row": lambda x, y: x + x[0],
}


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_a_store_in_place_reads_the_old_contents(update):
    x = X.copy()
    with lanec.trace() as t:
        t.store(x, update(t.input(x), t.input(Y)))
        assert_array_equal(x, X)
    assert_array_equal(x, update(X, Y))
    x = Y.copy()
    assert t.handle(x, x) is None
    assert_array_equal(x, update(Y, Y))


def test_a_plain_store_needs_no_other_memory():
    x, out = X.copy(), np.empty_like(X)
    with lanec.trace() as t:
        value = t.input(x)
        t.store(x, value * 2)
    with lanec.trace() as other:
        other.store(out, other.input(x) + 1)
    tracemalloc.start()
    t.handle(x), other.handle(x, out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 10
    assert_array_equal(out, 4 * X + 1)


def test_stores_swap_broadcast_convert_and_overlap():
    x, y, half, strided, line = X.copy(), Y.copy(), np.empty((2, 300), np.float16), np.zeros((300, 2)), X[0].copy()
    with lanec.trace() as t:
        a, b = t.input(x), t.input(y)
        t.store(x, b), t.store(y, a), t.store(half, a[0]), t.store(strided[:, 1], 7)
        t.store(line[1:], t.input(line[:-1]) + 0)
    assert_array_equal([x, y], [Y, X])
    assert_array_equal(half, np.float16([X[0]] * 2))
    assert_array_equal(strided, [[0, 7]] * 300)
    assert_array_equal(line[1:], X[0, :-1])


def test_a_failure_leaves_nothing_behind():
    x = X.copy()
    with pytest.raises(KeyError), lanec.trace() as t:
        lost = t.input(x) + 1
        t.store(x, lost)
        raise KeyError
    with pytest.raises(lanec.Error, match="index 300 is outside"), lanec.trace() as failing:
        failing.store(x, failing.input(Y)[failing.input(np.arange(1, 301))])
    assert t.handle is None
    assert_array_equal(x, X)
    for use in (lambda: lost + 1, lost.numpy, lambda: lanec.jit(lambda x: x + lost)(X)):
        with pytest.raises(lanec.Error, match="trace is not open"):
            use()


def test_begin_end_and_abort():
    t = lanec.trace()
    with pytest.raises(lanec.Error, match="not open"):
        t.input(X)
    t.begin()
    with pytest.raises(lanec.Error, match="already open"):
        lanec.trace().begin()
    with pytest.raises(lanec.Error, match="cannot store into"):
        t.store(np.broadcast_to(0.0, 3), 1)
    t.abort()
    y = -t.begin().input(X)
    assert t.end().launches == 1
    assert_array_equal(y, -X)


def test_each_thread_has_its_own_trace():
    def own():
        with lanec.trace() as t:
            return -t.input(Y)

    with lanec.trace() as t, ThreadPoolExecutor(1) as thread:
        x = t.input(X)
        assert_array_equal(thread.submit(own).result().numpy(), -Y)
        assert "trace is not open here" in str(thread.submit(lambda: x + 1).exception())
        assert "another thread" in str(thread.submit(t.end).exception())
        y = -x
    assert_array_equal(y, -X)
