"""The memory plan. Offsets are in bytes for each row, so one plan serves a batch of any size."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ..graph import Tensor
from ..job import Job
from .code import Buffer
from .graph import KernelGraph
from .kernel import Kernel
from .storage import aligned, element_size


class _Arena:
    """First fit over the gaps between live buffers."""

    def __init__(self) -> None:
        self.live: dict[int, int] = {}  # offset: size
        self.size = 0

    def take(self, size: int) -> int:
        offset = 0
        for start in sorted(self.live):
            if start - offset >= size:
                break
            offset = start + self.live[start]
        self.live[offset] = size
        self.size = max(self.size, offset + size)
        return offset


def plan_memory(step: KernelGraph, job: Job) -> KernelGraph:
    """A buffer is free again in the wave after its last reader, so reuse never makes one kernel wait for another."""
    buffers = step.activations
    first, last = _lifetimes(step, buffers)
    born, dying = defaultdict(list), defaultdict(list)
    for x in first:
        born[first[x]].append(x)
        dying[last[x]].append(x)
    arenas: dict[int, _Arena] = defaultdict(_Arena)
    offsets: dict[Tensor, int] = {}
    looped = {index for loop in step.loops for index in loop}
    for index, wave in enumerate(step.waves):
        heirs = {}
        if "memory" not in job.without and index not in looped:
            heirs = dict(_in_place(wave, buffers, set(dying[index]) - set(born[index]), job))
        for x in born[index]:
            buffer = buffers[x]
            if x in heirs:
                offsets[x] = offsets[heirs[x]]
                dying[index].remove(heirs[x])
            elif "memory" in job.without:
                offsets[x] = arenas[buffer.domain].size
                arenas[buffer.domain].size += _row_bytes(buffer)
            else:
                offsets[x] = arenas[buffer.domain].take(_row_bytes(buffer))
        for x in dying[index]:
            arenas[buffers[x].domain].live.pop(offsets[x], None)
    return replace(step, offsets=offsets, row_bytes=tuple(arenas[domain].size for domain in range(len(step.domains))))


def _row_bytes(buffer: Buffer) -> int:
    return aligned(buffer.stride * element_size(buffer.element))


def _lifetimes(step: KernelGraph, buffers: Mapping[Tensor, Buffer]) -> tuple[dict[Tensor, int], dict[Tensor, int]]:
    first: dict[Tensor, int] = {}
    last: dict[Tensor, int] = {}
    for index, wave in enumerate(step.waves):
        for x in (x for kernel in wave for x in (*kernel.writes, *kernel.reads) if x in buffers):
            first.setdefault(x, index)
            last[x] = index
    loop_at = {index: loop for loop in step.loops for index in loop}
    for x in first:  # what enters or leaves a loop holds other rows through all of its iterations
        if loop_at.get(first[x]) != loop_at.get(last[x]):
            first[x] = loop_at[first[x]][0] if first[x] in loop_at else first[x]
            last[x] = loop_at[last[x]][-1] if last[x] in loop_at else last[x]
    return first, last


def _in_place(
    wave: Sequence[Kernel], buffers: Mapping[Tensor, Buffer], dying: set[Tensor], job: Job
) -> Iterator[tuple[Tensor, Tensor]]:
    """A stage may overwrite an input that it is the last to read, if each element depends only on its own."""
    stages = [(kernel, stage) for kernel in wave for stage in kernel.all_stages()]
    reads = Counter(x for _, stage in stages for x in stage.reads)
    reads.update(x for kernel in wave for x in kernel.guards)
    for kernel, stage in stages:
        if stage.nest.fn or stage.out not in buffers or stage.out not in kernel.writes:
            continue
        for x in stage.reads:
            alike = x in dying and reads[x] == 1 and buffers[x] == buffers[stage.out]
            if alike and all(load.at == stage.nest.out.at for load in stage.loads_of(x)):
                job.matched(stage.op.origin, f"`{stage.op.label}` works in place")
                yield stage.out, x
                break
