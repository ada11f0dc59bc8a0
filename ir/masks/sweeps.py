"""A reduction under a mask becomes a sweep over the range that the mask leaves."""

from __future__ import annotations

from math import inf

from ..affine import INT_MAX, Dim, nominal
from ..axes import axes_from, axes_into
from ..batching.positions import POS, greater, lesser, takes_one_token
from ..branches import unmasked
from ..builder import MAX_AXES, MAX_ELEMENTS, Builder
from ..formats import KEY_BLOCK
from ..graph import Op, Range, StepGraph, Tensor, along
from ..job import Job
from ..kernels.expr import Apply, Expr, Load, Position, as_index, constant, symbols, unclamped
from ..ops import Check, Cumsum, Gather, Lookup, Matmul, Matvec, Reduce, Sweep, TopK
from ..passes.lower import expanded
from ..passes.rewrite import rewrite, under_views
from .axes import masked_axes, reduces
from .elements import Elements, number, tensor_of
from .extents import EXACT, Analysis, Extents, has_data

IDENTITIES: dict[str, dict[str, float]] = {
    "f32": {"sum": 0, "max": -inf, "min": inf},
    "i32": {"sum": 0, "max": -INT_MAX - 1, "min": INT_MAX},
}


def sweep_masked(graph: StepGraph, state: Analysis, job: Job) -> StepGraph:
    if not takes_one_token(graph) or Sweep.kind not in job.target.ops or not (masked := masked_axes(graph)):
        return graph
    elements = Elements(graph)
    sums = (op for op in graph.ops if isinstance(op, Cumsum) and op.output.role != "constant")
    counted = axes_from(graph.ops, [(op.output, op.axis) for op in sums])
    best: dict[Op, Tensor] = {}  # the values that each `top_k` has found

    def rule(builder: Builder, op: Op, old: Op) -> Tensor | None:
        if isinstance(old, Gather) and (top := next((x.op for x in old.ids if x.op in best), None)):
            return best[top] if _takes_along(elements, old, top) else None
        if isinstance(op, Gather) and old.inputs[0] in counted and (total := _sum_up_to(builder, elements, op)):
            return total
        if isinstance(old, Check) and (top := under_views(unmasked(old)).op) in best and isinstance(top, TopK):
            inside = old.low <= 0 and nominal(top.x.shape[top.axis]) <= old.high + 1
            return builder.literal(True, "bool") if inside else None
        if not reduces(old, masked) or not (swept := _swept(builder, elements, state, op, reduces(old, counted))):
            return None
        assert isinstance(swept.op, Sweep)
        job.matched(op.origin, f"`{op.label}` sweeps only the indices from {swept.op.first} to before {swept.op.end}")
        if not swept.op.k:
            return builder.reshape(swept, op.output.shape)
        best[old], ids = (builder.reshape(builder.slice(swept, 0, Range(n, 1, 1)), op.output.shape) for n in (0, 1))
        return builder.map("i32", ids)

    return _unpack_matmuls(rewrite(graph, rule), job)


def _swept(builder: Builder, elements: Elements, state: Analysis, op: Op, carries: bool) -> Tensor | None:
    if isinstance(op, Matvec):
        if op.output.row_size * nominal(op.vector.shape[-1]) > MAX_ELEMENTS or len(op.output.shape) >= MAX_AXES:
            return None
        x = builder.map("mul", op.matrix, builder.reshape(op.vector, (*op.vector.shape[:-1], 1, op.vector.shape[-1])))
        fn, axis, k = "sum", len(x.shape) - 1, None
    else:
        assert isinstance(op, Reduce | TopK)
        x, axis, k = op.x, op.axis, op.k if isinstance(op, TopK) else 1 if op.fn == "argmax" else None
        fn = "top_k" if k else op.label
    size = nominal(x.shape[axis])
    if (
        size <= KEY_BLOCK
        or x.dtype not in IDENTITIES
        or len(x.shape) >= MAX_AXES
        or (k and (x.dtype != "f32" or size > EXACT))
    ):
        return None
    extents, shape = Extents(elements, state, size), along(x.shape, axis, 1)
    at = tuple(map(elements.index, shape))
    if not (found := extents.best(elements.read(x, along(at, axis, extents.key)))):
        return None
    first, end, outside = found
    first = 0 if carries else first
    rest = tensor_of(builder, elements, outside if k else _reduced(outside, fn, size - end + first, x), at, shape)
    return builder.add(Sweep(x, elements.pos, rest, fn, axis, first, end, k))


def _sum_up_to(builder: Builder, elements: Elements, op: Gather) -> Tensor | None:
    """`cumsum(x)[pos]` is a sweep of its own."""
    at = tuple(map(elements.index, op.output.shape))
    value = elements.read(op.output, at) if op.output.rows is None else None
    if not isinstance(value, Load) or not isinstance(sums := elements.op_of(value), Cumsum):
        return None
    x, size, last = sums.x, sums.x.shape[sums.axis], unclamped(value.at[sums.axis])
    if symbols(Position(last)) != {POS} or has_data(last) or x.rows is not None or nominal(size) <= KEY_BLOCK:
        return None
    zeros = builder.broadcast(builder.literal(0, x.dtype), along(x.shape, sums.axis, 1))
    total = builder.add(Sweep(x, elements.pos, zeros, "sum", sums.axis, 0, lesser(greater(last + 1, 1), size), None))
    value = Load(elements.slot(total), along(value.at, sums.axis, 0), x.dtype)
    return tensor_of(builder, elements, value, at, op.output.shape)


def _reduced(value: Expr, fn: str, count: Dim, x: Tensor) -> Expr:
    """The reduction of `count` copies of a value."""
    identity = constant(IDENTITIES[x.dtype][fn], x.dtype)
    if number(value) == number(identity):
        return identity
    if fn == "sum":
        times = Position(count) if x.dtype == "i32" else Apply("f32", "i32", (Position(count),))
        value = Apply("mul", x.dtype, (value, times))
    return Apply("where", x.dtype, (Apply("lt", "i32", (Position(0), Position(count))), value, identity))


def _takes_along(elements: Elements, op: Gather, top: Op) -> bool:
    """Whether a gather gives the values that go with the ids of a `top_k`."""
    assert isinstance(top, TopK)
    if op.output.shape != top.output.shape:
        return False
    at = tuple(map(elements.index, op.output.shape))
    chosen = as_index(elements.read(top.output, at), top.x.shape[top.axis])
    return elements.compute(op, at) == elements.read(top.x, along(at, top.axis, chosen))


def _unpack_matmuls(graph: StepGraph, job: Job) -> StepGraph:
    """The packed kernels would take every key, masked or not."""
    swept = axes_into(graph.ops, [(op.x, op.axis) for op in graph.ops if isinstance(op, Sweep)])

    def rule(builder: Builder, op: Op, old: Op) -> Tensor | None:
        if not isinstance(op, Matmul | Lookup) or swept.keys().isdisjoint(old.inputs):
            return None
        if isinstance(op, Matmul):
            job.slow(op.origin, "this matmul is computed again for every key, by a plain loop that reads f32 weights")
        return expanded(builder, op)

    return rewrite(graph, rule) if swept else graph
