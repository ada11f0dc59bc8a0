"""Everything that can be traced, on every type and its edge values. It gives NumPy's result and type, or is refused.

The interpreter runs a seeded sample of the pairs of types, and the CPU a few. `LANEC_TEST_ALL=1` runs all on both.
"""

import operator
import os
import warnings
from functools import partial
from itertools import product

import ml_dtypes
import numpy as np
import pytest

import lanec
from lanec import ops
from lanec.lang.trace.numpy_names import FUNCTIONS, UFUNCS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

EVERYTHING = bool(os.environ.get("LANEC_TEST_ALL"))
TYPES = ["bool", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)), "float16", "float32", "float64"]
TYPES += [np.dtype(ml_dtypes.bfloat16).name]
SIDE = 24


def is_float(dtype):
    return np.dtype(dtype).kind in "fV"


def edges(dtype):
    """`SIDE` values of a type, the awkward ones first."""
    random = np.random.default_rng(TYPES.index(dtype))
    if is_float(dtype):
        info = ml_dtypes.finfo(dtype)
        values = [0, 1, -1, 0.5, -2.5, 3, np.nan, np.inf, -np.inf, info.max, -info.max, info.tiny, 1e-4, 89, 300, -7]
        return np.array([*values, *random.normal(0, 10, SIDE - len(values))], float).astype(dtype)
    if dtype == "bool":
        return random.random(SIDE) < 0.5
    low, high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1)
    values = [0, 1, -1, 2, -7, 3, 100, low, low + 1, high, high - 1, 2**24 + 1, 2**31, 2**53 + 1, -(2**31) - 1]
    values = [value for value in values if low <= value <= high]
    return np.array([*values, *random.integers(low, high, SIDE - len(values)).tolist()], dtype)


def tame(dtype, seed):
    """For sums of floats, where the order of the terms would decide what overflows or cancels."""
    random = np.random.default_rng(seed)
    values = random.integers(1, 9, (4, 6)) / 4 if is_float(dtype) else random.choice(edges(dtype), (4, 6))
    return (values % 1000 if dtype == "uint64" else values).astype(dtype)


def assert_numpys(got, expected, name):
    if isinstance(expected, list):
        return [assert_numpys(*pair, name) for pair in zip(got, expected, strict=True)]
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), name
    if not is_float(expected.dtype):
        return np.testing.assert_array_equal(got, expected, name)
    info = ml_dtypes.finfo(expected.dtype)
    steps = 1 if expected.itemsize == 2 else 8  # of the last digit; `logaddexp` cancels near zero
    near_zero = float(info.eps if "logaddexp" in name else info.tiny)
    return np.testing.assert_allclose(
        np.float64(got), np.float64(expected), steps * float(info.eps), near_zero, True, name
    )


def may_refuse(name, error, expected):
    """The refusals that the manual lists."""
    message, results = error.diagnostic.message, expected if isinstance(expected, list) else [expected]
    assert __file__ in str(error)
    if message == "this uint64 is too large" or "do not fit in int64" in message:
        return any(x.dtype == np.uint64 and x.max() >= 2**63 for x in results) or "2**63" in name
    if message.startswith("this float does not fit"):
        return name in ("astype uint32", "astype uint64")
    return ("take only bools" in message or "np.reciprocal" in message) and expected.dtype.kind in "iu"


def compare(cases, args, target):
    """Each case is tried alone on the interpreter. Those that pass are then traced together, for another target."""
    passed = {}
    for name, case in cases.items():
        try:
            expected = case(*args)
        except (TypeError, ValueError, OverflowError):
            with pytest.raises(lanec.Error):
                lanec.jit(case, target="numpy")(*args)
            continue
        try:
            assert_numpys(lanec.jit(lambda *xs, case=case: case(*xs), target="numpy")(*args), expected, name)
            passed[name] = expected
        except lanec.Error as error:
            assert may_refuse(name, error, expected), f"{name}: {error}"
    assert passed
    if target != "numpy":
        together = lanec.jit(lambda *xs: [cases[name](*xs) for name in passed], target=target, threads=1)(*args)
        for got, (name, expected) in zip(together, passed.items(), strict=True):
            assert_numpys(got, expected, name)


def on_targets(everything, on_cpu, sampled):
    """Each is a tuple of arguments."""
    chosen = np.random.default_rng(0).permutation(len(everything))[:sampled]
    some = [*((*row, "cpu") for row in on_cpu), *((*everything[at], "numpy") for at in chosen)]
    return [(*row, "cpu") for row in everything] if EVERYTHING else some


