"""Traced functions, against NumPy on the same arrays."""

import subprocess
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import lanec
from lanec import ops
from lanec.lang.statements import Runner

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(2, 6, 40)).astype(np.float32)
ROW = X[0] + 1


def assert_same(got, expected, tolerance=2e-6):
    if isinstance(expected, tuple | list):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair, tolerance)
    else:
        assert np.shape(got) == np.shape(expected) and np.asarray(got).dtype.kind == np.asarray(expected).dtype.kind
        np.testing.assert_allclose(np.float64(got), np.float64(expected), tolerance, tolerance)


def norm(x, residual, shift, scale):
    return ops.modulate(ops.rms_norm(x + residual, 1e-6), shift, scale)


def test_the_usual_patterns_are_one_launch_each():
    def chain(x, y):
        return np.maximum(np.tanh((x * 2 + y) * 0.5) - y, 0) / (1 + abs(x)) + 3

    big, other = RANDOM.normal(size=(2, 3, 700, 640)).astype(np.float32)
    shift, scale = RANDOM.normal(size=(2, 3, 1, 640)).astype(np.float32)
    total = big + other
    unit = total / np.sqrt((total**2).mean(-1, keepdims=True) + 1e-6)
    for function, args, expected in [
        (norm, (big, other, shift, scale), unit * (1 + scale) + shift),
        (norm, (big, other, shift[0, 0], scale[0, 0]), unit * (1 + scale[0]) + shift[0]),
        (lambda gate, up: ops.silu(gate) * up, (big, other), big / (1 + np.exp(-big)) * other),
        (chain, (big, other), chain(big, other)),
    ]:
        jitted = lanec.jit(function)
        assert_same(jitted(*args), expected)
        assert jitted.handle.launches == 1


def test_small_work_beside_a_large_chain_does_not_split_it():
    x, gain = RANDOM.normal(size=(2000, 640)).astype(np.float32), RANDOM.normal(size=640).astype(np.float32)

    def f(x, gain):
        doubled = x + x
        return doubled / abs(doubled).max(1, keepdims=True) * np.exp(gain)

    jitted = lanec.jit(f)
    assert_same(jitted(x, gain), f(x, gain))
    assert jitted.handle.launches == 2


def test_a_result_larger_than_the_caches_is_whole_at_any_alignment():
    x = RANDOM.random((4300, 1001), np.float32)
    doubled, half = lanec.jit(lambda x: (x * 2, ops.f16(x)))(x)
    np.testing.assert_array_equal(doubled, x * 2)
    np.testing.assert_array_equal(half, np.float16(x))


def test_a_large_norm_that_fetches_its_next_row():
    x, y = RANDOM.random((2, 4300, 1001), np.float32)
    got = lanec.jit(lambda x, y: ops.rms_norm(x + y, 1e-6))(x, y)
    np.testing.assert_allclose(got, (x + y) / np.sqrt(((x + y) ** 2).mean(-1, keepdims=True) + 1e-6), rtol=1e-5)


def test_ops_has_the_languages_names_and_works_outside_a_trace():
    assert set(Runner({})._built_in.scope.visible()) - {"defaults", "longer_than"} <= set(dir(ops))

    def f(x, y):
        q = ops.rope(ops.unflatten(x, [4, 10]), ops.arange(6), ops.exp(-ops.f32(ops.arange(5))))
        keys = ops.unflatten(y, [4, 10])
        mixed = ops.attention(q, keys, keys, score=lambda s, head, i, j: s - 0.1 * head * abs(i - j))
        return mixed, *ops.top_k(ops.softmax(x), 3), *ops.rfft(y), ops.layer_norm(ops.gelu(x), eps=1e-5)

    assert_same(lanec.jit(f)(X, Y), f(X, Y), 2e-5)
    assert_same(ops.sigmoid(X), 1 / (1 + np.exp(-X)))
    assert ops.sqrt(4) == 2


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_halves_are_read_written_and_cast(half):
    x = X.astype(half)
    same, wide, narrow, counted = lanec.jit(lambda x, y, t: (x * x * t, x + y, ops.cast(y, half), (x > 0) + 1))(
        x, Y, 3.0
    )
    assert [a.dtype for a in (same, wide, narrow, counted)] == [half, np.float32, half, np.int64]
    np.testing.assert_array_equal(same, x * x * 3.0)
    np.testing.assert_array_equal(wide, np.float32(x) + Y)
    np.testing.assert_array_equal(narrow, Y.astype(half))


class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_arguments_of_every_kind():
    Pair, traces = namedtuple("Pair", "sum extra"), []

    @lanec.jit
    def f(x, scale=1.0, *, extra=None, twice=False):
        traces.append(x)
        return Pair(x * scale * (2 if twice else 1), extra and {"first": extra[0] + extra[1]})

    for scale in (2.0, 3.0, 1e50):
        with np.errstate(over="ignore"):
            assert_same(f(X, scale).sum, X * np.float32(scale))
    for x in (Y, Foreign(Y), np.asfortranarray(Y), np.repeat(Y, 2, 1)[:, ::2]):
        assert_same(f(x, 2.0).sum, 2 * Y)
    assert len(traces) == 1
    assert_same(f(X, 2.0, twice=True).sum, 4 * X)
    assert_same(f(X[0], extra=[np.arange(3), np.int32(2)]).extra["first"], np.arange(3) + 2)
    assert f(X[:0]).sum.shape == (0, 40)


