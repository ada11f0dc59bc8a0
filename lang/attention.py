"""The `attention` built-in."""

from __future__ import annotations

from collections.abc import Callable
from math import inf, prod

from lanec.base.errors import Error
from lanec.ir.graph import Score, Shape, Tensor, shape_text
from lanec.ir.ops import Attention, Check, Concat, Gather, Iota, Map, View
from lanec.ir.scores import score_params, split_score

from .emitter import I32_MAX, Emitter, broadcasts
from .values import NUMBERS, RUN_TIME, Value, describe, integer

SCORE_OPS = (View, Map, Gather, Concat, Check)


def attention(
    b: Emitter,
    q: Value,
    keys: Value,
    values: Value,
    pos: Value = None,
    scale: Value = None,
    window: Value = None,
    score: Value = None,
    length: Value = None,
    sink: Value = None,
    ahead: Value = None,
) -> Tensor:
    """For `q[..., H, d]`. `score` is a Python callable. It is called once, with four scalars, and adds ops to `b`."""
    q, keys, values = (b.tensor(x, "f32") for x in (q, keys, values))
    if len(q.shape) < 2 or not isinstance(q.shape[-2], int):
        hint = "queries are [..., H, d]; `q[..., none, :]` makes one head"
        raise Error(f"attention cannot take queries {shape_text(q.shape)}", hint)
    if score is not None and not callable(score):
        hint = "define `fn f(s, head, query_pos, key_pos) { … }`, and pass `score = f`"
        raise Error(f"`score` must be a function, but is {describe(score)}", hint)
    if scale is None:
        scale = (q.shape[-1] or 1) ** -0.5
    elif not isinstance(scale, NUMBERS):
        q, scale = _scaled(b, q, b.tensor(scale, "f32")), 1.0
    lead, heads, rows = q.shape[:-2], q.shape[-2:-1], prod(q.shape[:-2])
    values = b.with_rows(values, keys.shape[0]) if keys.shape and values.shape else values
    pos = None if pos is None else per_row(b, b.ids(pos, "`pos`"), lead, "pos")
    window = _window(window)
    length = None if length is None else per_row(b, b.ids(length, "`length`"), lead, "length")
    if ahead is not None:
        if pos is None:
            raise Error("`ahead` needs `pos`", "without `pos`, a query already sees all keys")
        end = b.map("add", b.map("add", pos, per_row(b, b.ids(ahead, "`ahead`"), lead, "ahead")), b.literal(1, "i32"))
        length = end if length is None else b.map("minimum", length, end)
    sink = None if sink is None else b.spread(b.tensor(sink, "f32"), heads, "`sink`")
    body, captured = (None, ()) if score is None else _score(b, score)
    op = Attention(
        b.reshape(q, (rows, *q.shape[-2:])),
        keys,
        values,
        b.add(Iota(rows)) if pos is None else b.reshape(b.broadcast(pos, lead), (rows,)),
        b.reshape(b.broadcast(length or b.literal(I32_MAX, "i32"), lead), (rows,)),
        sink or b.broadcast(b.literal(-inf, "f32"), heads),
        captured,
        causal=pos is not None and ahead is None,
        scale=float(scale),
        window=window,
        score=body,
    )
    out = b.add(op)
    return b.reshape(out, (*lead, *out.shape[1:]))


def per_row(b: Emitter, x: Value, lead: Shape, name: str) -> Tensor:
    """A scalar, or a value for each row, shaped so that it broadcasts to the axes before the heads."""
    x, lead = b.tensor(x), tuple(b.lengths.room(size, "a size") for size in lead)
    given = x.shape
    if given and lead and (x.rows is not None or not broadcasts(given, lead)):
        x = b.with_rows(b.reshape(x, (*given, *(1 for _ in lead[len(given) :]))), lead[0])
    if not broadcasts(x.shape, lead):
        message = f"`{name}` has shape {shape_text(given)}, but the axes before the heads are {shape_text(lead)}"
        raise Error(message, "give a scalar, or one value for each row")
    return x


def _scaled(b: Emitter, q: Tensor, scale: Tensor) -> Tensor:
    if not broadcasts(scale.shape, (*q.shape[:-1], 1)):
        message = f"`scale` has shape {shape_text(scale.shape)}, but the queries are {shape_text(q.shape)}"
        raise Error(message, "give a scalar, or [H, 1] for a scale per head")
    return b.map("mul", q, scale)


def _window(window: Value) -> int | None:
    if isinstance(window, RUN_TIME):
        hint = "for a run-time window, mask with `score`"
        raise Error(f"`window` must be known at compile time, but is {describe(window)}", hint)
    if window is None or integer(window, "`window`") >= I32_MAX:
        return None
    return max(window, 0)


def _score(b: Emitter, function: Callable[..., Value]) -> tuple[Score, tuple[Tensor, ...]]:
    """Splits what `function` adds: ops that depend on the pair form the body, and the rest stay outside."""
    params, start, origin = score_params(), len(b.ops), b.origin
    result = b.tensor(function(*params), "f32")
    b.origin = origin
    if result.shape:
        raise Error(f"`score` must give one `f32` for each pair, not {result.type}", "return a scalar", origin)
    body, captured = split_score(b, start, params, result)
    for op in (op for op in body.ops if not isinstance(op, SCORE_OPS)):
        raise Error(f"`score` cannot use `{op.label}`", "it must be elementwise, and may index", op.origin)
    return body, captured