ELEMENTWISE = [getattr(np, name) for name in sorted(UFUNCS - {"erf", "matmul", "matvec", "vecmat"})]
OPERATORS = "add sub mul truediv floordiv mod pow and_ or_ xor eq ne lt le gt ge"
UNARY = {
    **{ufunc.__name__: ufunc for ufunc in ELEMENTWISE if ufunc.nin == 1},
    **{name: getattr(operator, name) for name in ("neg", "pos", "abs", "invert")},
    **{f"astype {dtype}": operator.methodcaller("astype", dtype) for dtype in TYPES},
    **{f"** {power}": lambda x, power=power: x**power for power in (0, 1, 2, 3, 9, -1, 3.0)},
    "** 0.5": lambda x: abs(x) ** 0.5,
    **{name: getattr(np, name) for name in ("round", "copy", "zeros_like", "ones_like")},
}
BINARY = {
    **{ufunc.__name__: ufunc for ufunc in ELEMENTWISE if ufunc.nin == 2},
    **{name: getattr(operator, name) for name in OPERATORS.split()},
    "power of a positive exponent": lambda x, y: np.power(x, np.maximum(y, False)),
    "where": lambda x, y: np.where(x > y, x, y),
    "clip": lambda x, y: np.clip(x, y, 100),
}
SCALARS = [True, 3, -3, 300, 2**24 + 1, 2**31, 2**63, -(2**70), 0.1, 1e9, 1e50, 1e-50, np.nan]
SCALARS += [np.int8(-3), np.uint32(2**31), np.int64(2**40), np.float16(0.1), np.float32(0.1), np.float64(0.1)]
WITH_SCALARS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "eq", "lt", "maximum")


@pytest.mark.parametrize(("dtype", "target"), on_targets([(t,) for t in TYPES], [("float32",)], 13))
def test_one_array(dtype, target):
    compare(UNARY, [edges(dtype)], target)


PAIRS = on_targets(list(product(TYPES, TYPES)), [("int64", "int64"), ("int32", "float64")], 8)


@pytest.mark.parametrize(("left", "right", "target"), PAIRS)
def test_two_arrays(left, right, target):
    compare(BINARY, [edges(left)[:, None], edges(right)], target)


@pytest.mark.parametrize(("dtype", "target"), on_targets([(t,) for t in TYPES], [], 1))
def test_an_array_and_a_scalar(dtype, target):
    def both_ways(name, scalar):
        label = f"{name} {'2**63' if scalar == 2**63 else repr(scalar)}"
        return {label: lambda x: BINARY[name](x, scalar), f"reflected {label}": lambda x: BINARY[name](scalar, x)}

    for scalar in SCALARS:
        compare({k: v for name in WITH_SCALARS for k, v in both_ways(name, scalar).items()}, [edges(dtype)], target)
        compare(
            {f"{name} 2**63"[: None if scalar == 2**63 else -6]: BINARY[name] for name in ("mul", "lt")},
            [edges(dtype), scalar],
            target,
        )


AXES = {"all": {}, "first": {"axis": 0}, "kept": {"axis": -1, "keepdims": True}}
RANKS = {
    f"{name} {label}": partial(getattr(np, name), **axes)
    for name, (label, axes) in product(("max", "min", "amax", "amin", "argmax", "argmin", "any", "all"), AXES.items())
}
SUMS = {
    **{
        f"{name} {label}": operator.methodcaller(name, **axes)
        for name, (label, axes) in product(("sum", "mean"), AXES.items())
    },
    **{
        f"{name} {t}": partial(getattr(np, name), dtype=t)
        for name, t in product(("sum", "cumsum"), ("bool", "int8", "f8"))
    },
    "cumsum": np.cumsum,
    "cumsum down": lambda x: x.cumsum(0),
    "reduce": lambda x: [np.add.reduce(x), np.maximum.reduce(x, 1), np.add.reduce(x, None, "f8")],
    "no terms": lambda x: [x[:0].sum(), x[:0].any(), x[:0].all(0), x[:0].mean(), x[0, 0].sum(), x.sum(())],
    "matmuls": lambda x: [x @ x.T, x[0] @ x[1], x[:, 0] @ x, x @ np.ones((6, 2), np.int8)],
    "matvec": lambda x: [np.matvec(x, x[0]), np.vecmat(x[:, 0], x)] if hasattr(np, "matvec") else x,
}
SPREADS = {
    "var": lambda x: [x.var(), np.var(x, 1, ddof=1), x[:1].var(0, ddof=2), x.var((0, 1), "f8", keepdims=True)],
    "std": lambda x: [x.std(), np.std(x, 0, ddof=0.5)],
}
VIEWS = {
    "reshape": lambda x: [np.reshape(x, (-1, 8)), x.reshape(2, 12), x.reshape(np.array([24])), x.flatten()],
    "ravel": lambda x: np.ravel(x.T),
    "transpose": lambda x: [x.reshape(2, 2, 6).transpose(2, 0, 1), np.transpose(x), x.transpose((1, 0))],
    "swapaxes": lambda x: x.swapaxes(0, -1),
    "split": lambda x: [*np.split(x, [2, -1, 9], 1), *np.split(x, 2)],
    "expand_dims": lambda x: np.expand_dims(x, (0, 2)),
    "squeeze": lambda x: x[:1].squeeze(),
    "broadcast_to": lambda x: np.broadcast_to(x[0], (2, 6)),
    "concatenate": lambda x: [np.concatenate([x, np.ones((1, 6), np.int8)]), np.concatenate((x, x > 0), None)],
    "stack": lambda x: [np.stack([x, x], -1), x[0, :2] * [x[1, 0], True]],
    "take_along_axis": lambda x: np.take_along_axis(x, x.argmax(1, keepdims=True), 1),
    "subscripts": lambda x: [x[::-1, None, 1:9:2], x[:, x.argmin(1)], x[np.array([-1, 2])], x[1, 2], *x[:2]],
    **{name: lambda x, name=name: np.asarray(getattr(np, name)(x)) for name in ("shape", "ndim", "size")},
}


