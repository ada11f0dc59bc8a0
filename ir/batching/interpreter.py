"""What a batched graph means. It must give what the one-token graph gives, called once for each row."""

from __future__ import annotations

from collections.abc import MutableMapping, Sequence
from typing import NamedTuple

import numpy as np

from ..graph import NUMPY_TYPES, Array, Tensor
from ..interpreter import Constants, row_counts
from .graph import BatchedGraph, ops_of
from .ops import Ring


class Row(NamedTuple):
    """One call. A sequence's rows have the same `state`, and come in the order of their positions."""

    args: Sequence[Array]
    state: MutableMapping[str, Array]  # a write puts a new array here


def interpret_rows(graph: BatchedGraph, rows: Sequence[Row], constants: Constants) -> list[list[Array]]:
    """Each row's outputs. If a check fails, the state is left half written."""
    params = graph.step.params
    values: list[dict[Tensor, Array]] = [
        {x: np.asarray(arg, NUMPY_TYPES[x.dtype]) for x, arg in zip(params, row.args, strict=True)} for row in rows
    ]

    def value(x: Tensor, at: int) -> Array:
        x, state = x.storage, rows[at].state
        if x.role == "state" and x.name in state:
            return state[x.name]
        return values[at][x] if x in values[at] else constants[x]

    for node in graph.nodes:
        for at, row in enumerate(rows):
            for op in ops_of(node):
                inputs, counts = [value(x, at) for x in op.inputs], row_counts(params, row.args)
                if isinstance(op, Ring):
                    inputs[0] = ring = inputs[0].copy()
                    for earlier in (n for n in range(at) if rows[n].state is row.state):
                        ring[value(op.pos, earlier) % len(ring)] = value(op.value, earlier)
                if op.writes:
                    row.state[op.output.storage.name] = op.apply([inputs[0].copy(), *inputs[1:]], counts)
                elif op.effect or op.output.role != "constant":
                    values[at][op.output] = op.apply(inputs, counts)
    return [[np.array(value(x, at)) for x in graph.step.outputs] for at in range(len(rows))]
