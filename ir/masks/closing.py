"""A compressed cache that is written only as each block closes. No row is overwritten, so truncation undoes it."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import numpy as np

from ..batching.positions import BATCHED_STEP, at_positions, find_positions
from ..builder import Builder
from ..graph import Op, StepGraph, Tensor, reachable
from ..kernels.expr import Load, Position, as_index
from ..ops import Copy, Gather, Literal, Map, View, Write
from ..passes.rewrite import args_of, rewrite
from .elements import Elements


def closing_writes(graph: StepGraph) -> dict[Op, int]:
    """The writes that change row `pos // n`, and only when `pos % n` is `n - 1`. Each has its `n`."""
    writes = [
        op for op in graph.ops if isinstance(op, Write) and args_of(op.value, "where") and op.index[:1] == (None,)
    ]
    if graph.name != BATCHED_STEP or not writes:
        return {}
    positions, elements, found = find_positions(graph), Elements(graph), dict[Op, int]()
    for op in writes:
        flag, _, old = op.value.op.inputs  # type: ignore[union-attr]
        row, shape = positions.get(op.ids[0]), op.target.shape
        if row is None or op.value.shape != shape[1:] or op.index[1:] != tuple((0, 1, size) for size in shape[1:]):
            continue
        at = tuple(map(elements.index, shape[1:]))
        own = Load(elements.slot(op.target), (as_index(Position(row), shape[0]), *at), op.value.dtype)
        if elements.read(old, at) != own or (holds := _at_each_position(graph, flag)) is None:
            continue
        closing = np.flatnonzero(holds)
        every = int(closing[0]) + 1 if len(closing) else 0
        regular = every > 1 and np.array_equal(closing, np.arange(every - 1, graph.context, every))
        if regular and np.array_equal(at_positions(row, closing), closing // every):
            found[op] = every
    return found


def never_overwritten(graphs: Iterable[StepGraph], closing: Collection[Op]) -> set[str]:
    others = {op.output.storage for graph in graphs for op in graph.ops if op.writes and op not in closing}
    return {op.output.storage.name for op in closing if op.output.storage not in others}


def at_own_rows(graph: StepGraph, closing: dict[Op, int]) -> StepGraph:
    """Such a write may name any row while it changes nothing, as `(pos + 1) // 4 - 1` does. It now names its own."""

    def rule(builder: Builder, op: Op, old: Op) -> Tensor | None:
        if old not in closing or not isinstance(op, Write):
            return None
        flag, new, _ = args_of(op.value, "where")
        row = builder.map("floordiv", graph.params[1], builder.literal(closing[old], "i32"))
        return builder.keep(
            op, (op.target, builder.map("where", flag, new, builder.add(Gather(op.target, (row,), 0))), row)
        )

    return rewrite(graph, rule) if closing else graph


def _at_each_position(graph: StepGraph, x: Tensor) -> np.ndarray | None:
    """The values of a scalar, if it depends on the position alone."""
    needed = set(reachable([x], lambda x: x.op.inputs if x.op and x.row_size == 1 else ()))
    values = {graph.params[1]: np.arange(graph.context, dtype=np.int32)}
    for op in (op for op in graph.ops if op.output in needed and op.output.row_size == 1):
        if isinstance(op, Literal | Map | View | Copy) and all(y in values for y in op.inputs):
            inputs = [values[y] for y in op.inputs]
            values[op.output] = inputs[0] if isinstance(op, View | Copy) else op.apply(inputs, {}).ravel()
    return values.get(x)