@pytest.mark.parametrize(("dtype", "target"), on_targets([(t,) for t in TYPES], [("int64",)], 7))
def test_along_axes(dtype, target):
    compare(RANKS | VIEWS, [np.random.default_rng(0).permutation(edges(dtype)).reshape(4, 6)], target)
    # NumPy rounds a sum of halves at each term, in some directions; lanec does so once.
    compare(SUMS if np.dtype(dtype).itemsize == 2 and is_float(dtype) else SUMS | SPREADS, [tame(dtype, 1)], target)


def test_every_function_is_compared():
    assert FUNCTIONS.keys() <= {name.split()[0] for name in UNARY | BINARY | RANKS | SUMS | SPREADS | VIEWS}


def updated(x, y):
    x = x.copy()
    x += y
    return x


IMAGE = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
FLOATS = np.float32([3, 0.1, -2])
EXACT = {
    "a sum past 32 bits": (lambda x: (x.astype(np.int64) ** 2).sum(), np.full(16000, 1000, np.int16)),
    "a large image's sum": (lambda x: [x.sum(), ops.sum(x.ravel())], np.full((3000, 3000), 250, np.uint8)),
    "an image there and back": (lambda x: (x / 255 * 255).astype(np.uint8), IMAGE),
    "float64 keeps its digits": (lambda x: [(x.astype(float) + 1e9) - 1e9, (x + np.float64(1e9)) - 1e9], FLOATS),
    "a wide choice": (lambda x: [ops.where(x > 0, x, 0), np.where(x > 0, x, 0)], np.array([0.1, -1])),
    "Python's floats": (lambda x, a, b: x * ((a - b) * (1 - 0.999**a) / 1e-60 * 1e-60), FLOATS, 1e9 + 1, 1e9),
    "floats that are compared": (lambda x, a: np.where(a > 0.1, x, -x) * ((a > 0) + (a > 0)), FLOATS, 0.1 + 1e-12),
    "whole powers in float64": (
        lambda x, y: [np.log2(x), np.log10(y)],
        2.0 ** np.arange(-1074, 1024),
        10.0 ** np.arange(-22, 23),
    ),
    "halves overflow": (lambda x: [x * x / x, (x + 2048) - 2048, x.var()], np.float16([300, 1, -700])),
    "the other byte order": (
        lambda x, y: x * y + np.arange(3, dtype=">i2"),
        FLOATS.astype(">f4"),
        np.arange(3, dtype=">u8"),
    ),
    "updates keep their type": (lambda x, y: [updated(x, x), updated(y, np.ones(3) / 3)], IMAGE, FLOATS),
}


