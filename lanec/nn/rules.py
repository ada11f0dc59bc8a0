"""The instructions for each op."""

from __future__ import annotations

import operator
from itertools import pairwise

import torch

from lanec.ir.batching.ops import Append, Bounded, Guarded, Latest, Ring
from lanec.ir.batching.positions import POS, extremes
from lanec.ir.constants import stored_behind
from lanec.ir.graph import Op, Tensor, viewed
from lanec.ir.interpreter import Constants
from lanec.ir.ops import (
    Attention,
    Broadcast,
    Check,
    Concat,
    Copy,
    Count,
    Cumsum,
    Gather,
    Iota,
    Literal,
    Lookup,
    Map,
    Matmul,
    Matvec,
    Reduce,
    Require,
    Reshape,
    Rfft,
    Slice,
    Sweep,
    TopK,
    Transpose,
    Windows,
    Write,
)
from lanec.ir.passes.rewrite import under_views
from lanec.ir.recurrences.ops import OverTime

from . import functions as f
from . import state, unchosen
from .attention import lower_attention
from .code import SELF, Slot
from .elementwise import FUNCTIONS, TAKE_NUMBERS, to_float
from .experts import lower_routed
from .idioms import number
from .layers import call
from .lowering import Lowering
from .scans import lower_over_time

LARGEST_HALF = 65504


def lower_op(code: Lowering, op: Op) -> Slot | None:
    """The op's output, unless it is a check."""
    shape, value = op.output.shape, code.value
    rank = len(shape)
    if idiom := code.idioms.get(op):
        return code.emit(idiom.function, _guarded(code, op, value(idiom.x)), *idiom.args)
    match op:
        case Literal():
            values = op.value.item() if op.value.size == 1 else tuple(op.value.ravel().tolist())
            return code.emit(f.literal, code.like, values, op.dtype, *shape)
        case Iota():
            return code.emit(f.iota, code.like, code.size(shape[0]))
        case Count():
            return code.emit(f.literal, code.like, code.size(op.value), "i32")
        case Map():
            return _map(code, op)
        case Broadcast() | Reshape():
            function = f.broadcast if isinstance(op, Broadcast) else f.reshape
            return code.emit(function, value(op.x), len(op.x.shape), *code.sizes(shape))
        case Transpose():
            return code.emit(f.transpose, value(op.x), op.axes)
        case Slice():
            return _slice(code, op)
        case Windows():
            count, axis = code.size(op.count), op.axis - rank + 1
            return code.emit(f.windows, value(op.x), axis, count, op.size, op.stride, op.dilation)
        case Concat():
            return code.emit(f.concat, op.axis - rank, rank, *map(value, op.parts))
        case Gather():
            return _gather(code, op.x, op.ids, op.axis)
        case Lookup():
            return _gather(code, op.matrix, (op.ids,), 0)
        case Copy():
            return value(op.x)
        case Reduce():
            return code.emit(f.reduce, _guarded(code, op, value(op.x)), op.fn, op.axis - rank)
        case Cumsum():
            return code.emit(f.cumsum, value(op.x), op.axis - rank)
        case TopK():
            return code.emit(f.top_k, value(op.x), op.k, op.axis - rank)
        case Sweep():
            return _sweep(code, op)
        case Rfft():
            return code.emit(f.rfft, value(op.x))
        case Matvec() | Matmul() | Attention():
            return _matmul(code, op)
        case Write():
            return _write(code, op)
        case OverTime():
            return lower_over_time(code, op)
        case Guarded():
            return code.emit(state.guarded, value(op.x), _own_row(code, op))
        case Bounded():  # its readers look no further
            return value(op.x)
        case Latest():
            return code.emit(state.with_row, value(op.x), value(op.own), _own_row(code, op))
        case Ring():
            history = code.emit(state.ring_history, value(op.x), code.rows(op.value), code.length)
            return code.emit(state.ring_at, history, value(op.pos), shape[0], op.lag)
        case Check() if not _always_holds(code, op):
            code.emit_many(0, f.check, value(op.x), op.low, op.high, op.message, op.hint, op.origin)
        case Require():
            code.emit_many(0, f.require, code.size(op.value), op.exact, op.message, op.hint, op.origin)
        case _:
            assert isinstance(op, Check), op
    return None


