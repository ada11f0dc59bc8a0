"""A frame is a step's dispatches for batches of one size, with every address worked out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from lanec.codegen.abi import CALLS, FAULT_VALUES, TIME_STEP, WGSL_LAUNCH
from lanec.codegen.wgpu.program import Entry
from lanec.ir.plan import Launch, StepPlan

from ..layout import Layout
from .device import LAUNCH_BYTES, Dispatch

MOST_WORKGROUPS = 65535  # in one dispatch, on any adapter
SCRATCH_DIVISOR = 8  # this fraction of a binding is for tiles that do not fit a workgroup's memory


class Size(NamedTuple):
    step: str
    rows: tuple[int, ...]  # by domain
    time_steps: tuple[int, ...]


class Loaded(NamedTuple):
    """A launch's kernel, ready to run."""

    entry: Entry
    pipeline: Any
    matrices: Any


class Frame:
    """The `work` buffer holds the batch's arguments and results where `layout` says, then activations, then scratch.

    The `tables` buffer holds the batch's rows, and then `args`.
    """

    def __init__(self, plan: StepPlan, size: Size, kernels: Mapping[object, Loaded], binding_bytes: int) -> None:
        self._plan, self._size, self._scratch_bytes = plan, size, binding_bytes // SCRATCH_DIVISOR
        self.layout = Layout(plan, size.rows, size.time_steps[0], size.time_steps)
        self.args_at = [*self.layout.io[: len(plan.signature.params)], self.layout.errors][0]
        self.fault_bytes = 4 * (FAULT_VALUES + size.rows[CALLS] * len(plan.checks))
        self.work_bytes = self._scratch = self.layout.size
        self.dispatches: list[Dispatch] = []
        self._args: list[int] = []
        self._launches: list[dict[str, int]] = []
        for wave, time_step in self.layout.waves():
            for launch in wave:
                self._add(launch, time_step, kernels[launch.code, launch.args])
        self.args = np.array(self._args, np.int64).astype(np.int32)  # a frame whose addresses wrap is never run
        self.launches = np.zeros((max(1, len(self._launches)), LAUNCH_BYTES // 4), np.int32)
        for field in self._launches[0] if self._launches else ():
            self.launches[:, WGSL_LAUNCH.offsets[field] // 4] = np.array([x[field] for x in self._launches], np.int64)

    @property
    def binding_bytes(self) -> int:
        """The size of the largest buffer."""
        return max(self.work_bytes, self.fault_bytes, self.args_at + self.args.nbytes)

    def _add(self, launch: Launch, time_step: int, loaded: Loaded) -> None:
        kernel, time_steps = loaded.entry.kernel, self._size.time_steps
        rows, count = self.layout.rows(TIME_STEP if kernel.chunk_rows else launch.domain, time_step)
        args = self.args_at // 4 + len(self._args)
        for number, argument in zip(launch.args, loaded.entry.arguments, strict=True):
            self._args.append(number if (offset := self.layout.offset(argument, number)) is None else offset)
        tasks, most = kernel.tasks(count), max(1, min(MOST_WORKGROUPS, self._scratch_bytes // max(1, kernel.scratch)))
        self.work_bytes = max(self.work_bytes, self._scratch + min(tasks, most) * kernel.scratch)
        fields = {"rows": rows // 4, "count": count, "args": args, "checks": len(self._plan.checks)}
        fields |= {"scratch": self._scratch // 4, "calls": self.layout.tables[CALLS] // 4}
        for chunk in range(-(-len(time_steps) // kernel.chunk_rows) if kernel.chunk_rows else 1):
            for first in range(0, tasks, most):
                workgroups = min(most, tasks - first)
                self.dispatches.append(Dispatch(loaded.pipeline, loaded.matrices, len(self._launches), workgroups))
                self._launches.append(fields | {"first": first, "chunk": chunk})
