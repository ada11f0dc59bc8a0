"""The elementwise functions of the `map` primitive."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .graph import DType

FLOAT: tuple[DType, ...] = ("f32", "f64")
INTEGER: tuple[DType, ...] = ("i32", "i64")
NUMBER: tuple[DType, ...] = (*FLOAT, *INTEGER)
ANY: tuple[DType, ...] = (*NUMBER, "bool")


class Scalar(NamedTuple):
    arity: int
    takes: tuple[DType, ...]  # all operands share one of these types; `where` takes a bool before them
    meaning: Callable[..., np.ndarray]
    gives: DType | None = None  # none: the operands' type


def _to_i32(x: np.ndarray) -> np.ndarray:
    """Truncates a float toward zero: values out of range saturate, and NaN gives 0. An i64 wraps."""
    if x.dtype.kind == "f":
        x = np.clip(np.nan_to_num(x.astype(np.float64)), -(2**31), 2**31 - 1)
    return x.astype(np.int32)


def _to_i64(x: np.ndarray) -> np.ndarray:
    """Truncates a float toward zero. Values out of range, and NaN, give 0."""
    return np.where(np.abs(x) < 2.0**63, x, 0) if x.dtype.kind == "f" else x


def bf16_bits(x: np.ndarray) -> np.ndarray:
    """Rounds to the nearest, ties to even. ml_dtypes could, but importing it takes longer than a warm start may."""
    bits = np.asarray(x, np.float32).view(np.uint32)
    with np.errstate(over="ignore"):
        return np.where(np.isnan(x), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def _power(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """An integer to a negative power gives 0."""
    return np.power(x, y) if x.dtype.kind == "f" else np.where(y < 0, 0, np.power(x, np.maximum(y, 0)))


SCALARS: dict[str, Scalar] = {
    "add": Scalar(2, NUMBER, np.add),
    "sub": Scalar(2, NUMBER, np.subtract),
    "mul": Scalar(2, NUMBER, np.multiply),
    "div": Scalar(2, FLOAT, np.divide),
    "floordiv": Scalar(2, NUMBER, np.floor_divide),
    "mod": Scalar(2, NUMBER, np.mod),
    "pow": Scalar(2, NUMBER, _power),
    "minimum": Scalar(2, NUMBER, np.minimum),
    "maximum": Scalar(2, NUMBER, np.maximum),
    "neg": Scalar(1, NUMBER, np.negative),
    "abs": Scalar(1, NUMBER, np.abs),
    "exp": Scalar(1, FLOAT, np.exp),
    "log": Scalar(1, FLOAT, np.log),
    "log1p": Scalar(1, FLOAT, np.log1p),
    "sqrt": Scalar(1, FLOAT, np.sqrt),
    "sin": Scalar(1, FLOAT, np.sin),
    "cos": Scalar(1, FLOAT, np.cos),
    "tanh": Scalar(1, FLOAT, np.tanh),
    "erf": Scalar(1, FLOAT, np.vectorize(math.erf, otypes=[np.float64])),
    "floor": Scalar(1, FLOAT, np.floor),
    "ceil": Scalar(1, FLOAT, np.ceil),
    "round": Scalar(1, FLOAT, np.rint),
    "f16": Scalar(1, ("f32",), lambda x: x.astype(np.float16)),
    "bf16": Scalar(1, ("f32",), lambda x: (bf16_bits(x).astype(np.uint32) << 16).view(np.float32)),
    "eq": Scalar(2, ANY, np.equal, "bool"),
    "ne": Scalar(2, ANY, np.not_equal, "bool"),
    "lt": Scalar(2, NUMBER, np.less, "bool"),
    "le": Scalar(2, NUMBER, np.less_equal, "bool"),
    "and": Scalar(2, ("bool",), np.logical_and),
    "or": Scalar(2, ("bool",), np.logical_or),
    "not": Scalar(1, ("bool",), np.logical_not),
    "bitwise_and": Scalar(2, INTEGER, np.bitwise_and),
    "bitwise_or": Scalar(2, INTEGER, np.bitwise_or),
    "bitwise_xor": Scalar(2, INTEGER, np.bitwise_xor),
    # A count that is negative, or is the width or more, shifts all the bits out.
    "left_shift": Scalar(2, INTEGER, np.left_shift),
    "right_shift": Scalar(2, INTEGER, np.right_shift),
    "where": Scalar(3, ANY, np.where),
    "f32": Scalar(1, ANY, lambda x: x, "f32"),
    "i32": Scalar(1, ANY, _to_i32, "i32"),
    "f64": Scalar(1, ANY, lambda x: x, "f64"),
    "i64": Scalar(1, ANY, _to_i64, "i64"),
}
