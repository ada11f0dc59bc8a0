"""From a `.step` file and a config to a graph for each step."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lanec.base.collector import collector_paused
from lanec.base.errors import Error, Span
from lanec.ir.builder import MAX_RUNTIME_ELEMENTS, NOWHERE, assign_roles, check_shape
from lanec.ir.graph import StepGraph

from .expressions import MissingKey
from .sources import Files, ProgramSource, source_of
from .statements import Module, Runner
from .steps import assemble, run_step
from .storage import Storage, check_initial
from .usage import Definition
from .values import Config, Value
from .whole_numbers import Floats, with_sizes_as_integers

GIVEN = ("config", "context", "draft_config")  # the built-in names whose values differ from one lift to the next
NewRunner = Callable[[dict[str, Value], frozenset[str]], Runner]


@dataclass(frozen=True)
class Lifted:
    graphs: dict[str, StepGraph]
    sources: dict[str, str | None]  # each file read, by `Source.path`: its SHA-256; none where a `use` found no file
    defaults: list[tuple[Span, str, Any]]  # each default taken: its place, the key, and the value as plain data
    named: set[str]  # the paths of all declared tensors
    variables: dict[str, str | float]  # the strings and numbers that the top level binds
    unused: list[Definition]  # those in the user's own files that nothing uses
    files: Files = field(default_factory=Files)  # the texts as they were read


@collector_paused()
def lift(
    path: ProgramSource,
    config: Mapping[str, Any],
    context: int,
    new_runner: NewRunner = Runner,
    *,
    draft: Mapping[str, Any] | None = None,
) -> Lifted:
    """One lift may take several runs, each by a new runner. `draft` is the program's `draft_config`."""

    def run(floats: Floats, separate: frozenset[str] = frozenset()) -> Lifted:
        draft_config = None if draft is None else Config("draft_config", draft, floats)
        given = dict(zip(GIVEN, (Config("config", config, floats), context, draft_config), strict=True))
        runner = new_runner(given, separate)
        return _lift(runner, path, context) or run(floats, frozenset(runner.storage.written_in_instances))

    return with_sizes_as_integers(run)


def _lift(runner: Runner, path: ProgramSource, context: int) -> Lifted | None:
    runner.emitter.context = context
    runner.files.hold(path)
    try:
        module = runner.load(source_of(path))
        graphs = _graphs(runner, module)
    except Error as error:
        cause = error.config.missing(error.key) if isinstance(error, MissingKey) else error
        origin = runner.emitter.origin
        raise cause.at(None if origin is NOWHERE else origin) from None
    if graphs is None:
        return None
    variables = {name: value for name, value in module.scope.names.items() if isinstance(value, str | int | float)}
    named, unused = set(runner.storage.tensors), runner.usage.unused()
    return Lifted(graphs, runner.files.digests, list(runner.defaults), named, variables, unused, runner.files)


def _graphs(runner: Runner, module: Module) -> dict[str, StepGraph] | None:
    """None if instances turn out to have state, which this lift has shared among them."""
    top_level, declared, bindings = runner.emitter.ops, runner.storage.seen, runner.bindings
    runner.in_step = True
    drafts = []
    for step in module.steps.values():
        runner.emitter.spend(len(top_level) + len(declared) + len(bindings))
        runner.emitter.ops, runner.bindings = [], dict(bindings)
        runner.storage.start_step(declared)
        runner.usage.use(step.name, step)
        drafts.append(run_step(runner, step))
    if runner.storage.written_in_instances and not runner.storage.separate:
        return None
    runner.replacements.refuse_idle()
    ops = [*top_level, *(op for draft in drafts for op in draft.ops)]
    assign_roles(ops)
    _finish_declared(runner.storage)
    order = {op: number for number, op in enumerate(ops)}
    return {draft.name: assemble(draft, top_level, order) for draft in drafts}


def _finish_declared(storage: Storage) -> None:
    """Checks and completes the declared tensors, once it is known which are state."""
    storage.refuse_shared_state()
    for tensor in storage.tensors.values():
        check_initial(tensor)
        if tensor.role == "state":
            check_shape(tensor.shape, MAX_RUNTIME_ELEMENTS, tensor.origin)
        elif not tensor.sources and not tensor.initial:
            tensor.sources = (tensor.name,)
