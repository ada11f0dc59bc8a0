"""Compares two models: programs, configs, checkpoints or targets. The weights' values are not read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from lanec.ir.graph import StepGraph
from lanec.ir.structure import structure
from lanec.lanes.model.model import Model

from .explain import compile_model, is_interpreted
from .listing import signature, weight_count
from .repeats import grouped, merged_path, pattern, place

Change = dict[str, Any]


def diff(first: Model, second: Model) -> dict[str, Any]:
    """For each section, what is `added`, `removed` or `changed` in the second."""
    ours, theirs = _facts(first), _facts(second)
    sections = {name: list(_changes(ours[name], theirs[name])) for name in ours}
    for name in ("tensors", "state"):
        sections[name] = _merged(sections[name])
    shared = [name for name in first.graphs if name in second.graphs]
    sections["first_op"] = [x for name in shared for x in _first_difference(first.graphs[name], second.graphs[name])]
    return {"same": not any(sections.values()), **sections}


def _facts(model: Model) -> dict[str, Mapping[str, Any]]:
    graphs = model.graphs
    declared = dict.fromkeys(x for graph in graphs.values() for x in graph.declared)
    caches = {name for graph in graphs.values() for name in graph.caches()}
    stored = {x: f" as {source.format}" for x, source in model.sources.items()}
    options = {"context": model.options.context, "quant": model.options.quant, "cache": model.cache_format}
    return {
        "options": {"target": model.target.name, **options, "precision": model.options.precision},
        "config": dict(_flat(model.config)),
        "parameters": {
            **{name: signature(graph) for name, graph in graphs.items()},
            "weight count": weight_count(model),
        },
        "ops": Counter(f"{name}: {op.label}" for name, graph in graphs.items() for op in graph.ops),
        "tensors": {x.name: x.type + stored.get(x, "") for x in declared if x.role != "state"},
        "state": {x.name: x.type + " cache" * (x.name in caches) for x in declared if x.role == "state"},
        "plan": _plan(model),
    }


def _flat(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _plan(model: Model) -> dict[str, Any]:
    if is_interpreted(model):
        return {"kernels": "interpreted"}
    compiled = compile_model(model, model.job())
    facts = {"kernels": len(compiled.codes)}
    for name, step in compiled.plan.steps.items():
        facts[f"{name}: launches"], facts[f"{name}: waves"] = sum(map(len, step.waves)), len(step.waves)
        facts[f"{name}: activation bytes a row"] = sum(step.row_bytes)
    return facts


def _changes(first: Mapping[str, Any], second: Mapping[str, Any]) -> Iterator[Change]:
    for name in {**first, **second}:
        a, b = first.get(name), second.get(name)
        change = "added" if name not in first else "removed" if name not in second else "changed"
        if change != "changed" or (a != b and repr(a) != repr(b)):  # NaN is not equal to itself
            yield {"name": name, "change": change, "first": a, "second": b}


def _merged(changes: list[Change]) -> list[Change]:
    groups = grouped(changes, lambda x: (pattern(x["name"]), x["first"], x["second"]))
    return [{**same[0], "name": merged_path(x["name"] for x in same), "count": len(same)} for same in groups]


def _first_difference(first: StepGraph, second: StepGraph) -> Iterator[Change]:
    """Equal counts of ops can hide a changed number or operand."""
    ours, theirs = (structure(x.params, x.ops, x.outputs, ignored=("message", "hint")) for x in (first, second))
    for at, (a, b) in enumerate(zip(ours, theirs, strict=False)):
        if a != b:
            yield {"name": first.name, "change": "changed", "first": _line(first, at), "second": _line(second, at)}
            return


def _line(graph: StepGraph, at: int) -> str:
    if at == len(graph.ops):
        return f"return {', '.join(x.name for x in graph.outputs)}"
    return f"{graph.ops[at]!r} at {place(graph.ops[at].origin)}"
