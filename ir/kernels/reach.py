"""How far back each windowed cache is read."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import inf

from ..affine import Dim, bounds
from ..graph import StepGraph, Tensor
from .expr import Load, Position, loads, unclamped
from .kernel import Attention, Kernel, Stage, flatten
from .staging import POSITIONED_STEPS, key_position, position


def find_reaches(steps: Iterable[tuple[StepGraph, Sequence[Kernel]]]) -> dict[Tensor, int]:
    """For the state that a window bounds: how many rows, ending at a call's first position, any step may read."""
    furthest: dict[Tensor, float] = {}
    windowed = set()
    for graph, kernels in steps:
        for kernel in flatten(kernels):
            for stage in kernel.all_stages():
                for load in loads(stage.nest):
                    if (x := stage.operands[load.slot]).role != "state":
                        continue
                    earliest = _earliest_key(kernel, stage, load)
                    if earliest is not None:
                        windowed.add(x)
                    elif load.at:
                        earliest = unclamped(load.at[0])
                    furthest[x] = max(furthest.get(x, 1), _rows_back(earliest, graph))
    return {x: int(rows) for x, rows in furthest.items() if x in windowed and rows < inf}


def _rows_back(earliest: Dim | None, graph: StepGraph) -> float:
    if earliest is None or graph.name not in POSITIONED_STEPS:
        return inf
    rows = bounds(position(graph.context) - earliest)[1] + 1
    return rows if rows < graph.context else inf


def _earliest_key(kernel: Kernel, stage: Stage, load: Load) -> Dim | None:
    """The first row that a query sees, if this load gives attention its keys or values through a window."""
    if not isinstance(kernel, Attention) or not (stage is kernel.keys or stage is kernel.values):
        return None
    window, query = kernel.op.window, kernel.extent[0].nest.value
    if not window or not isinstance(query, Position) or load.at[:1] != (key_position(kernel.op.keys.shape[0]),):
        return None
    return query.value - (window - 1)
