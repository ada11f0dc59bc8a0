"""Attention: `scaled_dot_product_attention` where that fits, and otherwise a table of scores."""

from __future__ import annotations

import operator
from math import inf, isfinite

import torch

from lanec.ir.affine import INT_MAX
from lanec.ir.batching.ops import Ring
from lanec.ir.batching.positions import position
from lanec.ir.graph import Tensor
from lanec.ir.ops import Attention, Check, Iota, Literal, Mix
from lanec.ir.passes.rewrite import under_views

from . import functions as f
from . import state
from .code import Slot, Value
from .idioms import number
from .lowering import Lowering

PAIR = 3  # a score's own axes: the query, the head and the key


def lower_attention(code: Lowering, op: Attention, q: Slot) -> Slot:
    key_ids, held = code.emit(f.iota, code.like, code.size(op.keys.shape[0])), None
    keys, values, sink = (
        code.rows(op.keys),
        code.rows(op.values),
        None if _is_all(op.sink, -inf) else code.rows(op.sink),
    )
    if rings := _rings(code, op):
        keys, values = (code.emit(state.ring_history, code.value(x.x), code.rows(x.value), code.length) for x in rings)
        key_ids, held = code.emit_many(2, ring_keys, code.value(rings[0].pos), op.keys.shape[0], rings[0].lag)
    length = None if _is_all(op.length, INT_MAX) else code.rows(op.length)
    fused = not op.score and not sink and not isinstance(op, Mix)
    if fused and not length and not held and not op.causal and op.window is None:
        return code.emit(attend, q, keys, values, None, op.scale)
    if fused and not length and not held and op.causal and _counts_rows(code, op):
        return code.emit(attend_causally, q, keys, values, code.length if code.is_batched else 1, op.window, op.scale)
    seen = code.emit(keys_seen, key_ids, code.rows(op.pos), length, op.causal, op.window)
    seen = code.emit(operator.and_, seen, held) if held else seen
    if fused:
        return code.emit(attend, q, keys, values, seen, op.scale)
    if not sink and not isinstance(op, Mix) and (slope := _slope(op)):
        bias = _scored(code, op, code.emit(f.literal, code.like, 0, "f32", *[1] * (2 + PAIR)), key_ids, seen)
        return code.emit(attend, q, keys, values, seen, slope * op.scale, False, bias)
    table = code.emit(scores, q, keys, op.scale)
    table = _scored(code, op, table, key_ids, seen) if op.score else table
    weights = code.emit(masked, table, seen) if isinstance(op, Mix) else code.emit(softmax, table, seen, sink)
    return code.emit(mix, weights, values)


def _is_all(x: Tensor, value: float) -> bool:
    op = under_views(x).op
    return isinstance(op, Literal) and bool((op.value == value).all())


def _counts_rows(code: Lowering, op: Attention) -> bool:
    """Whether the queries' positions are 0, 1, 2 and so on."""
    if not code.is_batched:
        return isinstance(op.pos.op, Iota)
    one_each = op.q.shape[0] == 1 and not code.in_loop
    return one_each and code.positions.get(op.pos) == position(code.graph.step.context)


def _rings(code: Lowering, op: Attention) -> tuple[Ring, Ring] | None:
    """Attention then reads the history of what was put there, and no position needs a ring of its own."""
    keys, values = op.keys.op, op.values.op
    if isinstance(keys, Ring) and isinstance(values, Ring) and keys.lag == values.lag and not code.in_loop:
        return None if keys in code.regions or values in code.regions else (keys, values)
    return None


def _slope(op: Attention) -> float | None:
    """The factor by which `score` multiplies a score, if all else that it does is to add a bias or to mask."""
    assert op.score
    numbers = {param: number(x) for param, x in zip(op.score.params[4:], op.captured, strict=True)}
    slopes: dict[Tensor, float] = {op.score.params[0]: 1}
    for inner in (inner for inner in op.score.ops if not slopes.keys().isdisjoint(inner.inputs)):
        own, fixed = [slopes.get(x, 0) for x in inner.inputs], [numbers.get(x) for x in inner.inputs]
        match inner.label, *fixed:
            case "add" | "sub", _, _:
                slopes[inner.output] = own[0] + (own[1] if inner.label == "add" else -own[1])
            case ("mul", float(factor), _) | ("mul", _, float(factor)) if isfinite(factor):
                slopes[inner.output] = factor * sum(own)
            case "div", _, float(divisor) if divisor:
                slopes[inner.output] = own[0] / divisor
            case "where", _, one, other if -inf in (one, other):
                slopes[inner.output] = sum(own)
            case _:
                return None
    return slopes.get(op.score.result)


def _scored(code: Lowering, op: Attention, table: Slot, key_ids: Slot, seen: Slot) -> Slot:
    """Runs `score` on all pairs. Its values have five leading axes."""
    assert op.score
    heads = code.emit(f.new_axes, code.emit(f.iota, code.like, op.q.shape[1]), 0, 1)
    pair = table, heads, code.emit(f.new_axes, code.rows(op.pos), 0, 2), key_ids
    for param, slot in zip(op.score.params, pair, strict=False):
        code.bind(param, slot if slot is table else code.emit(with_pair_axes, slot))
    for param, x in zip(op.score.params[4:], op.captured, strict=True):
        constant = x.role == "constant"
        code.bind(param, code.value(x) if constant else code.emit(f.new_axes, code.value(x), len(x.shape), PAIR))
    for inner in op.score.ops:
        if isinstance(inner, Check):
            tested = code.emit(where_seen, code.value(inner.x), seen, len(inner.x.shape), inner.low)
            code.emit_many(0, f.check, tested, inner.low, inner.high, inner.message, inner.hint, inner.origin)
        else:
            code.lower(inner)
    return code.emit(for_each_pair, code.value(op.score.result), table)


