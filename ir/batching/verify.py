"""Checks that a batched graph gives, on all rows at once, what its step gives row by row."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Set

from ..graph import Op, Tensor
from ..ops import Attention, Matmul
from .graph import BatchedGraph, Region, Scan, ops_of
from .ops import Append, Bounded, Past, Ring
from .positions import BATCHED_STEP
from .rows import Readers, touching
from .state import GROWING


def batching_faults(graph: BatchedGraph) -> Iterator[str]:
    ordered = [op for node in graph.nodes for op in ops_of(node)]
    place = {op.output: at for at, op in enumerate(ordered)}
    if len(ordered) != len(place) or set(ordered) != set(graph.step.ops):
        yield "the nodes do not hold each op once"
        return
    for op in ordered:
        yield from (f"`{op!r}` runs before `{x.name}`" for x in op.inputs if place.get(x, -1) > place[op.output])
    regions = [node for node in graph.nodes if isinstance(node, Region)]
    scanned = (op for region in regions if isinstance(region, Scan) for op in region.body)
    yield from (f"a scan holds `{op!r}`" for op in scanned if isinstance(op, Matmul | Attention))
    carriers = {x: set(region.body) for region in regions for x in region.carried}
    for x, readers in touching(graph.step, graph.inlined).items():
        ops = [op for op, views in readers.items() if op.output not in graph.inlined and not _only_past(op, views)]
        for at, write in enumerate(ops):
            if write.writes and write.output.storage is x:
                moved = (op for n, op in enumerate(ops) if (place[op.output] < place[write.output]) != (n < at))
                yield from (f"`{op!r}` has moved past `{write!r}`" for op in moved)
        if graph.step.name == BATCHED_STEP and graph.state[x].kind != "unchanged":
            yield from _order_faults(graph, x, readers, carriers.get(x, set()), place)
    if graph.step.name == BATCHED_STEP:
        yield from _cache_faults(graph)


def _only_past(op: Op, views: Set[Op | None]) -> bool:
    return not op.writes and all(isinstance(view, Past) for view in views)


def _order_faults(
    graph: BatchedGraph, x: Tensor, readers: Readers, in_order: Set[Op], place: Mapping[Tensor, int]
) -> Iterator[str]:
    """Outside the region that writes it, an op sees state as it is before the whole batch, or after it."""
    kind = graph.state[x].kind
    last = max(place[op.output] for op in readers if op.writes and op.output.storage is x)
    for op, views in readers.items():
        if op in in_order or op.output in graph.inlined:
            continue
        own = [isinstance(view, Bounded) and not view.looks_back for view in views]
        if kind == "recurrent" or (kind != "append-only" and (any(own) or op.output.storage is x)):
            yield f"the {kind} `{x.name}` is used outside a region that carries it"
        elif kind != "ring" and not all(own) and place[op.output] <= last:
            yield f"`{op!r}` reads the earlier rows of `{x.name}` before they are written"


def _cache_faults(graph: BatchedGraph) -> Iterator[str]:
    for op in graph.step.ops:
        for operand, x in enumerate(op.inputs):
            kind = graph.state[x.storage].kind if x.storage.role == "state" else ""
            written = op.writes and not operand and op.inputs[1].row_size
            if kind == "unchanged" and written:
                yield f"`{op!r}` changes `{x.storage.name}`"
            elif kind == "append-only" and written and not isinstance(op, Append):
                yield f"`{op!r}` writes the append-only `{x.storage.name}` with no bound at `pos`"
            elif kind in (*GROWING, "ring") and (operand or not (op.writes or isinstance(op, Bounded | Ring))):
                yield f"`{op!r}` reads the {kind} `{x.storage.name}` with no bound at `pos`"
