"""Write what a model does for one token; get an inference engine."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, ParamSpec

from lanec.base.errors import Error, Notice
from lanec.ir.graph import StepGraph
from lanec.ir.target import Target, register_target
from lanec.lanes.backends.budget import OutOfMemory
from lanec.lanes.engine.engine import Engine
from lanec.lanes.engine.request import QueueFull, Request, Update
from lanec.lanes.lane import Lane
from lanec.lanes.loading import Program, load_model, program_for
from lanec.lanes.model.options import context_for
from lanec.lanes.state.edits import Edit
from lanec.lanes.state.sequence import Sequence
from lanec.weights.adapters import Adapter
from lanec.weights.config import overlay

if TYPE_CHECKING:
    from lanec import ops
    from lanec.ir.pipeline import PASSES
    from lanec.tracing.function import jit
    from lanec.tracing.trace import trace

__all__ = [
    "PASSES",
    "Adapter",
    "Edit",
    "Engine",
    "Error",
    "Lane",
    "Notice",
    "OutOfMemory",
    "QueueFull",
    "Request",
    "Sequence",
    "StepGraph",
    "Target",
    "Update",
    "compile",
    "jit",
    "lift",
    "ops",
    "register_target",
    "trace",
    "verify",
]

Arguments = ParamSpec("Arguments")


def __getattr__(name: str) -> Any:
    """A warm start of a lane loads neither the parser, which tracing needs, nor the passes."""
    modules = {"jit": "lanec.tracing.function", "trace": "lanec.tracing.trace", "ops": "lanec.ops"}
    modules |= {"PASSES": "lanec.ir.pipeline", "nn": "lanec.nn"}
    if name not in modules:
        raise AttributeError(f"module 'lanec' has no attribute {name!r}")
    module = import_module(modules[name])
    return module if name in ("ops", "nn") else getattr(module, name)


def _with_arguments_of(load: Callable[Arguments, object]) -> Callable[[Callable[..., Lane]], Callable[Arguments, Lane]]:
    """Editors, type checkers and `help` then show those arguments."""

    def signed(function: Any) -> Any:
        function.__signature__ = inspect.signature(load).replace(return_annotation="Lane")
        return function

    return signed


@_with_arguments_of(load_model)
def compile(*arguments: Any, **options: Any) -> Lane:
    """Compiles a program and binds it to weights. `docs/api.md` describes each argument."""
    return Lane(load_model(*arguments, **options))


def lift(program: Program, config: Mapping[str, Any] | None = None, context: int | None = None) -> dict[str, StepGraph]:
    """A program's steps, by name. It needs no weights."""
    from lanec.lang import lifter

    settings = overlay({}, config)
    return lifter.lift(program_for(program, settings), settings, context_for(settings, context)).graphs


def verify(
    program: Program = None,
    *,
    against: object = "interpreter",
    reference: str | None = None,
    rename: Mapping[str, str] | None = None,
    tokens: Iterable[int] | None = None,
    length: int = 36,
    seed: int = 0,
    tolerance: float | None = None,
    **options: Any,
) -> dict[str, Any]:
    """What `lanec verify --json` prints. `against` can be a torch module, and `options` are those of `compile`."""
    from lanec.lanes.state.arguments import as_tokens
    from lanec.tools.step_calls import StepCalls
    from lanec.tools.verify_against import verify_against

    arguments = {"program": program, "weights": None, **options}
    ids = None if tokens is None else as_tokens(tokens).tolist()
    return verify_against(arguments, against, reference, rename or {}, ids, length, seed, tolerance, StepCalls())
