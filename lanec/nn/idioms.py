"""Finds the functions that torch has in one piece. Spelt out, they would save more tensors, and overflow."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import permutations
from math import inf, isclose, pi, sqrt
from typing import Any, NamedTuple

import torch

from lanec.ir.graph import Op, Tensor
from lanec.ir.ops import Literal, Reduce

from .code import Value

COMMUTATIVE = ("add", "mul", "maximum", "eq")


class Idiom(NamedTuple):
    function: Callable[..., Value]
    x: Tensor
    args: tuple[Any, ...] = ()


def number(x: Tensor) -> Any:
    """The value of a scalar literal, or else none."""
    return x.op.value.item() if isinstance(x.op, Literal) and not x.shape else None


def sigmoid_of_negative(x: Value) -> Value:
    return torch.sigmoid(-x)


def gelu(x: Value) -> Value:
    """torch's kernel overflows near the largest float. Its gradient does not read the result."""
    y = torch.nn.functional.gelu(x)
    if not torch.compiler.is_compiling():
        y.detach().clamp_max_(x.detach().abs())
    return y


def gelu_tanh(x: Value) -> Value:
    return torch.nn.functional.gelu(x, approximate="tanh")


def rms_norm(x: Value, axis: int, eps: float) -> Value:
    if axis != -1:
        return rms_norm(x.movedim(axis, -1), -1, eps).movedim(-1, axis)
    return torch.nn.functional.rms_norm(x, x.shape[-1:], eps=eps)


def softmax(x: Value, axis: int) -> Value:
    empty = x.detach().amax(axis, keepdim=True) == -inf
    return x.masked_fill(empty, 0).softmax(axis).masked_fill(empty, 0)


# An op's label and its operands. A string names any tensor, and a number is that literal.
_CUBIC = ("add", "x", ("mul", 0.044715, ("mul", ("mul", "x", "x"), "x")))
ELEMENTWISE = (
    (torch.nn.functional.silu, ("div", "x", ("add", 1, ("exp", ("neg", "x"))))),
    (torch.sigmoid, ("div", 1, ("add", 1, ("exp", ("neg", "x"))))),
    (sigmoid_of_negative, ("div", 1, ("add", 1, ("exp", "x")))),
    (torch.nn.functional.softplus, ("add", ("maximum", "x", 0), ("log1p", ("exp", ("neg", ("abs", "x")))))),
    (gelu, ("mul", ("mul", 0.5, "x"), ("add", 1, ("erf", ("mul", "x", sqrt(0.5)))))),
    (gelu_tanh, ("mul", ("mul", 0.5, "x"), ("add", 1, ("tanh", ("mul", sqrt(2 / pi), _CUBIC))))),
    (torch.rsqrt, ("div", 1, ("sqrt", "x"))),
)
RMS_NORM = ("mul", "x", ("div", 1, ("sqrt", ("add", ("div", ("sum", ("mul", "x", "x")), "count"), "eps"))))
_TERMS = ("exp", ("sub", "x", ("where", ("eq", ("max", "x"), -inf), 0, ("max", "x"))))
SOFTMAX = ("div", _TERMS, ("maximum", ("sum", _TERMS), 1))


def find_idioms(ops: Sequence[Op], scope: Mapping[Op, object]) -> dict[Op, Idiom]:
    """By each one's last op. All of its ops lie in one `scope`."""
    found = ((op, next(_idioms(op, scope), None)) for op in ops if op.label in ("div", "add", "mul"))
    return {op: idiom for op, idiom in found if idiom and op.output.dtype == "f32"}


def _idioms(op: Op, scope: Mapping[Op, object]) -> Iterator[Idiom]:
    def matches(pattern: Any) -> Iterator[dict[str, Any]]:
        return _matches([pattern], [op.output], {}, lambda inner: scope.get(inner) is scope.get(op))

    for function, pattern in ELEMENTWISE:
        yield from (Idiom(function, names["x"]) for names in matches(pattern))
    for names in matches(RMS_NORM):
        x, axis, eps = names["x"], names["axis"], number(names["eps"])
        if number(names["count"]) == x.shape[axis] != 0 and eps is not None and eps > 0:
            yield Idiom(rms_norm, x, (axis, eps))
    yield from (Idiom(softmax, names["x"], (names["axis"],)) for names in matches(SOFTMAX))


def _matches(
    patterns: Sequence[Any], tensors: Sequence[Tensor], names: dict[str, Any], in_scope: Callable[[Op], bool]
) -> Iterator[dict[str, Any]]:
    if not patterns:
        yield names
        return
    (pattern, *patterns), (x, *tensors) = patterns, tensors
    if isinstance(pattern, str):
        if names.get(pattern, x) is x:
            yield from _matches(patterns, tensors, names | {pattern: x}, in_scope)
    elif not isinstance(pattern, tuple):
        if number(x) is not None and isclose(number(x), pattern, rel_tol=1e-7):
            yield from _matches(patterns, tensors, names, in_scope)
    elif (op := x.op) and op.label == pattern[0] and in_scope(op):
        if isinstance(op, Reduce):
            axis = op.axis - len(x.shape)
            if names.get("axis", axis) != axis:
                return
            names = names | {"axis": axis}
        for inputs in permutations(op.inputs) if op.label in COMMUTATIVE else [op.inputs]:
            yield from _matches([*pattern[1:], *patterns], [*inputs, *tensors], names, in_scope)
