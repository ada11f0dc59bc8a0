"""Ops that do nothing, and views that undo or repeat each other."""

from __future__ import annotations

from math import prod

from ..affine import bounds
from ..builder import Builder
from ..graph import Op, Range, StepGraph, Tensor, fixed_sizes
from ..job import Job
from ..ops import Broadcast, Concat, Literal, Map, Reshape, Slice, Transpose
from .rewrite import args_of, rewrite, under_views

# For each function, the value that leaves the other operand as it is, and the sides on which it may stand.
NEUTRAL = {"add": (0, (0, 1)), "sub": (0, (1,)), "mul": (1, (0, 1)), "div": (1, (1,)), "pow": (1, (1,))}


def remove_identities(graph: StepGraph, job: Job) -> StepGraph:
    def rule(builder: Builder, op: Op, old: Op) -> Tensor | None:
        result = _simplified(builder, op)
        if result is not None and old.output.role != "constant":
            job.matched(op.origin, f"`{op.label}` simplified")
        return result

    return rewrite(graph, rule)


def _simplified(builder: Builder, op: Op) -> Tensor | None:
    match op:
        case Map():
            return _map(builder, op)
        case Reshape(Tensor(op=Reshape(base)), shape) if op.output.rows is None:
            return builder.reshape(base, shape)
        case Broadcast(Tensor(op=Broadcast(base)), shape):
            return builder.broadcast(base, shape)
        case Transpose(Tensor(op=Transpose(base, first)), axes):
            return builder.transpose(base, [first[axis] for axis in axes])
        case Slice(x, axis) if isinstance(x.shape[axis], int):
            return _slice(builder, op)
        case Concat(parts, axis):
            filled = tuple(x for x in parts if x.shape[axis] != 0) or parts[:1]
            if len(filled) == 1:
                return filled[0]
            return builder.add(Concat(filled, axis)) if filled != parts else None
    return None


def _map(builder: Builder, op: Map) -> Tensor | None:
    args, shape = op.args, op.output.shape
    neutral, sides = NEUTRAL.get(op.fn, (0, ()))
    for side in sides:
        if _uniform(args[side]) == neutral:
            return builder.broadcast(args[1 - side], shape)
    if op.fn in ("neg", "not") and (inner := args_of(args[0], op.fn)):
        return inner[0]
    if op.fn == "where" and (choice := _uniform(args[0])) is not None:
        return builder.broadcast(args[1 if choice else 2], shape)
    narrow = tuple(x.op.x if isinstance(x.op, Broadcast) else x for x in args)
    if narrow != args:  # compute each distinct element once, and broadcast after
        return builder.broadcast(builder.add(Map(narrow, op.fn)), shape)
    return None


def _uniform(x: Tensor) -> float | None:
    """The value of every element of `x`, if it is a view of one literal number."""
    base = under_views(x)
    return base.op.value.item() if isinstance(base.op, Literal) and base.row_size == 1 else None


def _slice(builder: Builder, op: Slice) -> Tensor | None:
    axis, part, shape = op.axis, op.range, op.x.shape
    match op.x.op:
        case Slice(base, inner_axis, first) if inner_axis == axis:
            both = Range(first.start + part.start * first.step, first.step * part.step, part.size)
            return builder.slice(base, axis, both)
        case Concat(pieces, inner_axis) if inner_axis == axis:
            start = part.start
            for piece in pieces:
                ends, size = (start, start + (part.size - 1) * part.step), piece.shape[axis]
                if all(bounds(end)[0] >= 0 and bounds(size - end)[0] > 0 for end in ends):
                    return builder.slice(piece, axis, part._replace(start=start))
                start -= size
        case Reshape(base) if part.step == 1 and base.shape and base.shape[:-1] == shape[:axis]:
            # A slice of the first of some unflattened axes is one range of the flat axis.
            stride = prod(fixed_sizes(shape[axis + 1 :]))
            flat = builder.slice(base, axis, Range(part.start * stride, 1, part.size * stride))
            return builder.reshape(flat, op.output.shape)
    return None