def _guarded(code: Lowering, op: Op, slot: Slot, *others: Slot) -> Slot:
    return code.emit(unchosen.guard, slot, *others) if op in code.guarded else slot


def _map(code: Lowering, op: Map) -> Slot:
    if op.fn == "add" and not code.standard.biases.isdisjoint(op.args):  # its `Linear` has added it
        return next(code.value(x) for x in op.args if x not in code.standard.biases)
    rank, first = len(op.output.shape), op.fn == "where"
    args: list = [code.aligned(x, rank) for x in op.args]
    if op.fn == "f32":
        return code.emit(to_float, args[0], code.like)
    numbers = [at for at, x in enumerate(op.args) if at >= first and x.dtype == "f32" and number(x) is not None]
    slots = args[:]
    if op.fn in TAKE_NUMBERS and len(numbers) == 1 and not LARGEST_HALF < abs(number(op.args[numbers[0]])) < torch.inf:
        args[numbers[0]] = number(op.args[numbers[0]])
        del slots[numbers[0]]
    return code.emit(FUNCTIONS[op.fn], *(_guarded(code, op, x, *slots) if x in slots else x for x in args))


def _slice(code: Lowering, op: Slice) -> Slot:
    """Slices that lie side by side are one `split`, whose gradient needs no tensors of zeros."""
    axis, (start, step, _) = op.axis - len(op.x.shape), op.range
    size, count = op.x.shape[axis], op.output.shape[axis]
    slices = (x for x in code.graph.step.users.get(op.x, ()) if isinstance(x, Slice) and x.axis == op.axis)
    ranges = [(x.range.start, x.output.shape[axis]) for x in slices if x.range.step == 1]
    spans = {(a, a + n) for a, n in ranges if isinstance(a, int) and isinstance(n, int) and n}
    if len(spans) > 1 and step == 1 and isinstance(size, int):
        pieces = list(pairwise(sorted({0, size}.union(*spans))))
        if (span := (start, start + count)) in pieces:
            sizes = tuple(end - first for first, end in pieces)
            return code.emit_many(len(sizes), f.split, code.value(op.x), sizes, axis)[pieces.index(span)]
    return code.emit(f.part, code.value(op.x), axis, code.size(start), step, code.size(count))


def _gather(code: Lowering, x: Tensor, ids: tuple[Tensor, ...], axis: int) -> Slot:
    rank, view = max(len(index.shape) for index in ids), x.op
    if x in code.standard.weights:
        return _called(code, x, code.emit(f.clamp, code.value(ids[0]), x.shape[0]))
    if isinstance(view, Guarded) and axis == 0 and len(ids) == 1:  # no position needs a whole cache of its own
        index = code.emit(f.clamp, code.rows(ids[0]), next(iter(viewed(view.x))).storage.shape[0])
        chosen = code.emit(f.gather, code.value(view.x), len(x.shape), 0, rank, index)
        return code.emit(state.up_to, chosen, index, _own_row(code, view), len(x.shape) - 1)
    return code.emit(f.gather, code.value(x), len(x.shape), axis, rank, *(code.aligned(index, rank) for index in ids))


def _called(code: Lowering, weight: Tensor, x: Slot) -> Slot:
    path = code.standard.weights[weight]
    code.path = path[:-1]
    return code.emit(call, SELF, path, 0, x)


