"""What the compiler makes of a program: each pass's notes, then state, kernels, waves and memory."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

from lanec.base.checks import one_of
from lanec.base.errors import Error
from lanec.base.progress import progress
from lanec.ir.constants import RecipeKeys
from lanec.ir.formats import KEY_BLOCK
from lanec.ir.graph import shape_text
from lanec.ir.job import Job, Note
from lanec.ir.kernels.storage import element_size
from lanec.ir.pipeline import PASSES, PIPELINE, Compiled, Program, compile_steps, program_after, step_text
from lanec.ir.plan import Launch, StepPlan
from lanec.lanes.backends.base import Builds, backend_class
from lanec.lanes.backends.cpu import CpuBackend
from lanec.lanes.backends.interpreted import InterpretedBackend
from lanec.lanes.model.model import Model
from lanec.lang.sources import source_of
from lanec.weights.recipes import Recipe, recipe_for

from .costs import expected_layout, weight_bytes
from .parallelism import parallelism
from .repeats import grouped, located, merged_path, pattern, site
from .training import training

ROWS = ("all", "logits", "time step")  # for people, the fixed domains


def is_interpreted(model: Model) -> bool:
    return issubclass(backend_class(model.target), InterpretedBackend)


def compile_model(model: Model, job: Job) -> Compiled:
    with progress("Compiling"):
        return compile_steps(model.graphs, model.cache_format, job, model.captured)


def explain(
    model: Model, emit: Path | None = None, arch: str | None = None, depth: int | None = None
) -> dict[str, Any]:
    """Compiles a model without reading weights. The generated source and the binaries go into any folder `emit`.

    With a `depth`, the CPU target also counts how its threads would share the work at that position.
    """
    result = {
        "program": source_of(model.program).shown,
        "target": model.target.name,
        "context": model.options.context,
        "interpreted": is_interpreted(model),
    }
    if is_interpreted(model):
        if emit is not None or arch is not None:
            raise Error(f"the `{model.target.name}` target is interpreted, so it has no code", "use `--target cpu`")
        return {**result, "steps": {name: {"ops": len(graph.ops)} for name, graph in model.graphs.items()}}
    job = model.job()
    compiled = compile_model(model, job)
    quant, readable = model.options.quant, model.target.formats
    recipes = [
        recipe_for(m.tensor, model.sources, quant if m.multiplied else None, readable) for m in compiled.matrices
    ]
    layouts = [expected_layout(model, recipe) for recipe in recipes]
    formats, sizes = [name for name, _ in layouts], [size for _, size in layouts]
    result |= {
        "passes": _passes(job),
        "slow": _merged([note for note in job.notes if note.outcome == "slow"]),
        "notices": list(dict.fromkeys(notice for recipe in recipes for notice in recipe.notices)),
        "state": _state(model, compiled, job),
        "training": training(model) if compiled.plan.state.dense_bytes else [],
        "steps": {name: _step(step, sizes) for name, step in compiled.plan.steps.items()},
        "kernels": len(compiled.codes),
        "memory": _memory(model, compiled, recipes),
    }
    backend = backend_class(model.target)
    if depth is not None and issubclass(backend, CpuBackend):
        with progress("Counting tasks"):
            result["parallelism"] = parallelism(model, compiled, recipes, depth)
    emits = next(kind for kind in backend.__mro__ if "emit" in vars(kind)) is not Builds
    if emits or emit is not None:
        with progress("Generating code"):
            result["code"] = backend.emit(compiled, formats, emit, arch)
    return result


def explain_after(model: Model, name: str) -> dict[str, Any]:
    """Each step as text, as a pass leaves it."""
    one_of("after", name, [each.name for each in PIPELINE])
    if is_interpreted(model):
        raise Error(f"the `{model.target.name}` target is interpreted, so it has no passes", "use `--target cpu`")
    with progress("Compiling"):
        program = program_after(name, Program(model.graphs, model.cache_format), model.job())
    return {"after": name, "steps": program.map(step_text).steps}


def _passes(job: Job) -> list[dict[str, Any]]:
    names = [each.name for each in PIPELINE]
    notes = {name: _merged([note for note in job.notes if note.stage == name]) for name in names}
    return [
        {"name": name, "on": job.is_on(name), "notes": notes[name]} for name in names if notes[name] or name in PASSES
    ]


def _merged(notes: list[Note]) -> list[dict[str, Any]]:
    return [
        {"outcome": same[0].outcome, "text": same[0].text, **located([note.origin for note in same])}
        for same in grouped(notes, lambda note: (note.outcome, note.text, site(note.origin)))
    ]


def _state(model: Model, compiled: Compiled, job: Job) -> list[dict[str, Any]]:
    """Each state tensor, with the note that the `rows` pass left on its write. A quantised KV cache is two tensors."""
    ways = {note.origin: note.text for note in job.notes if note.stage == "rows"}
    writes = [op for graph in model.graphs.values() for op in graph.ops if op.writes]
    runs = {op.output.storage.name: ways[op.origin] for op in writes if op.origin in ways}
    cache_of = {part: name for name, parts in compiled.caches.parts.items() for part in parts}
    rows = []
    for x in compiled.state:
        slab = compiled.plan.state.slabs[x.name]
        rows.append(
            {
                "name": x.name,
                "type": f"{slab.element}{shape_text(slab.shape)}",
                "stored": "paged" if slab.paged else "whole",
                "bytes": slab.size * element_size(slab.element),
                "runs": runs.get(cache_of.get(x.name, x.name), "with the kernel that writes it"),
                "line": str(x.origin),
            }
        )
    groups = grouped(rows, lambda row: tuple({**row, "name": pattern(str(row["name"]))}.values()))
    return [{**same[0], "name": merged_path(str(row["name"]) for row in same), "count": len(same)} for same in groups]


def _step(step: StepPlan, sizes: list[float]) -> dict[str, Any]:
    looped = {index for loop in step.loops for index in loop}
    domains = [*ROWS, *map(str, step.counts)]

    def rows(launch: Launch) -> str:
        return domains[launch.domain] + (f", if {launch.guard.origin}" if launch.guard else "")

    def likeness(index: int) -> object:
        return index in looped, *((x.label, rows(x), site(x.origin)) for x in step.waves[index])

    def kernel(same: tuple[Launch, ...]) -> dict[str, Any]:
        facts = {"kernel": same[0].code, "label": same[0].label, "rows": rows(same[0])}
        return {**facts, "weight_bytes": weight_bytes(same[0], sizes), **located([x.origin for x in same])}

    schedule = [
        {
            "waves": same,
            "looped": same[0] in looped,
            "kernels": [kernel(launches) for launches in zip(*(step.waves[index] for index in same), strict=True)],
        }
        for same in grouped(range(len(step.waves)), likeness)
    ]
    return {
        "waves": len(step.waves),
        "launches": sum(map(len, step.waves)),
        "activation_bytes": {name: size for name, size in zip(domains, step.row_bytes, strict=True) if size},
        "schedule": schedule,
    }


def _memory(model: Model, compiled: Compiled, recipes: list[Recipe]) -> dict[str, Any]:
    keys = RecipeKeys(lambda x: model.sources[x].key if x.sources else None)
    weights: Counter[str] = Counter()
    for recipe in {(keys[recipe.tensor], recipe.format): recipe for recipe in recipes}.values():
        layout, size = expected_layout(model, recipe)
        weights[layout] += round(size * recipe.tensor.row_size)
    state = compiled.plan.state
    return {
        "weights": dict(weights.most_common()),
        "formats_assumed": model.checkpoint.catalogue is None and model.options.quant is None,
        "constant_bytes": compiled.plan.constant_bytes,
        "state_bytes": state.dense_bytes,
        "page_bytes": state.page_bytes,
        "page_positions": KEY_BLOCK,
        "pages": -(-model.options.context // KEY_BLOCK) if state.page_bytes else 0,
    }
