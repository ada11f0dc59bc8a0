"""Makes the body of attention's `score` function."""

from __future__ import annotations

from .builder import Builder
from .graph import DType, Op, Score, Tensor


def score_params() -> list[Tensor]:
    types: dict[str, DType] = {"score": "f32", "head": "i32", "query_pos": "i32", "key_pos": "i32"}
    return [Tensor(name, (), dtype, "parameter") for name, dtype in types.items()]


def split_score(builder: Builder, start: int, params: list[Tensor], result: Tensor) -> tuple[Score, tuple[Tensor, ...]]:
    """Of the ops from `start` on, those that depend on `params` move to the body. Gives that, and what it captures."""
    added, builder.ops[start:] = builder.ops[start:], []
    inner, body = set(params), list[Op]()
    stand_ins: dict[Tensor, Tensor] = {}

    def inside(x: Tensor) -> Tensor:
        if x in inner:
            return x
        return stand_ins.setdefault(x, Tensor(x.name, x.shape, x.dtype, "parameter"))

    for op in added:
        if not op.writes and inner.isdisjoint(op.inputs):
            builder.ops.append(op)
            continue
        body.append(op.with_inputs([inside(x) for x in op.inputs]).define(op.output, op.origin))
        inner.add(op.output)
    result = inside(result)
    return Score((*params, *stand_ins.values()), tuple(body), result), tuple(stand_ins)