@pytest.mark.parametrize("case", EXACT.values(), ids=EXACT)
def test_to_the_bit(case):
    function, *args = case
    results = lanec.jit(function)(*args), function(*args)
    for got, expected in zip(*(x if isinstance(x, list) else [x] for x in results), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


TWOS, TENS = np.arange(-149, 128), np.arange(-37, 39)
# NumPy is no witness for these: its AVX-512 kernels miss some by a unit in the last place.
POWERS = {
    "log2": (np.log2, 2.0**TWOS, TWOS),
    "exp2": (np.exp2, TWOS, 2.0**TWOS),
    "log10": (np.log10, 10.0**TENS, TENS),
    "just below powers of ten": (lambda x: np.floor(np.log10(x)), 10 ** np.arange(1, 7) - 1, np.arange(6)),
    "just below powers of two": (lambda x: np.floor(np.log2(x)), 2 ** np.arange(1, 20) - 1, np.arange(19)),
}


@pytest.mark.parametrize(("function", "x", "expected"), POWERS.values(), ids=POWERS)
def test_whole_powers_are_exact(function, x, expected):
    np.testing.assert_array_equal(lanec.jit(lambda x: function(x))(np.float32(x)), np.float32(expected), strict=True)


class Labelled(np.ndarray):
    label = "metres"


def test_a_subclass_is_taken_only_if_it_computes_as_a_plain_array(tmp_path):
    double, mapped = lanec.jit(lambda x: x * 2, target="numpy"), np.memmap(tmp_path / "x", "f4", "w+", shape=3)
    mapped[:] = FLOATS
    for x in (FLOATS, mapped, FLOATS.view(Labelled)):
        np.testing.assert_array_equal(double(x), FLOATS * 2)
    with warnings.catch_warnings(action="ignore"):
        strange = np.ma.array(FLOATS, mask=[0, 1, 0]), np.matrix(FLOATS)
    for x in strange:
        uses = (double, double.handle, ops.sum, lambda x: lanec.jit(lambda y: y * x)(FLOATS))
        for use in uses:
            with pytest.raises(lanec.Error, match=rf"(?s)cannot trace a `{type(x).__name__}`.*{__file__}"):
                use(x)
        with pytest.raises(lanec.Error, match="cannot trace a"), lanec.trace() as t:
            t.store(x, 1)


def test_an_update_in_place_refuses_only_what_numpy_would_change_too():
    def halves(x):
        left, right = np.split(x * 2, 2)
        left += 1
        right *= left
        return right

    def through_a_view(x):
        row = (doubled := x * 2).T[0]
        row += 1
        return doubled

    x = np.float32([[1, 2], [3, 4]])
    np.testing.assert_array_equal(lanec.jit(halves, target="numpy")(x), halves(x))
    with pytest.raises(lanec.Error, match="shares memory"):
        lanec.jit(through_a_view)(x)


def test_a_trace_and_its_handle_keep_numpys_types():
    ids, out = np.array([100_000, -3]), np.zeros(2, np.uint8)
    with lanec.trace() as t:
        squares = t.input(ids) ** 2 * t.input(0.1)
        t.store(out, t.input(ids))
    np.testing.assert_array_equal(squares.numpy(), ids**2 * 0.1, strict=True)
    np.testing.assert_array_equal(t.handle(ids + 1, 0.3, ids, out), (ids + 1) ** 2 * 0.3, strict=True)
    np.testing.assert_array_equal(out, ids.astype(np.uint8))
    with pytest.raises(lanec.Error, match=r"argument 0 is i32\[2\], not i64\[2\]"):
        t.handle(np.int32(ids), 0.3, ids, out)


def test_a_target_without_64_bits_runs_what_it_can_and_leaves_the_rest_to_the_cpu(monkeypatch):
    monkeypatch.setattr("lanec.ir.target._registry", dict(lanec.ir.target._registry))
    lanec.register_target(lanec.Target("narrow", "lanec.lanes.backends.interpreted:InterpretedBackend"))
    jit, ids = partial(lanec.jit, target="narrow"), np.array([2, 0])

    def small(x, ids, t):
        return [x[ids] * (1 - t), ids == 2, x.argmax() + 1, (x > 0).sum()]

    with warnings.catch_warnings(action="error"):
        assert_numpys(jit(small)(FLOATS, ids, 0.5), small(FLOATS, ids, 0.5), "small")
    with pytest.warns(lanec.Notice, match="64 bits.*runs on the CPU"):
        assert_numpys(jit(lambda ids: ids * 2**31)(ids), ids * 2**31, "wide")
    with pytest.raises(lanec.Error, match="do not fit in int32"):
        jit(small)(FLOATS, ids << 40, 0.5)


def test_a_large_promotion_to_float64_says_that_it_is_slower():
    with pytest.warns(lanec.Notice, match="test_against_numpy.py.*make this float64"):
        lanec.jit(lambda x: x / np.sqrt(64), target="numpy")(np.ones(1 << 16, np.float32))
