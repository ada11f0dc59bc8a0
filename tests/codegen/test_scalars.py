"""`scalars.h` against NumPy in float64, with fused multiply-adds and without."""

import ctypes
import math

import ml_dtypes
import numpy as np
import pytest
from machines import ON_HOST, SETS

from lanec.codegen.cpu.toolchain import Toolchain, find_compiler

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

BOUNDS = {  # the exact function, and the largest error in units of the result's last place
    "exp": (np.exp, 2),
    "log": (np.log, 4),
    "log1p": (np.log1p, 5),
    "tanh": (np.tanh, 4),
    "erf": (np.vectorize(math.erf), 5),
}
CALLS = {name: f"lc_{name}(x)" for name in [*BOUNDS, "decay", "bf16"]}
CALLS |= {f"{name}": f"lc_{name}_f32(x, y)" for name in ("maximum", "minimum", "mod", "floordiv")}
CALLS |= {"to_half": "lc_float(lc_to_half(x))", "from_half": "lc_from_half(lc_bits(x))"}
CALLS |= {"to_i32": "lc_float(lc_to_i32(x))"}
SOURCE = '#include "scalars.h"\n' + "".join(
    f"""
    LC_INLINE float of_{name}(float x, float y) {{ return {call}; }}
    __attribute__((noinline)) static float lone_{name}(float x, float y) {{ return of_{name}(x, y); }}
    void vector_{name}(float *x, float *y, long n) {{
        LC_SIMD for (long i = 0; i < n; i++) x[i] = of_{name}(x[i], y[i]);
    }}
    void scalar_{name}(float *x, float *y, long n) {{ for (long i = 0; i < n; i++) x[i] = lone_{name}(x[i], y[i]); }}
    """
    for name, call in CALLS.items()
)

SPECIAL = np.float32([0, 1e-45, 1e-38, 0.3, 0.5, 1, 2, 3, 12, 85, 88.7, 89, 104, 200, 2**31, 3.4e38, np.inf, np.nan])
SPECIAL = np.concatenate([SPECIAL, -SPECIAL])
EVERY_SIZE = np.arange(0, 2**32, 20011).astype(np.uint32).view(np.float32)
VALUES = np.concatenate([SPECIAL, EVERY_SIZE, *(np.linspace(-end, end, 100_001, dtype="f4") for end in (2, 110))])


@pytest.fixture(scope="module", params=ON_HOST)
def apply(request):
    """Each call also checks that a vectorised loop and a scalar one give the same bits."""
    library = ctypes.CDLL(str(Toolchain(find_compiler(), SETS[request.param]).kernels(SOURCE)))

    def apply(name, x, y=None):
        vector, scalar, y = x.copy(), x.copy(), x if y is None else y
        for form, out in {"vector": vector, "scalar": scalar}.items():
            library[f"{form}_{name}"](out.ctypes, y.ctypes, ctypes.c_long(len(x)))
        assert_same(vector, scalar)
        return vector

    return apply


def assert_same(got, expected):
    """Bit for bit, but any NaN will do."""
    same = (got.view(f"u{got.itemsize}") == expected.view(f"u{got.itemsize}")) | (np.isnan(got) & np.isnan(expected))
    assert same.all(), (got[~same][:5], expected[~same][:5])


def assert_close(got, exact, places):
    rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    assert_same(got[~finite], rounded[~finite])
    assert (np.abs(got - exact) / np.spacing(np.abs(rounded)))[finite].max() <= places


@pytest.mark.parametrize("name", BOUNDS)
def test_error_bounds(apply, name):
    exact, places = BOUNDS[name]
    assert_close(apply(name, VALUES), exact(VALUES.astype(np.float64)), places)


def test_softmax_weights_are_exp_until_they_are_zero(apply):
    x = VALUES[~(VALUES > 0)]
    got = apply("decay", x)
    assert_close(got[~(x < -85)], np.exp(x[~(x < -85)].astype(np.float64)), 2)
    assert not got[x < -85].any()


def test_every_half_widens_exactly(apply):
    bits = np.arange(2**16, dtype=np.uint32)
    assert_same(apply("from_half", bits.view(np.float32)), bits.astype(np.uint16).view(np.float16).astype(np.float32))


def test_narrowing_at_every_half_and_every_tie(apply):
    tops = np.arange(2**20, dtype=np.uint32) << 12  # the bits that are kept, and the one below
    x = np.concatenate([tops, tops + 1, tops - 1]).view(np.float32)
    assert_same(apply("to_half", x).view(np.uint32).astype(np.uint16).view(np.float16), x.astype(np.float16))
    assert_same(apply("bf16", x), x.astype(ml_dtypes.bfloat16).astype(np.float32))


def test_integers_truncate_and_saturate(apply):
    expected = np.nan_to_num(VALUES.astype(np.float64)).clip(-(2**31), 2**31 - 1).astype(np.int32)
    np.testing.assert_array_equal(apply("to_i32", VALUES).view(np.int32), expected)


@pytest.mark.parametrize(
    ("name", "exact"),
    {"maximum": np.maximum, "minimum": np.minimum, "mod": np.mod, "floordiv": np.floor_divide}.items(),
)
def test_pairs_as_in_numpy(apply, name, exact):
    x, y = (grid.ravel() for grid in np.meshgrid(SPECIAL, SPECIAL))
    # Past 2^22, a quotient's rounding can move its floor by one.
    np.testing.assert_allclose(apply(name, x, y), exact(x, y), 2.0**-22 * (name == "floordiv"))
