"""Lifts a program, and says what it found."""

from __future__ import annotations

import warnings
from typing import Any

from lanec.base.errors import Notice
from lanec.ir.graph import StepGraph
from lanec.lanes.model.model import Model
from lanec.lang.sources import source_of


def check(model: Model) -> dict[str, Any]:
    """Raises the program's first error. Real weights are bound by name and shape; none is read or packed."""
    steps = {name: _step(graph) for name, graph in model.graphs.items()}
    defaults = dict.fromkeys((f"{span.file}:{span.line}", key, repr(x)) for span, key, x in model.lifted.defaults)
    values = {repr(value): value for _, _, value in model.lifted.defaults}
    result = {
        "ok": True,
        "program": source_of(model.program).shown,
        "context": model.options.context,
        "steps": steps,
        "defaults": [{"place": place, "key": key, "value": values[text]} for place, key, text in defaults],
    }
    if model.checkpoint.catalogue is not None:
        result["weights"] = {
            "tensors": len({source.key for source in model.sources.values()}),
            "count": weight_count(model),
        }
        for notice in model.notices(model.job()):
            warnings.warn(notice, Notice, stacklevel=2)
    return result


def signature(graph: StepGraph) -> str:
    results = ", ".join(x.type for x in graph.outputs)
    return f"{graph.name}({', '.join(map(repr, graph.params))})" + (f" -> {results}" if results else "")


def weight_count(model: Model) -> int:
    """The number of weights. Tensors that are tied count once."""
    return sum({source.key: x.row_size for x, source in model.sources.items()}.values())


def _step(graph: StepGraph) -> dict[str, Any]:
    state = [x for x in graph.declared if x.role == "state"]
    return {"signature": signature(graph), "ops": len(graph.ops), "state": len(state), "caches": len(graph.caches())}
