"""Numbers the kernels, matrices, constants and checks of a program's steps, and writes its plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lanec.base.errors import Origin

from . import ops
from .affine import nominal
from .builder import Builder
from .constants import RecipeKeys
from .graph import StepGraph, Tensor
from .kernels.code import Code
from .kernels.expr import walk
from .kernels.graph import KernelGraph
from .kernels.kernel import FIXED_DOMAINS, Attention, Kernel, Matmul, Stages
from .kernels.schedule import Argument
from .kernels.storage import StateLayout, aligned, element_size
from .plan import Check, Guard, Launch, Requirement, Signature, StepPlan
from .rescan import plan_rescan


@dataclass
class Matrix:
    """A constant that kernels read in panels: the matrix of a matmul, or else a table of rows."""

    tensor: Tensor
    multiplied: bool


class Scheduled(NamedTuple):
    """What a step's launches stand for."""

    graph: StepGraph
    kernels: list[tuple[Kernel, list[Argument]]]  # one for each launch, in the order of the waves


@dataclass
class Planner:
    layout: StateLayout
    codes: dict[Code, int] = field(default_factory=dict)
    matrices: list[Matrix] = field(default_factory=list)
    constants: list[tuple[Tensor, int]] = field(default_factory=list)  # with their offsets
    constant_bytes: int = 0
    scheduled: dict[str, Scheduled] = field(default_factory=dict)
    _recipes: RecipeKeys = field(default_factory=RecipeKeys)
    _placed: dict[tuple[str, str], int] = field(default_factory=dict)

    def plan_step(self, step: KernelGraph, captured: tuple[str, ...]) -> StepPlan:
        graph, kernels, scheduled = step.graph, step.kernels, step.codes
        self.scheduled[graph.name] = Scheduled(graph, [(k, scheduled[k][1]) for wave in step.waves for k in wave])
        checks = _checks(graph)
        numbers = {
            **step.offsets,
            **{x: number for number, x in enumerate((*graph.params, *graph.outputs))},
            **{x: number for number, x in enumerate(checks)},
        }

        guards: dict[Tensor | None, Guard] = {
            x: Guard(x.op.number, step.offsets[x], buffer.stride, x.op.origin)
            for x, buffer in step.activations.items()
            if isinstance(x.op, ops.Branch)
        }
        routers: dict[tuple[Tensor, ...], int] = {}

        def launch(kernel: Kernel) -> Launch:
            code, arguments = scheduled[kernel]
            members = kernel.members if isinstance(kernel, Matmul) else []
            ids = kernel.ids if isinstance(kernel, Matmul) else None
            multiplied = {member.matrix: member.sums.row_size for member in members}
            args = tuple(self._number(argument, numbers, argument.tensor in multiplied) for argument in arguments)
            matrices = tuple(
                (number, multiplied[x] * nominal(x.shape[-1]) / x.row_size, multiplied[x] * nominal(x.shape[-1]))
                for (x, buffer), number in zip(arguments, args, strict=True)
                if buffer.space == "matrix" and x in multiplied
            )
            domain = step.domains.index(kernel.rows)
            traffic, lines = _traffic(kernel, arguments), _lines(kernel)
            return Launch(
                self.codes.setdefault(code, len(self.codes)),
                domain,
                args,
                routers.setdefault(ids.operands[1:], len(routers)) if ids else None,
                _label(kernel),
                max(lines, key=lambda line: line[1])[0],
                matrices,
                *traffic,
                lines,
                guards.get(kernel.guard),
            )

        written = [self.layout.slabs[x.name] for kernel in kernels for x in kernel.writes if x.role == "state"]
        return StepPlan(
            Signature.of(graph, captured),
            counts=step.domains[len(FIXED_DOMAINS) :],  # type: ignore[arg-type]
            row_bytes=step.row_bytes,
            waves=tuple(tuple(map(launch, wave)) for wave in step.waves),
            loops=step.loops,
            checks=tuple(checks.values()),
            requirements=tuple(
                Requirement(op.value, op.exact, Check(op.message, op.hint, op.origin))
                for op in graph.ops
                if isinstance(op, ops.Require)
            ),
            writes_dense=any(not slab.paged and not slab.read_only for slab in written),
            writes_pages=any(slab.paged for slab in written),
            writes_read_only=any(slab.read_only for slab in written),
            overwrites_pages=any(slab.overwritten for slab in written),
            rescan=plan_rescan(step, self.layout),
        )

    def _number(self, argument: Argument, numbers: Mapping[Tensor, int], multiplied: bool) -> int:
        x, space = argument.tensor, argument.buffer.space
        if space in ("state", "page"):
            return self.layout.slabs[x.name].offset
        if space not in ("constant", "matrix"):
            return numbers[x]
        if strips := argument.buffer.strips:
            builder = Builder()
            x = builder.transpose(builder.reshape(x, strips.cut(x.shape)), strips.axes(len(x.shape)))
        key = ("matmul" if multiplied and space == "matrix" else space, self._recipes[x])
        if key not in self._placed and space == "matrix":
            self._placed[key] = len(self.matrices)
            self.matrices.append(Matrix(x, multiplied))
        elif key not in self._placed:
            self._placed[key] = self.constant_bytes
            self.constants.append((x, self.constant_bytes))
            self.constant_bytes += aligned(x.row_size * element_size(x.dtype))
        return self._placed[key]


def _checks(graph: StepGraph) -> dict[Tensor, Check]:
    """In the program's order, so that the lowest number that fails is the first."""
    return {op.output: Check(op.message, op.hint, op.origin) for op in graph.all_ops() if isinstance(op, ops.Check)}


def _label(kernel: Kernel) -> str:
    if isinstance(kernel, Matmul):
        shapes = " + ".join(str(member.matrix.shape[-2]) for member in kernel.members)
        ends = [f"prologue of {len(kernel.prologue)}"] * bool(kernel.prologue)
        fused = sum(len(section.epilogue) - len(section.members) for section in kernel.sections)
        ends += [f"epilogue of {fused}"] * bool(fused)
        kind = "gathered matmul" if kernel.ids else "matmul"
        return ", ".join([f"{kind} {kernel.vector.out.shape[-1]} → {shapes}", *ends])
    if isinstance(kernel, Attention):
        return "attention"
    assert isinstance(kernel, Stages)
    labels = " ".join(dict.fromkeys(stage.op.label for stage in kernel.stages))
    return f"scan: {labels}" if kernel.scan else labels


def _lines(kernel: Kernel) -> tuple[tuple[Origin, float], ...]:
    if isinstance(kernel, Stages):
        parts = [(stage.op.origin, stage.nest.work * len(list(walk(stage.nest.value)))) for stage in kernel.stages]
    elif isinstance(kernel, Matmul):
        parts = [(member.op.origin, member.sums.row_size) for member in kernel.members]
    else:
        parts = [(kernel.origin, 1)]
    total = sum(work for _, work in parts)
    return tuple((origin, work / total if total else 1 / len(parts)) for origin, work in parts)


def _traffic(kernel: Kernel, arguments: Sequence[Argument]) -> tuple[int, int]:
    row_bytes = key_bytes = 0
    for x, buffer in arguments:
        if buffer.space in ("matrix", "check"):
            continue
        size = x.row_size * element_size(buffer.element)
        if buffer.slab and buffer.slab.order != "plain":
            size //= buffer.slab.shape[0] * buffer.slab.every
            if isinstance(kernel, Attention):
                key_bytes += size
                continue
        row_bytes += size
    return row_bytes, key_bytes
