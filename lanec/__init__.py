"""Write what a model does for one token; get an inference engine."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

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
    "lift",
    "register_target",
]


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
