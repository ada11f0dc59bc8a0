"""A lifted step as plain data: its tensors, roles, caches and ops."""

from __future__ import annotations

from typing import Any

from lanec.base.errors import Error, suggest
from lanec.ir.graph import StepGraph
from lanec.lanes.model.model import Model

from .check import signature


def chosen_step(model: Model, name: str | None = None) -> StepGraph:
    """The step of this name: by default `decode`, or else the first."""
    graphs = model.graphs
    if name is None:
        return graphs.get("decode") or next(iter(graphs.values()))
    if name not in graphs:
        raise Error(f"the program has no step `{name}`", suggest(name, graphs, f"its steps are {', '.join(graphs)}"))
    return graphs[name]


def listing(graph: StepGraph) -> dict[str, Any]:
    return {
        "step": graph.name,
        "signature": signature(graph),
        "tensors": [{"name": x.name, "type": x.type, "role": x.role} for x in (*graph.params, *graph.declared)],
        "caches": sorted(graph.caches()),
        "ops": [
            {
                "op": op.label,
                "text": repr(op),
                "inputs": [x.name for x in op.inputs],
                "output": op.output.name,
                "type": op.output.type,
                "role": op.output.role,
                "line": str(op.origin),
                "path": op.origin.path,
                "name": op.origin.name,
            }
            for op in graph.ops
        ],
        "outputs": [x.name for x in graph.outputs],
    }
