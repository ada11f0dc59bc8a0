"""A frame is a step's dispatches for passes of one size, with every address worked out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lanec.codegen.wgpu.program import Entry
from lanec.ir.plan import Launch, StepPlan

from ..backends.planned import CALLS, TURN
from ..backends.tables import ROW, Carver, Tables
from .device import LAUNCH_BYTES, Dispatch

MOST_WORKGROUPS = 65535  # in one dispatch, on any adapter
SCRATCH_SHARE = 8  # of a binding, for tiles that do not fit a workgroup's memory


class Size(NamedTuple):
    step: str
    rows: tuple[int, ...]  # by domain
    turns: tuple[int, ...]  # for each n, the segments that have more than n calls


class Loaded(NamedTuple):
    """A launch's kernel, ready to run."""

    entry: Entry
    pipeline: Any
    matrices: Any


class Frame:
    """Its `work` buffer holds the pass's arguments and results where `tables` says, then activations, then scratch.

    Its `tables` buffer holds the pass's rows, and then `args`.
    """

    def __init__(self, plan: StepPlan, size: Size, kernels: Mapping[object, Loaded], binding_bytes: int) -> None:
        self._plan, self._size, self._scratch_bytes = plan, size, binding_bytes // SCRATCH_SHARE
        self.tables = Tables(plan, size.rows, size.turns[0], len(size.turns))
        self.args_at = [*self.tables.io[: len(plan.signature.params)], self.tables.errors][0]
        self.fault_bytes = 4 * (2 + size.rows[CALLS] * len(plan.checks))
        carver = Carver(self.tables.size)
        self._arenas = [carver.take(rows * each) for rows, each in zip(size.rows, plan.row_bytes, strict=True)]
        self.work_bytes = self._scratch = carver.used
        self.dispatches: list[Dispatch] = []
        self._args: list[int] = []
        self._launches: list[tuple[int, ...]] = []
        for launch, turn in self._unrolled():
            self._add(launch, turn, kernels[launch.code, launch.args])
        self.args = np.array(self._args, np.int64).astype(np.int32)  # a frame whose addresses wrap is never run
        self.launches = np.zeros((max(1, len(self._launches)), LAUNCH_BYTES // 4), np.int32)
        if self._launches:
            self.launches[:, : len(self._launches[0])] = np.array(self._launches, np.int64)

    @property
    def binding_bytes(self) -> int:
        """Of its largest buffer."""
        return max(self.work_bytes, self.fault_bytes, self.args_at + self.args.nbytes)

    def _unrolled(self) -> Iterator[tuple[Launch, int]]:
        loops = {loop[-1]: loop for loop in self._plan.loops}
        for index, wave in enumerate(self._plan.waves):
            yield from ((launch, 0) for launch in wave)
            for turn in range(1, len(self._size.turns)) if index in loops else ():
                yield from ((launch, turn) for again in loops[index] for launch in self._plan.waves[again])

    def _add(self, launch: Launch, turn: int, loaded: Loaded) -> None:
        kernel, turns = loaded.entry.kernel, self._size.turns
        rows, count = self.tables.rows[launch.domain], self._size.rows[launch.domain]
        if launch.domain == TURN or kernel.stretch:
            rows, count = self.tables.rows[TURN] + ROW.itemsize * sum(turns[:turn]), turns[turn]
        args = self.args_at // 4 + len(self._args)
        self._args += self._addresses(launch.args, loaded.entry)
        tasks, most = kernel.tasks(count), max(1, min(MOST_WORKGROUPS, self._scratch_bytes // max(1, kernel.scratch)))
        self.work_bytes = max(self.work_bytes, self._scratch + min(tasks, most) * kernel.scratch)
        rest = (args, self._scratch // 4, self.tables.rows[CALLS] // 4, len(self._plan.checks))
        for stretch in range(-(-len(turns) // kernel.stretch) if kernel.stretch else 1):
            for first in range(0, tasks, most):
                workgroups = min(most, tasks - first)
                self.dispatches.append(Dispatch(loaded.pipeline, loaded.matrices, len(self._launches), workgroups))
                self._launches.append((rows // 4, count, first, stretch, *rest))  # `Launch` in kernel.wgsl

    def _addresses(self, numbers: Sequence[int], entry: Entry) -> Iterator[int]:
        for number, (space, domain) in zip(numbers, entry.arguments, strict=True):
            if space == "activation":
                yield self._arenas[domain] + number * self._size.rows[domain]
            else:
                yield self.tables.io[number] if space in ("argument", "result") else number
