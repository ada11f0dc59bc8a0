"""The `attention` built-in."""

from __future__ import annotations

from lanec.base.errors import Error
from lanec.ir.builder import NO_LENGTH
from lanec.ir.graph import Shape, Tensor, shape_text

from .emitter import Emitter, broadcasts
from .values import NUMBERS, RUN_TIME, Value, describe, integer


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
) -> Tensor:
    """`score`, if given, is a Python callable that adds its ops to `b`."""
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
    lead = q.shape[:-2]

    def rescored(*pair: Tensor) -> Tensor:
        return b.tensor(score(*pair), "f32")

    return b.attention(
        q,
        keys,
        b.with_rows(values, keys.shape[0]) if keys.shape and values.shape else values,
        pos=None if pos is None else per_row(b, b.ids(pos, "`pos`"), lead, "pos"),
        scale=float(scale),
        window=_window(window),
        length=None if length is None else per_row(b, b.ids(length, "`length`"), lead, "length"),
        sink=None if sink is None else b.spread(b.tensor(sink, "f32"), q.shape[-2:-1], "`sink`"),
        score=None if score is None else rescored,
    )


def per_row(b: Emitter, x: Value, lead: Shape, name: str) -> Tensor:
    """A scalar, or a value for each row, shaped so that it broadcasts to the axes before the heads."""
    x = b.tensor(x)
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
    if window is None or integer(window, "`window`") >= NO_LENGTH:
        return None
    return max(window, 0)
