"""Attention that a program spells out becomes the `attention` op, with what it does to each score as its `score`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import permutations
from math import inf, prod
from typing import NamedTuple

from ..affine import INT_MAX, Dim, evaluate, nominal
from ..batching.positions import at_most, extremes, takes_one_token
from ..builder import Builder
from ..formats import KEY_BLOCK
from ..graph import Op, StepGraph, Tensor, fixed_sizes
from ..job import Job
from ..kernels.expr import Apply, Expr, Load, Position, Substitution, constant, dtype_of, symbols, walk
from ..kernels.indexing import Index
from ..kernels.storage import flat_index, strides
from ..ops import Attention, Concat, Cumsum, Gather, Mix, Reduce
from ..passes.rewrite import rewrite, under_views
from ..scores import score_params, split_score
from .axes import cache_axes, reduces
from .elements import Elements, Factor, Writer, factors, number, reduced_size, tensor_of
from .extents import LOW, Analysis, Extents, has_data

LARGEST_SCORE = 64  # functions and operands
ANY_TOTAL = constant(1, "f32")  # stands for a divisor that has been checked already


class NoMatch(Exception):
    """Its message says what stands in the way."""


class Weights(NamedTuple):
    score: Expr
    softmax: bool  # whether they are the softmax of the scores, or the scores themselves


def recognise_attention(graph: StepGraph, state: Analysis, job: Job) -> StepGraph:
    if not takes_one_token(graph) or not {Attention.kind, Mix.kind} <= job.target.ops:
        return graph
    # A weighted sum may be divided by its weights' total only afterwards, so quotients come first.
    return _recognised(_recognised(graph, state, job, quotients=True), state, job, quotients=False)


def _recognised(graph: StepGraph, state: Analysis, job: Job, quotients: bool) -> StepGraph:
    elements, rows = Elements(graph), cache_axes(graph)
    sums = {op for op in graph.ops if reduces(op, rows) and op.output.dtype == "f32" and reduced_size(op) > KEY_BLOCK}
    wanted = (
        {op for op in graph.ops if op.label == "div" and under_views(op.inputs[0]).op in sums} if quotients else sums
    )

    def rule(builder: Builder, op: Op, old: Op) -> Tensor | None:
        try:
            result = (_divided if quotients else _attention)(builder, elements, state, op) if old in wanted else None
        except NoMatch as reason:
            job.missed(op.origin, f"this is no attention: {reason}")
            return None
        if result:
            job.matched(op.origin, "this is attention, and runs on its kernel")
        return result

    return rewrite(graph, rule) if wanted else graph


def _divided(builder: Builder, elements: Elements, state: Analysis, op: Op) -> Tensor | None:
    at = tuple(map(elements.index, op.output.shape))
    total, divisor = (elements.read(x, at) for x in op.inputs)
    if not isinstance(total, Load) or not (inner := elements.op_of(total)) or not reduced_size(inner):
        return None
    result = _attention(builder, elements, state, inner, (total.at, divisor))
    return result and tensor_of(builder, elements, total._replace(slot=elements.slot(result)), at, op.output.shape)


def _attention(
    builder: Builder, elements: Elements, state: Analysis, op: Op, late: tuple[Index, Expr] | None = None
) -> Tensor | None:
    """Of a weighted sum along the keys. `late` is an index into that, and what the element there is divided by."""
    extents, at = Extents(elements, state, reduced_size(op)), tuple(map(elements.index, op.output.shape))
    pair = factors(op, at, extents.key)
    sides = [side for side, factor in enumerate(pair) if _is_cached(elements, extents, factor)]
    if len(sides) != 1:
        return None
    values, weight = pair[sides[0]], elements.read(*pair[1 - sides[0]])
    if late:  # its total must be that of the same head, whichever element is divided
        there = Substitution({_name(i): j for i, j in zip(at, late[0], strict=True) if i != 0}).expr(weight)
        if _softmax_score(elements, extents, there, late[1]) is None:
            return None
    softmax = _softmax_score(elements, extents, weight, ANY_TOTAL if late else None)
    weights = Weights(softmax or weight, softmax is not None)
    score = _expanded(elements, extents, weights.score)
    dots = {x for x in walk(score) if extents.varies(x) and reduced_size(elements.op_of(x))}
    if len(dots) != 1 or not isinstance(dot := dots.pop(), Load):
        raise NoMatch("each score must come from one dot product")
    if any(extents.varies(x) and isinstance(elements.op_of(x), Cumsum) for x in walk(score)):
        raise NoMatch("its scores need a running sum along the keys")
    first, end = _seen(extents, weights)

    # The output's axes: those of the key heads, of the query heads that share one, and of a value.
    used = symbols(score)
    shared = [axis for axis, i in enumerate(at) if i != 0 and i in values.at and _name(i) in used]
    width = [axis for axis, i in enumerate(at) if i != 0 and i in values.at and axis not in shared]
    lines = shared + [axis for axis in range(len(at)) if axis not in shared + width]
    sizes = fixed_sizes(op.output.shape)
    heads, key_heads = (prod(sizes[axis] for axis in axes) for axes in (lines, shared))
    head, steps = elements.index(heads), strides(tuple(sizes[axis] for axis in lines))
    by_head = Substitution(
        {_name(at[n]): head // by % sizes[n] for n, by in zip(lines, steps, strict=True) if at[n] != 0}
    )
    score, dot = by_head.expr(score), by_head.load(dot)

    q, keys, ids = _dot_product(builder, elements, extents, dot, head, heads)
    mixed = _arranged(builder, values, [extents.key], [at[n] for n in shared], [at[n] for n in width])
    if ids != [i for i in ids[:: heads // key_heads] for _ in range(heads // key_heads)]:  # each head has its own keys
        mixed = _chosen(builder, mixed, [line // (heads // key_heads) for line in range(heads)])
    keys = _chosen(builder, keys, ids[:: heads // nominal(mixed.shape[1])])

    params, start = score_params(), len(builder.ops)
    writer = Writer(builder, elements, {head: params[1], extents.key: params[3]})
    writer.values[dot] = params[0]
    body, captured = split_score(builder, start, params, writer.value(score))
    result = builder.add(
        (Attention if weights.softmax else Mix)(
            builder.reshape(q, (1, *q.shape)),
            keys,
            mixed,
            builder.reshape(Writer(builder, elements).index(end - 1), (1,)),
            builder.literal([INT_MAX], "i32"),
            builder.broadcast(builder.literal(-inf, "f32"), (heads,)),
            captured,
            causal=True,
            scale=1.0,
            window=None if first == 0 else max(1, extremes(end - first)[1]),
            score=body,
        )
    )
    order = lines + width
    result = builder.reshape(result, tuple(sizes[axis] for axis in order))
    return builder.transpose(result, [order.index(axis) for axis in range(len(at))])


def _name(index: Dim) -> str:
    return symbols(Position(index)).pop()


def _expanded(elements: Elements, extents: Extents, value: Expr) -> Expr:
    """With each elementwise function that varies along the keys written out."""
    budget = iter(range(LARGEST_SCORE))

    def expanded(value: Expr) -> Expr:
        if next(budget, None) is None:
            raise NoMatch("it does too much to each score")
        value = elements.opened(value) if extents.varies(value) else value
        return value._replace(args=tuple(map(expanded, value.args))) if isinstance(value, Apply) else value

    return expanded(value)


def _is_cached(elements: Elements, extents: Extents, factor: Factor) -> bool:
    """Whether it shows the rows of state, or an elementwise function of them, along the keys."""
    value = _expanded(elements, extents, elements.read(*factor))
    read = [
        elements.tensors[x.slot] for x in walk(value) if isinstance(x, Load) and extents.varies(x) and x.dtype != "bool"
    ]
    computed = (
        x for x in read if x.role == "activation" and x.dtype == "f32" and not x.state and not isinstance(x.op, Concat)
    )
    return any(x.storage.role == "state" or isinstance(x.op, Concat) for x in read) and not any(computed)


def _unmasked(elements: Elements, value: Expr, fill: float) -> tuple[Expr, frozenset[Expr]]:
    """What a value is where all of some conditions hold, and those. Elsewhere it is `fill`."""
    if (choice := elements.called(value, "where")) and number(choice[2]) == fill:
        inner, masks = _unmasked(elements, choice[1], fill)
        return inner, masks | {choice[0]}
    for factor, other in permutations(elements.called(value, "mul") if not fill else (), 2):
        if (mask := elements.called(factor, "f32")) and dtype_of(mask[0]) == "bool":
            inner, masks = _unmasked(elements, other, fill)
            return inner, masks | {mask[0]}
    return value, frozenset()


def _softmax_score(elements: Elements, extents: Extents, weight: Expr, divisor: Expr | None) -> Expr | None:
    """The score, if `weight` is its softmax once it is divided. The divisor may be kept from 0 by a `maximum`."""

    def reduced(value: Expr, fn: str) -> tuple[Expr, frozenset[Expr]] | None:
        op = elements.op_of(value)
        if not isinstance(op, Reduce) or not isinstance(value, Load) or (op.fn, reduced_size(op)) != (fn, extents.size):
            return None
        return _unmasked(elements, elements.term(op, value.at, extents.key), 0 if fn == "sum" else -inf)

    term, masks = _unmasked(elements, weight, 0)
    if divisor is None and (quotient := elements.called(term, "div")):
        (term, more), divisor = _unmasked(elements, quotient[0], 0), quotient[1]
        masks |= more
    if divisor is None or not (power := elements.called(term, "exp")):
        return None
    parts = elements.called(power[0], "sub")
    score, shift = (parts[0], parts[1]) if parts and not extents.varies(parts[1]) else (power[0], None)
    if (floor := elements.called(divisor, "maximum")) and shift and 0 <= (number(floor[1]) or -1) <= 1:
        # With the largest score as the shift, the total is at least 1 unless it is 0.
        test, zero, top = elements.called(shift, "where") or (None, constant(0, "f32"), shift)
        guarded = test is None or (elements.called(test, "eq") == (top, constant(-inf, "f32")) and number(zero) == 0)
        core, own = _unmasked(elements, score, -inf)
        divisor = floor[0] if guarded and reduced(top, "max") == (core, own | masks) else divisor
    if divisor is not ANY_TOTAL and reduced(divisor, "sum") != (term, masks):
        return None
    return reduce(
        lambda x, mask: Apply("where", "f32", (mask, x, constant(-inf, "f32"))), sorted(masks, key=repr), score
    )


def _seen(extents: Extents, weights: Weights) -> tuple[Dim, Dim]:
    """The range of keys outside which none has any weight."""
    if not (found := extents.best(weights.score)):
        return 0, extents.size
    first, end, outside = found
    fill = number(outside)
    if fill == (-inf if weights.softmax else 0):
        return first, end
    if weights.softmax and (fill or 0) <= LOW and at_most(first + 1, end) and extents.shows(weights.score, end - 1):
        return first, end
    raise NoMatch("the keys that its mask leaves out can have a weight")


def _dot_product(
    builder: Builder, elements: Elements, extents: Extents, dot: Load, head: Dim, heads: int
) -> tuple[Tensor, Tensor, list[int]]:
    """The queries [H, d], the keys [S, key heads, d], and the key head of each query."""
    op, shape = elements.op_of(dot), elements.tensors[dot.slot].shape
    feature = elements.index(size := reduced_size(op))
    others = [i for i in dot.at if i != extents.key]
    if len(others) + 1 != len(dot.at) or any(
        has_data(i) or not symbols(Position(i)) <= symbols(Position(head)) for i in others
    ):
        raise NoMatch("the scores are not in the order of the keys")
    at = tuple(extents.key if i == extents.key else elements.index(n) for i, n in zip(dot.at, shape, strict=True))
    pair = sorted(factors(op, at, feature), key=lambda factor: extents.key in factor.at)
    if not pair or extents.key in pair[0].at or feature not in pair[1].at or not _is_cached(elements, extents, pair[1]):
        raise NoMatch("each score must come from the dot product of a query with a row of a cache")
    if shape[at.index(extents.key)] != extents.size:
        raise NoMatch("it takes only some of the scores")
    there = Substitution({_name(i): j for i, j in zip(at, dot.at, strict=True) if i not in (0, extents.key)})
    query = elements.read(pair[0].tensor, tuple(map(there.index, pair[0].at)))
    own = [i for i in pair[1].at if i not in (0, extents.key, feature)]
    key_head = there.index(flat_index(tuple(own), tuple(shape[at.index(i)] for i in own)))
    ids = [evaluate(key_head, dict.fromkeys(symbols(Position(head)), line)) for line in range(heads)]
    queries = tensor_of(builder, elements, query, (head, feature), (heads, size))
    return queries, _arranged(builder, pair[1], [extents.key], own, [feature]), ids


def _arranged(builder: Builder, factor: Factor, *groups: Sequence[Dim]) -> Tensor:
    """With one axis for each group of its indices."""
    x, axes = factor.tensor, [[factor.at.index(i) for i in group] for group in groups]
    order = [axis for group in axes for axis in group]
    x = builder.transpose(x, order + [axis for axis in range(len(x.shape)) if axis not in order])
    return builder.reshape(x, tuple(prod(factor.tensor.shape[axis] for axis in group) for group in axes))


def _chosen(builder: Builder, x: Tensor, heads: list[int]) -> Tensor:
    return (
        x if heads == list(range(nominal(x.shape[1]))) else builder.add(Gather(x, (builder.literal(heads, "i32"),), 1))
    )
