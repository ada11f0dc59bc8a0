"""Ops that do nothing, and views that undo or repeat each other."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from ..builder import Builder
from ..graph import Op, Range, StepGraph, Tensor, literal_value
from ..job import Job
from .rewrite import again, made_by, rewrite, under_views

# For each function, the value that leaves the other operand as it is, and the sides on which it may stand.
NEUTRAL = {"add": (0, (0, 1)), "sub": (0, (1,)), "mul": (1, (0, 1)), "div": (1, (1,)), "pow": (1, (1,))}


def remove_identities(graph: StepGraph, job: Job) -> StepGraph:
    def rule(builder: Builder, op: Op, inputs: tuple[Tensor, ...]) -> Tensor | None:
        result = RULES[op.kind](builder, op, inputs) if op.kind in RULES else None
        if result is not None and op.output.role != "constant":
            job.matched(op.origin, f"`{op.label}` simplified")
        return result

    return rewrite(graph, rule)


def _map(builder: Builder, op: Op, inputs: tuple[Tensor, ...]) -> Tensor | None:
    shape = op.output.shape
    neutral, sides = NEUTRAL.get(op.label, (0, ()))
    for side in sides:
        if _uniform(inputs[side]) == neutral:
            return builder.broadcast(inputs[1 - side], shape)
    if op.label in ("neg", "not") and (inner := made_by(inputs[0], op.label)):
        return inner.inputs[0]
    if op.label == "where" and (choice := _uniform(inputs[0])) is not None:
        return builder.broadcast(inputs[1 if choice else 2], shape)
    narrow = tuple(spread.inputs[0] if (spread := made_by(x, "broadcast")) else x for x in inputs)
    if narrow != inputs:  # compute each distinct element once, and broadcast after
        return builder.broadcast(again(builder, op, narrow), shape)
    return None


def _uniform(x: Tensor) -> float | None:
    """The value of every element of `x`, if it is a view of one literal number."""
    literal = made_by(under_views(x), "literal")
    return literal_value(literal).item() if literal and literal.output.row_size == 1 else None


def _reshape(builder: Builder, op: Op, inputs: tuple[Tensor, ...]) -> Tensor | None:
    inner = made_by(inputs[0], "reshape")
    return builder.reshape(inner.inputs[0], op.output.shape) if inner and op.output.rows is None else None


def _broadcast(builder: Builder, op: Op, inputs: tuple[Tensor, ...]) -> Tensor | None:
    inner = made_by(inputs[0], "broadcast")
    return builder.broadcast(inner.inputs[0], op.output.shape) if inner else None


def _transpose(builder: Builder, op: Op, inputs: tuple[Tensor, ...]) -> Tensor | None:
    inner = made_by(inputs[0], "transpose")
    return builder.transpose(inner.inputs[0], [inner.attrs["axes"][a] for a in op.attrs["axes"]]) if inner else None


def _concat(builder: Builder, op: Op, inputs: tuple[Tensor, ...]) -> Tensor | None:
    parts = [x for x in inputs if x.shape[op.attrs["axis"]] != 0] or [inputs[0]]
    if len(parts) == 1:
        return parts[0]
    return again(builder, op, parts) if len(parts) < len(inputs) else None


def _slice(builder: Builder, op: Op, inputs: tuple[Tensor, ...]) -> Tensor | None:
    axis, part, inner = op.attrs["axis"], op.attrs["range"], inputs[0].op
    if inner is None or not isinstance(inputs[0].shape[axis], int):
        return None
    base = inner.inputs[0] if inner.inputs else inputs[0]
    if inner.kind == "slice" and inner.attrs["axis"] == axis:
        first = inner.attrs["range"]
        return builder.slice(
            base, axis, Range(first.start + part.start * first.step, first.step * part.step, part.size)
        )
    if inner.kind == "concat" and inner.attrs["axis"] == axis:
        start = part.start
        for piece in inner.inputs:
            if all(0 <= end < piece.shape[axis] for end in (start, start + (part.size - 1) * part.step)):
                return builder.slice(piece, axis, part._replace(start=start))
            start -= piece.shape[axis]
    if inner.kind == "reshape" and part.step == 1 and base.shape and base.shape[:-1] == inputs[0].shape[:axis]:
        # A slice of the first of some unflattened axes is one stretch of the flat axis.
        stride = prod(inputs[0].shape[axis + 1 :])
        stretch = builder.slice(base, axis, Range(part.start * stride, 1, part.size * stride))
        return builder.reshape(stretch, op.output.shape)
    return None


RULES: dict[str, Callable[[Builder, Op, tuple[Tensor, ...]], Tensor | None]] = {
    "map": _map,
    "reshape": _reshape,
    "broadcast": _broadcast,
    "transpose": _transpose,
    "concat": _concat,
    "slice": _slice,
}
