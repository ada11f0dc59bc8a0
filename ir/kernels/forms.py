"""The forms of a step from its kernels to its plan. Each holds the one before it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..graph import StepGraph, Tensor
from ..job import Job
from .code import Buffer, Code
from .kernel import Kernel, Rows, flatten
from .memory import MemoryPlan, plan_memory
from .schedule import Argument, Scheduler
from .storage import StateLayout
from .waves import Waves, form_waves


@dataclass(frozen=True)
class KernelGraph:
    graph: StepGraph
    kernels: Sequence[Kernel]


@dataclass(frozen=True)
class InWaves(KernelGraph):
    waves: Waves


@dataclass(frozen=True)
class WithCode(InWaves):
    layout: StateLayout
    domains: tuple[Rows, ...]
    codes: Mapping[Kernel, tuple[Code, list[Argument]]]

    @property
    def activations(self) -> dict[Tensor, Buffer]:
        return {x: buffer for _, args in self.codes.values() for x, buffer in args if buffer.space == "activation"}


@dataclass(frozen=True)
class WithMemory(WithCode):
    memory: MemoryPlan


def in_waves(step: KernelGraph, job: Job) -> InWaves:
    return InWaves(step.graph, step.kernels, form_waves(step.kernels, job))


def with_code(step: InWaves, layout: StateLayout, job: Job) -> WithCode:
    scheduler = Scheduler(step.graph, step.kernels, layout, job.target)
    codes = {kernel: scheduler.schedule(kernel) for kernel in flatten(step.kernels)}
    return WithCode(step.graph, step.kernels, step.waves, layout, scheduler.domains, codes)


def with_memory(step: WithCode, job: Job) -> WithMemory:
    return WithMemory(**vars(step), memory=plan_memory(step.waves, step.activations, job))