def _matmul(code: Lowering, op: Matvec | Matmul | Attention) -> Slot:
    operands = [op.q] if isinstance(op, Attention) else [op.vector] if isinstance(op, Matmul) else op.inputs
    slots = [code.aligned(x, len(x.shape)) for x in operands]
    if isinstance(op, Matvec) and len(op.matrix.shape) + (op.matrix.role != "constant") > 2:
        slots = [code.aligned(op.matrix, len(op.output.shape) + 1), code.aligned(op.vector, len(op.output.shape))]
    elif not isinstance(op, Matvec):
        slots = [code.rows(operands[0])]

    def product(*slots: Slot) -> Slot:
        if isinstance(op, Attention):
            result = lower_attention(code, op, slots[0])
            return code.emit(operator.getitem, result, (0, 0)) if op.output.role == "constant" else result
        if isinstance(op, Matvec):
            return code.emit(f.matvec, *slots)
        if op.matrix in code.standard.weights:
            return _called(code, op.matrix, slots[0])
        if not op.ids:
            return code.emit(f.matvec, code.value(op.matrix), slots[0])
        if op.ids[0].role != "constant":
            return lower_routed(code, op, slots[0])
        return code.emit(f.matvec, _gather(code, op.matrix, op.ids, 0), slots[0])

    if op not in code.guarded:
        return product(*slots)
    safe = product(*(code.emit(unchosen.finite_part, slot) for slot in slots))
    return code.emit(unchosen.unless_infinite, safe, product(*slots))


def _sweep(code: Lowering, op: Sweep) -> Slot:
    rank, pos = len(op.x.shape), {POS: code.aligned(op.pos, len(op.x.shape))}
    first, end = code.size(op.first, **pos), code.size(op.end, **pos)
    inside = code.emit(f.between, code.like, first, end, rank - op.axis - 1, code.size(op.x.shape[op.axis]))
    args = code.rows(op.x), inside, code.value(op.rest), op.fn, op.axis - rank, op.k
    return code.emit(f.stack, -rank - 1, *code.emit_many(2, f.sweep, *args)) if op.k else code.emit(f.sweep, *args)


def _own_row(code: Lowering, op: Bounded | Latest) -> Slot:
    return code.value(op.pos) if op.every == 1 else code.emit(operator.floordiv, code.value(op.pos), op.every)


def _write(code: Lowering, op: Write) -> Slot:
    x, value, shape = op.output.storage, code.rows(op.value), op.target.shape
    appends = isinstance(op, Append) and not code.in_loop
    if op.whole:
        return value
    whole_row = op.value.shape == shape[1:] and op.index[1:] == tuple((0, 1, size) for size in shape[1:])
    if appends and whole_row and code.is_blank(x) and x not in code.written:
        return code.emit(state.appended, value, code.length, code.size(op.output.shape[0]))
    rank, target = max((len(index.shape) for index in op.ids), default=0), code.value(op.target)
    ids = (code.emit(f.new_axes, code.rows(x), len(x.shape), rank - len(x.shape)) for x in op.ids)
    places = [next(ids) if part is None else code.size(part.start) for part in op.index]
    steps = tuple(part and part.step for part in op.index)
    if not appends:
        return code.emit(state.write, target, value, steps, *places)
    rows = code.emit(state.write, code.emit(state.own_rows, target, code.length), value, steps, *places)
    return code.emit(state.with_own_rows, target, rows)


def _always_holds(code: Lowering, op: Check) -> bool:
    source = under_views(op.x).op
    if op.x in code.positions:
        low, high = extremes(code.positions[op.x])
    elif isinstance(source, TopK) or (isinstance(source, Reduce) and source.fn == "argmax"):
        size = source.x.shape[source.axis]
        low, high = 0, size - 1 if isinstance(size, int) else op.high + 1
    elif op.x.role == "constant" and not op.x.shape and not any(stored_behind([op.x])):
        low = high = int(Constants(load=None)[op.x])  # type: ignore[arg-type]
    else:
        return False
    return op.low <= low and high <= op.high
