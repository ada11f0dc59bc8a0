"""What a case is, how one is written, and how a target is held to it. The table is in cases.py."""

import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pytest

from lanec.base.errors import Error

CONTEXT = 16  # what every case is lifted with
TYPES = {"float32": ": f32", "int64": ": i64"}


@dataclass
class Call:
    step: str
    args: list
    expected: list = field(default_factory=list)  # an array for each result
    fails: str | None = None  # words of the error, if the call must fail and leave the state as it was
    labels: list = field(default_factory=list)  # what to call each result in a failure


@dataclass
class Case:
    """A program, and calls that are made in order on one sequence."""

    name: str
    text: str
    calls: list[Call]
    weights: dict = field(default_factory=dict)

    def check(self, run):
        """`run(step, args)` gives the step's results as a list of arrays, or raises `Error`."""
        for call in self.calls:
            args = [as_array(arg) for arg in call.args]
            if call.fails:
                with pytest.raises(Error) as failure:
                    run(call.step, args)
                assert call.fails in str(failure.value)
                continue
            results = run(call.step, args)
            assert len(results) == len(call.expected)
            for at, (result, expected) in enumerate(zip(results, map(as_array, call.expected), strict=True)):
                label = call.labels[at] if call.labels else f"result {at} of {call.step}{tuple(call.args)}"
                assert (result.dtype, result.shape) == (expected.dtype, expected.shape), label
                if expected.dtype == np.float32:
                    np.testing.assert_allclose(result, expected, rtol=2e-5, atol=2e-5, err_msg=label)
                else:
                    np.testing.assert_array_equal(result, expected, err_msg=label)


class Wide(NamedTuple):
    """Integers that are `i64`. Others are `i32`."""

    values: object


def as_array(value):
    if isinstance(value, Wide):
        return np.asarray(value.values, np.int64)
    array = np.asarray(value)
    return array.astype({"f": np.float32, "i": np.int32, "b": np.bool_}[array.dtype.kind])


def normal(seed, *shape):
    """Seeded f32 values, held as f64 so that the formulas in the tests round less than any target."""
    return np.random.default_rng(zlib.crc32(seed.encode())).normal(size=shape).astype(np.float32).astype(np.float64)


def parameter(name, value, rows=()):
    array = as_array(value)
    dims = [*(["T"] if name in rows else array.shape[:1]), *array.shape[1:]]
    return f"{name}[{', '.join(map(str, dims))}]{TYPES.get(array.dtype.name, '')}"


def expressions(name, results, *, weights=None, above="", **args):
    """A case whose one step returns each expression in `results`, which maps it to its expected value."""
    return _case(name, [(args, results)], (), weights or {}, above)


def over_rows(name, results, *, counts=(1, 2, 5), fixed=None, weights=None, above="", **args):
    """The same for parameters led by `T`, cut to each of `counts`. `results` is a function of them."""
    cuts = [{key: np.asarray(value)[:count] for key, value in args.items()} for count in counts]
    return _case(name, [(cut | (fixed or {}), results(**cut)) for cut in cuts], args, weights or {}, above)


def _case(name, runs, rows, weights, above):
    args, results = runs[0]
    weights = {key: as_array(value) for key, value in weights.items()}
    lines = [f"tensor {key}{list(w.shape)}{': i32' * (w.dtype == np.int32)}" for key, w in weights.items()]
    lines += [above, f"step run({', '.join(parameter(key, value, rows) for key, value in args.items())}) {{"]
    lines += ["  return (", *(f"    {expression}," for expression in results), "  )", "}"]
    calls = [Call("run", list(args.values()), list(results.values()), labels=list(results)) for args, results in runs]
    return Case(name, "\n".join(lines) + "\n", calls, weights)
