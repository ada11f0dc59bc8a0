"""A cache with its positions on a later axis, such as [heads, context, d], is stored with them first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from ..affine import nominal
from ..builder import Builder, moved
from ..graph import Op, StepGraph, Tensor, along
from ..ops import Write
from ..passes.rewrite import rewrite, with_outputs_copied
from .positions import BATCHED_STEP, find_positions

SHORTEST = 8  # positions; a scan does well enough with fewer


def position_axes(graphs: Collection[StepGraph]) -> dict[Tensor, int]:
    """For blank state that every write indexes along one axis, and `decode` by the position."""
    axes: dict[Tensor, set[int]] = {}
    by_position: dict[Tensor, set[int]] = defaultdict(set)
    for graph in graphs:
        writes = [op for op in graph.ops if isinstance(op, Write)]
        later = graph.name == BATCHED_STEP and any(op.ids and op.index[0] is not None for op in writes)
        positions = find_positions(graph) if later else {}
        for op in writes:
            x, indexed = op.output.storage, [axis for axis, part in enumerate(op.index) if part is None]
            axes[x] = axes.get(x, set(indexed)).intersection(indexed)
            for axis, index in zip(indexed, op.ids, strict=True):
                if not index.shape and not isinstance(positions.get(index, 0), int):
                    by_position[x].add(axis)
    found = {x: min(axes[x] & by_position[x], default=0) for x in axes if not x.sources and not x.initial}
    return {x: axis for x, axis in found.items() if axis and nominal(x.shape[axis]) >= SHORTEST}


def reordered(x: Tensor, axis: int) -> Tensor:
    return replace(x, shape=(x.shape[axis], *along(x.shape, axis)))


def move_position_axes(graph: StepGraph, axes: Mapping[Tensor, int], stored: Mapping[Tensor, Tensor]) -> StepGraph:
    """`stored` has the tensor that takes the place of each. Reads see that through a transpose."""
    current = dict(stored)
    views: dict[Tensor, Tensor] = {}

    def view(builder: Builder, x: Tensor) -> Tensor:
        return builder.transpose(current[x], [*range(1, axes[x] + 1), 0, *range(axes[x] + 1, len(x.shape))])

    def rule(builder: Builder, op: Op, old: Op) -> Tensor | None:
        views.update({x: view(builder, x) for x in old.inputs if x in axes and x not in views})
        op, x = moved(op, tuple(views.get(x, x) for x in op.inputs)), old.output.state
        if not isinstance(op, Write) or x is None or x not in axes:
            return builder.keep(op)
        at = op.index[: axes[x]].count(None)
        ids, index = (
            (op.ids[at], *op.ids[:at], *op.ids[at + 1 :]),
            (None, *op.index[: axes[x]], *op.index[axes[x] + 1 :]),
        )
        current[x] = builder.add(Write(current[x], op.value, ids, index))
        return view(builder, x)

    graph = rewrite(with_outputs_copied(graph, axes), rule)
    return replace(graph, declared=tuple(stored.get(x, x) for x in graph.declared))
