"""Keeps what a mask or a branch leaves out from the gradients.

Autograd sends zeros into the unchosen side of a `where`, and zero times an infinite derivative is NaN. So where a value
may be both left out and not finite, that product counts as zero.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lanec.ir.graph import Op, Tensor
from lanec.ir.ops import Attention, Gather, Literal, Map, Matmul, Matvec, Sweep

from .code import Value
from .idioms import Idiom, number

SINGULAR = ("div", "pow", "mod", "exp", "log", "log1p", "sqrt")  # finite operands can give an infinite value or slope
LINEAR = ("add", "sub", "neg", "where", "sum", "cumsum", "copy")  # their slopes do not depend on their operands
SELECTING = ("maximum", "minimum", "max", "min")
ALWAYS, SELECTED, MASKED = "always", "selected", "masked"  # otherwise, a value is needed on one side of a condition


def guarded_ops(ops: Sequence[Op], outputs: Iterable[Tensor], idioms: Mapping[Op, Idiom]) -> set[Op]:
    """The ops whose gradients need a guard."""

    def operands(op: Op) -> list[Tensor]:
        return [x for x in ([idioms[op].x] if op in idioms else op.inputs) if x.dtype == "f32"]

    needs: dict[Tensor, set[Any]] = defaultdict(set, {x: {ALWAYS} for x in outputs})
    around: dict[Tensor, set[Any]] = defaultdict(set)  # by condition: when the `where`s on it are needed
    optional = {inner for op in ops for inner in op.inner}
    for op in reversed(ops):
        need = {ALWAYS} if op.writes else _merged(needs[op.output], around)
        if need and ALWAYS not in need:
            optional.add(op)
        if op.label == "where" and need:
            condition, *sides = op.inputs
            around[condition] |= need
            for side, x in enumerate(sides):
                needs[x].add((condition, side))
            continue
        if need and op not in idioms and (op.label in SELECTING or isinstance(op, Gather | Sweep)):
            need = {MASKED} if isinstance(op, Sweep) else need - {ALWAYS} | {SELECTED}
        elif isinstance(op, Matmul | Matvec | Attention) and SELECTED in need:
            need = {ALWAYS}
        for x in operands(op):
            needs[x] |= need

    unbounded: set[Tensor] = set()  # these may not be finite where they are left out
    fills: set[Tensor] = set()  # these may hold a mask's infinite fill
    guarded = set()
    for op in (each for outer in ops for each in (*outer.inner, outer)):
        inputs = operands(op)
        if isinstance(op, Literal) and not np.isfinite(op.value).all():
            fills.add(op.output)
        filled = not fills.isdisjoint(inputs) and op not in idioms
        if filled and (op.shown or op.label in (*LINEAR, *SELECTING, "mul", "div")):
            fills.add(op.output)
        risky = op in optional and (
            _is_singular(op, idioms) or any(x in unbounded or x.role == "parameter" for x in inputs)
        )
        if risky:
            unbounded.add(op.output)
        curved = op in idioms or not (op.shown or op.label in LINEAR)
        if curved and (risky or (filled and op.label in ("mul", "div", "pow"))):
            guarded.add(op)
    return guarded


def _merged(need: set[Any], around: dict[Tensor, set[Any]]) -> set[Any]:
    """What both sides of a condition need is needed whenever the choice is."""
    done: set[Tensor] = set()
    while both := {x[0] for x in need if isinstance(x, tuple) and (x[0], 1 - x[1]) in need} - done:
        done |= both
        need = need.union(*(around[condition] for condition in both))
    return {x for x in need if not isinstance(x, tuple) or x[0] not in done} or need


def _is_singular(op: Op, idioms: Mapping[Op, Idiom]) -> bool:
    if op in idioms:
        return idioms[op].function is torch.rsqrt
    return isinstance(op, Map) and op.fn in SINGULAR and not (op.fn == "div" and number(op.args[1]))


class _WithoutNans(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: Value) -> Value:
        return x.view_as(x)

    @staticmethod
    def backward(context: Any, gradient: Value) -> Value:
        return torch.where(gradient.isnan(), 0, gradient)


def guard(x: Value, *others: Value) -> Value:
    """An operand whose gradient drops NaNs, before it is summed over the axes along which it broadcasts."""
    return _WithoutNans.apply(torch.broadcast_tensors(x, *others)[0]) if x.requires_grad else x


def finite_part(x: Value) -> Value:
    return torch.where(x.isfinite(), x, 0)


def unless_infinite(safe: Value, true: Value) -> Value:
    """A matmul's true result, with the gradient of the one that took only its operands' finite parts."""
    return torch.where(true.isfinite(), safe + (true - safe).detach(), true.detach())
