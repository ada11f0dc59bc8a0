"""A lifted program as plain data: a summary for `check`, and one step in full for `graph`."""

from __future__ import annotations

import warnings
from typing import Any

from lanec.base.errors import Error, Notice, suggest
from lanec.ir.graph import StepGraph
from lanec.lanes.model.model import Model
from lanec.lang.sources import source_of
from lanec.lang.usage import idle_redefinitions


def check(model: Model) -> dict[str, Any]:
    """Raises the program's first error. Real weights are bound by name and shape; none is read or packed."""
    steps = {name: _step(graph) for name, graph in model.graphs.items()}
    defaults = {(f"{span.file}:{span.line}", key, repr(x)): x for span, key, x in model.lifted.defaults}
    result = {
        "ok": True,
        "program": source_of(model.program).shown,
        "context": model.options.context,
        "steps": steps,
        "defaults": [{"place": place, "key": key, "value": x} for (place, key, _), x in defaults.items()],
        "unused": [{"place": f"{x.span.file}:{x.span.line}", "name": x.name} for x in model.lifted.unused],
    }
    if model.checkpoint.catalogue is not None:
        result["weights"] = {
            "tensors": len({source.key for source in model.sources.values()}),
            "count": weight_count(model),
        }
        notices = model.notices(model.job())
    else:
        notices = idle_redefinitions(model.lifted.unused)
    for notice in notices:
        warnings.warn(notice, Notice, stacklevel=2)
    return result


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


def signature(graph: StepGraph) -> str:
    results = ", ".join(x.type for x in graph.outputs)
    return f"{graph.name}({', '.join(map(repr, graph.params))})" + (f" -> {results}" if results else "")


def weight_count(model: Model) -> int:
    """The number of weights. Tensors that are tied count once."""
    return sum({source.key: x.row_size for x, source in model.sources.items()}.values())


def _step(graph: StepGraph) -> dict[str, Any]:
    state = [x for x in graph.declared if x.role == "state"]
    return {"signature": signature(graph), "ops": len(graph.ops), "state": len(state), "caches": len(graph.caches())}
