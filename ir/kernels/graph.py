"""A step, from its kernels on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..graph import StepGraph, Tensor
from .code import Buffer, Code
from .kernel import Kernel, Rows
from .schedule import Argument


@dataclass(frozen=True)
class KernelGraph:
    """Each group of fields after `kernels` is empty until the pass that it names has run."""

    graph: StepGraph
    kernels: Sequence[Kernel]
    # waves
    waves: Sequence[Sequence[Kernel]] = ()
    loops: tuple[range, ...] = ()  # the ranges of waves that repeat for each position
    # schedule
    domains: tuple[Rows, ...] = ()
    codes: Mapping[Kernel, tuple[Code, list[Argument]]] = field(default_factory=dict)
    # memory
    offsets: Mapping[Tensor, int] = field(default_factory=dict)
    row_bytes: tuple[int, ...] = ()  # by domain

    @property
    def activations(self) -> dict[Tensor, Buffer]:
        return {x: buffer for _, args in self.codes.values() for x, buffer in args if buffer.space == "activation"}