def test_a_contiguous_array_is_not_copied(monkeypatch):
    handle, seen = lanec.jit(lambda x: x + 1).compile(X), []
    direct = handle._compiled.direct
    monkeypatch.setattr(handle._compiled, "direct", lambda arrays: (seen.append(arrays[0]), direct(arrays)))
    assert_same([handle(Y), handle(Foreign(Y))], [Y + 1] * 2)
    assert [array.ctypes.data for array in seen] == [Y.ctypes.data] * 2


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.bool_])
def test_any_layout_is_read_on_the_cached_path(dtype):
    f, x = lanec.jit(lambda x: np.where(x, x, x[::-1])), np.maximum(X, 0).astype(dtype)
    read_only = np.frombuffer(x.tobytes(), dtype).reshape(x.shape)
    strided, broadcast = np.repeat(x, 2, 1)[:, ::2], np.broadcast_to(x[0], x.shape)
    for given in (x, x, read_only, np.asfortranarray(x), strided, x[::-1], broadcast, x[:0], x[:0]):
        got = f(given)
        assert got.dtype == dtype
        np.testing.assert_array_equal(got, np.where(given, given, given[::-1]))


def test_a_large_result_is_used_again_only_once_it_is_dropped():
    f, x = lanec.jit(lambda x, t: x * t), np.ones(1 << 20, np.float32)
    view, second = f(x, 1.0)[5:], f(x, 2.0)
    address = second.ctypes.data
    del second
    assert f(x, 3.0).ctypes.data == address
    assert (view == 1).all()


def test_a_handle_reports_and_equal_traces_share_code(tmp_path):
    first, second = lanec.jit(norm), lanec.jit(lambda *args: norm(*args))
    handle = first.compile(X, Y, ROW, ROW)
    assert (handle.fusion, handle.launches, handle.last_seconds) == ("add_rms_norm_modulate", 1, None)
    assert handle.nodes == len(handle.graph.ops) > 8 and handle.compile_seconds > 0
    assert_same(handle(Y, X, ROW, ROW), second(Y, X, ROW, ROW))
    assert handle.last_seconds > 0
    assert second.handle.cache_hit and second.handle.signature == handle.signature
    assert first.compile(X[:2], Y[:2], ROW, ROW).signature != handle.signature
    assert len({lanec.jit(lambda x, c=c: x + c, target="numpy").compile(X).signature for c in (X, Y)}) == 2
    with pytest.raises(lanec.Error, match=r"argument 1 is f32\[40\], not f32\[6, 40\]"):
        handle(X, ROW, ROW, ROW)

    script = "import lanec, numpy; print(lanec.jit(lambda x: x * 7).compile(numpy.ones(3, 'f4')).cache_hit)"
    command = ["env", f"LANEC_CACHE={tmp_path}", sys.executable, "-c", script]
    assert [subprocess.check_output(command, text=True).strip() for _ in range(2)] == ["False", "True"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "cannot branch on a traced value"),
        (lambda x: max(x[0, 0], 1), "cannot branch on a traced value"),
        (lambda x: x * float(x[0, 0]), "cannot read a traced value"),
        (lambda x: np.sort(x), "`np.sort` cannot be traced"),
        (lambda x: np.add(x, x, out=Y), "cannot take `out`"),
        (lambda x: np.sum(x, initial=1), "it takes a, axis, dtype, keepdims"),
        (lambda x: x + x[:, :3], r"\[6, 40\].*\[6, 3\]"),
        (lambda x: x & x, "take only bools"),
        (lambda x: x * 1j, "cannot trace a `complex`"),
        (lambda x: x.__setitem__(0, 1), "cannot be changed in place"),
        (lambda x: x[ops.i32(x[0, 0] * 0 + 6)], "index 6 is outside"),
    ],
)
def test_a_mistake_names_its_python_line(function, message):
    with pytest.raises(lanec.Error, match=message) as caught:
        lanec.jit(function)(X)
    assert f"test_jit.py:{function.__code__.co_firstlineno}:" in str(caught.value)
    assert_same(lanec.jit(lambda x: x + 1)(X), X + 1)


def test_jitted_functions_nest_are_methods_and_are_shared_by_threads():
    double = lanec.jit(lambda x: 2 * x)

    class Layer:
        @lanec.jit
        def apply(self, x):
            return double(x) + 1

    layer = Layer()
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda n: layer.apply(X + n), range(40)))
    assert_same(results, [2 * (X + n) + 1 for n in range(40)])
    assert Layer.apply.handle.launches == 1


def test_repeated_calls_tell_keywords_and_scalars_apart():
    f = lanec.jit(lambda x, a=1.0, b=0: x * a - (b if type(b) is int else 9), target="numpy")
    calls = [((), {"a": 2.0}), ((), {"b": 2}), ((), {"b": True}), ((), {"b": 1}), ((3.0, 2), {}), ((3, 2), {})]
    calls += [((), {"b": 2, "a": Y}), ((Y,), {"b": 3})]
    for args, keywords in calls * 2:
        assert_same(f(X, *args, **keywords), f.__wrapped__(X, *args, **keywords))


def test_a_call_inside_a_trace_is_traced_even_if_it_is_cached():
    f = lanec.jit(lambda x: ops.exp(x), target="numpy")
    f(X)
    with lanec.trace(target="numpy") as t:
        y = f(X)
    assert len(t.outputs) == 1
    assert_same(y.numpy(), np.exp(X))
