"""Stages, and the kernels that group them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

from lanec.base.errors import Origin

from .. import ops
from ..affine import Affine
from ..formats import KEY_BLOCK
from ..graph import Op, Tensor
from .expr import Load, Nest, loads

# The rows that a kernel runs over: one of these, or a row count.
CALLS = "calls"  # one for each call of the step; a batch of `decode` has one for each (sequence, position)
LOGITS_ROWS = "logits"  # the logits rows: the calls whose outputs are returned
TIME_STEP = "time step"  # in a loop over time: one call from each sequence
FIXED_DOMAINS = (CALLS, LOGITS_ROWS, TIME_STEP)
Rows: TypeAlias = str | Affine

MOST_MEMBERS = 8  # matmuls in one kernel


def ranking_words(k: int) -> int:
    """The memory in which a sweep finds its `k` best: a header, and two lists with room for as many again."""
    return 4 + 4 * (k + max(k, KEY_BLOCK))


class Stage(NamedTuple):
    """A nest, and the tensors in its slots. Equal layers have equal nests."""

    nest: Nest
    operands: tuple[Tensor, ...]  # the output first; state stands here as its declared tensor
    op: Op
    looks_back: bool = False  # whether it reads what other rows write, and so needs a barrier after them

    @property
    def out(self) -> Tensor:
        return self.operands[0]

    @property
    def reads(self) -> tuple[Tensor, ...]:
        """A write to state counts as a read, which keeps writes in order."""
        return self.operands if self.out.role == "state" else self.operands[1:]

    def loads_of(self, tensor: Tensor) -> list[Load]:
        return [load for load in loads(self.nest) if self.operands[load.slot] is tensor]


@dataclass(frozen=True, eq=False)
class Kernel:
    rows: Rows
    # The flag of a run-time branch. The kernel may be left out for rows in which it is false.
    guard: Tensor | None = field(default=None, kw_only=True)

    def all_stages(self) -> Iterable[Stage]:
        raise NotImplementedError

    @cached_property
    def reads(self) -> dict[Tensor, None]:
        """An ordered set, as is `writes`."""
        return self.guards | {x: None for stage in self.all_stages() for x in stage.reads}

    @property
    def guards(self) -> dict[Tensor, None]:
        return {self.guard: None} if self.guard else {}

    @cached_property
    def writes(self) -> dict[Tensor, None]:
        return {stage.out: None for stage in self.all_stages()}

    @property
    def origin(self) -> Origin:
        return next(iter(self.all_stages())).op.origin


@dataclass(frozen=True, eq=False)
class Stages(Kernel):
    """Stages in order, split along an axis that they share. A scan runs each sequence's rows in order too."""

    stages: tuple[Stage, ...]
    scan: bool = False
    strips: bool = False  # whether a scan is split into strips, where it can be
    parts: int = 0  # if the stages were built for one of this many tasks

    def all_stages(self) -> Iterable[Stage]:
        return self.stages

    @property
    def apart(self) -> bool:
        """Whether it joins no other kernel. An FFT costs too much to repeat, and a target may hand it to a library."""
        return any(stage.nest.fn == "rfft" or stage.looks_back for stage in self.stages)


class Member(NamedTuple):
    op: ops.Matmul
    sums: Tensor  # its result, which exists only a tile at a time

    @property
    def matrix(self) -> Tensor:
        return self.op.matrix


class Section(NamedTuple):
    """Matmuls that are tiled together, and the stages that run on each tile."""

    members: tuple[Member, ...]
    epilogue: tuple[Stage, ...]


@dataclass(frozen=True, eq=False)
class Matmul(Kernel):
    """Matmuls of constant matrices with one input."""

    vector: Stage  # gives the input
    ids: Stage | None  # gives the choice of matrix
    sections: tuple[Section, ...]
    prologue: tuple[Stage, ...] = ()  # what `vector` needs; nothing else sees these results

    def all_stages(self) -> Iterator[Stage]:
        yield from (*self.prologue, *self.inputs)
        for section in self.sections:
            yield from section.epilogue

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return (self.vector, self.ids) if self.ids else (self.vector,)

    @cached_property
    def members(self) -> list[Member]:
        return [member for section in self.sections for member in section.members]

    @cached_property
    def reads(self) -> dict[Tensor, None]:
        private = {stage.out for stage in self.prologue}
        return self.guards | {x: None for stage in self.all_stages() for x in stage.reads if x not in private}

    @cached_property
    def writes(self) -> dict[Tensor, None]:
        return {stage.out: None for section in self.sections for stage in section.epilogue}

    @property
    def origin(self) -> Origin:
        return self.members[0].op.origin

    @cached_property
    def input(self) -> tuple[object, ...]:
        """Equal for kernels that multiply the same vectors, and choose their matrices alike."""
        hooks = [(stage.nest, stage.operands[1:]) for stage in self.inputs]
        return (self.rows, self.guard, self.members[0].matrix.shape[:-2], *hooks)


@dataclass(frozen=True, eq=False)
class Attention(Kernel):
    """Attention. Each stage fills or reads a tile for one query and key head, or for one block of keys."""

    op: ops.Attention
    causal: bool
    window: int | None
    extent: tuple[Stage, Stage]  # the query's position, and the number of keys
    query: tuple[Stage, Stage]  # [heads in a group, d], and the sinks
    keys: Stage  # [d, KEY_BLOCK]
    values: Stage  # [KEY_BLOCK, dv padded to whole vectors]
    score: tuple[Stage, ...]  # for one pair; the last one replaces the score
    result: Stage

    def all_stages(self) -> Iterable[Stage]:
        return (self.result, *self.extent, *self.query, self.keys, self.values, *self.score)


@dataclass(frozen=True, eq=False)
class TimeLoop(Kernel):
    """Kernels that run once for each position of a batch, over one row from each sequence."""

    body: tuple[Kernel, ...]

    def all_stages(self) -> Iterable[Stage]:
        return (stage for kernel in self.body for stage in kernel.all_stages())

    @cached_property
    def reads(self) -> dict[Tensor, None]:
        return {x: None for kernel in self.body for x in kernel.reads}

    @cached_property
    def writes(self) -> dict[Tensor, None]:
        return {x: None for kernel in self.body for x in kernel.writes}


def flatten(kernels: Iterable[Kernel]) -> Iterator[Kernel]:
    for kernel in kernels:
        yield from kernel.body if isinstance(kernel, TimeLoop) else (kernel,)