def for_each_pair(scored: Value, table: Value) -> Value:
    return torch.broadcast_tensors(scored, table)[0]


def with_pair_axes(x: Value) -> Value:
    return x.reshape((*(1,) * (2 + PAIR - x.dim()), *x.shape))


def where_seen(x: Value, seen: Value, rank: int, otherwise: int) -> Value:
    return torch.where(f.new_axes(seen[..., None, :], 0, rank), x, otherwise)


def ring_keys(pos: Value, size: int, lag: int) -> tuple[Value, Value]:
    """For each row of a ring's history: its place in the ring, and whether each position finds it there."""
    written, newest = torch.arange(-size, pos.shape[1], dtype=pos.dtype, device=pos.device), pos[..., None, None] - lag
    return written % size, (newest - size < written) & (written <= newest)


def keys_seen(key_ids: Value, pos: Value, length: Value | None, causal: bool, window: int | None) -> Value:
    """[B, T, queries, keys]"""
    distance = pos[..., None].long() - key_ids
    seen = distance >= 0 if causal else torch.ones_like(distance, dtype=torch.bool)
    seen = seen if window is None else seen & (distance.abs() < window)
    return seen if length is None else seen & (key_ids < length[..., None])


def attend_causally(q: Value, keys: Value, values: Value, length: int, window: int | None, scale: float) -> Value:
    q = q.expand(-1, length, -1, -1, -1)
    count = q.shape[1] * q.shape[2]
    if keys.shape[1] == values.shape[1] == 1 and (window is None or count <= window):
        return attend(q, keys, values, None, scale, causal=True)
    pos, key_ids = (torch.arange(size, device=q.device) for size in (count, keys.shape[2]))
    return attend(q, keys, values, keys_seen(key_ids, pos.reshape(1, *q.shape[1:3]), None, True, window), scale)


def attend(
    q: Value, keys: Value, values: Value, seen: Value, scale: float, causal: bool = False, bias: Value = None
) -> Value:
    """[B, T, queries, heads, d]. Where all positions have the same keys, their queries are one sequence."""
    operands = f.narrowest(q, keys, values)
    mask = None if seen is None else seen[..., None, :]  # [B, T, queries, heads, keys]
    if bias is not None:
        mask = torch.where(mask, bias if f.is_autocast(q) else bias.to(operands[0].dtype), -inf)
    batch, length = torch.broadcast_shapes(*[x.shape[:2] for x in operands], () if mask is None else mask.shape[:2])
    shape, apart = (batch, length, *q.shape[2:4], values.shape[-1]), keys.shape[1] > 1 or values.shape[1] > 1
    if 0 in (*shape, *keys.shape):
        return mix(softmax(scores(q, keys, scale), seen, None), values)

    def folded(x: Value, length: int) -> Value:
        return x.expand(batch, length, *x.shape[2:]).flatten(*((0, 1) if apart else (1, 2)))

    q = folded(operands[0], length).transpose(1, 2)
    keys, values = (folded(x, length if apart else 1).transpose(1, 2) for x in operands[1:])
    if mask is not None:
        mask = mask.expand(batch if apart else -1, length, shape[2], -1, -1)
        mask = mask.flatten(*((0, 1) if apart else (1, 2))).transpose(1, 2)
    result = torch.nn.functional.scaled_dot_product_attention(
        q, keys, values, mask, is_causal=causal, scale=scale, enable_gqa=q.shape[1] != keys.shape[1]
    )
    return result.transpose(1, 2).reshape(shape)


def scores(q: Value, keys: Value, scale: float) -> Value:
    """[B, T, queries, heads, keys], with at least 32 bits."""
    q, keys = f.narrowest(q, keys)
    groups = (keys.shape[3], q.shape[3] // keys.shape[3])
    table = torch.einsum("btrgmd,btsgd->btrgms", q.unflatten(3, groups), keys).flatten(3, 4)
    return table.to(torch.promote_types(table.dtype, torch.float32)) * scale


def masked(table: Value, seen: Value) -> Value:
    return torch.where(seen[..., None, :], table, 0)


def softmax(table: Value, seen: Value | None, sink: Value | None) -> Value:
    """A query that sees no key gives zeros."""
    table = table if seen is None else torch.where(seen[..., None, :], table, -inf)
    extra = table.new_full((1, 1, 1, 1, 1), -inf) if sink is None else sink[:, :, None, :, None]
    top = extra.detach() if table.shape[-1] == 0 else torch.maximum(table.amax(-1, keepdim=True), extra).detach()
    top = top.masked_fill(top == -inf, 0)
    weights = (table - top).exp()
    total = weights.sum(-1, keepdim=True) + (extra - top).exp()
    return weights / total.masked_fill(total == 0, 1)


def mix(weights: Value, values: Value) -> Value:
    weights, values = f.narrowest(weights, values)
    groups = (values.shape[3], weights.shape[3] // values.shape[3])
    return torch.einsum("btrgms,btsgd->btrgmd", weights.unflatten(3, groups), values).flatten(3, 4)
