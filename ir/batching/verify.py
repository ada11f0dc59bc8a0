"""Checks that a batched graph gives, on all rows at once, what its step gives row by row."""

from __future__ import annotations

from collections.abc import Iterator

from ..graph import Tensor
from ..ops import Attention, Matmul
from .accesses import find_accesses
from .graph import BatchedGraph, Region, Scan, ops_of
from .ops import Append, Prefix
from .positions import BATCHED_STEP, position
from .rows import touching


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
    carriers = {x: region for region in regions for x in region.carried}
    for x, ops in touching(graph.step, graph.inlined).items():
        for at, write in enumerate(ops):
            if write.writes and write.output.storage is x:
                moved = (op for n, op in enumerate(ops) if (place[op.output] < place[write.output]) != (n < at))
                yield from (f"`{op!r}` has moved past `{write!r}`" for op in moved)
        in_order = x in carriers and set(carriers[x].body).issuperset(ops)
        if graph.step.name == BATCHED_STEP and graph.state[x].kind == "recurrent" and not in_order:
            yield f"the recurrent `{x.name}` is used outside a region that carries it"
    if graph.step.name == BATCHED_STEP:
        yield from _cache_faults(graph)


def _cache_faults(graph: BatchedGraph) -> Iterator[str]:
    pos, looked_back = position(graph.step.context), set[Tensor]()
    for access in find_accesses(graph.step):
        kind, name = graph.state[access.state].kind, access.state.name
        if kind == "unchanged" and access.writes:
            yield f"`{access.op!r}` changes `{name}`"
        elif kind == "append-only" and not (isinstance(access.op, Append | Prefix) and access.last == pos):
            yield f"`{access.op!r}` uses the append-only `{name}` with no bound at `pos`"
        elif kind == "append-only" and access.writes and access.state in looked_back:
            yield f"`{access.op!r}` comes after a read of the earlier rows of `{name}`"
        if access.first != pos:
            looked_back.add(access.state)
