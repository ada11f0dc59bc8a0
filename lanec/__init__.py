"""Write what a model does for one token; get an inference engine."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

from lanec.ir.errors import Error, Notice
from lanec.ir.graph import StepGraph
from lanec.ir.job import PASSES
from lanec.ir.target import Target, register_target
from lanec.lanes.adapters import Adapter
from lanec.lanes.backends.base import OutOfMemory
from lanec.lanes.engine.engine import Engine
from lanec.lanes.engine.request import QueueFull, Request, Update
from lanec.lanes.lane import Lane
from lanec.lanes.loading import Program, config_with, load_model, program_for
from lanec.lanes.options import DEFAULT_READERS, context_for
from lanec.lanes.sequence import Sequence
from lanec.lanes.weights.checkpoint import Weights

if TYPE_CHECKING:
    from lanec import ops
    from lanec.lanes.jit.function import jit
    from lanec.lanes.jit.trace import trace

__all__ = [
    "PASSES",
    "Adapter",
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
]


def __getattr__(name: str) -> Any:
    """Tracing needs the parser, which a warm start of a lane does not load."""
    modules = {"jit": "lanec.lanes.jit.function", "trace": "lanec.lanes.jit.trace", "ops": "lanec.ops"}
    if name not in modules:
        raise AttributeError(f"module 'lanec' has no attribute {name!r}")
    module = import_module(modules[name])
    return module if name == "ops" else getattr(module, name)


def compile(
    program: Program = None,
    *,
    weights: Weights,
    config: Mapping[str, Any] | None = None,
    target: str = "auto",
    context: int | None = None,
    threads: int | None = None,
    quant: str | None = None,
    cache: str | None = None,
    chunk: int | None = None,
    optimize: bool = True,
    without: str | Iterable[str] = (),
    capture: str | Iterable[str] = (),
    prefetch: int | None = DEFAULT_READERS,
    stream: Any = None,
    device_results: bool = False,
    memory: int | str | None = None,
    lora_rank: int | None = None,
) -> Lane:
    """Compiles a program and binds it to weights. `docs/api.md` describes each argument."""
    return Lane(
        load_model(
            program,
            weights=weights,
            config=config,
            target=target,
            context=context,
            threads=threads,
            quant=quant,
            cache=cache,
            chunk=chunk,
            optimize=optimize,
            without=without,
            capture=capture,
            prefetch=prefetch,
            stream=stream,
            device_results=device_results,
            memory=memory,
            lora_rank=lora_rank,
        )
    )


def lift(program: Program, config: Mapping[str, Any] | None = None, context: int | None = None) -> dict[str, StepGraph]:
    """A program's steps, by name. It needs no weights."""
    from lanec.lang import lifter

    settings = config_with({}, config)
    return lifter.lift(program_for(program, settings), settings, context_for(settings, context)).graphs
