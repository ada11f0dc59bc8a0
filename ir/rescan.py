"""Which launches of `decode` must run again to return its recurrent state to an earlier row, and what they read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from .batching.positions import BATCHED_STEP
from .graph import Tensor
from .kernels.graph import KernelGraph
from .kernels.kernel import CALLS, Kernel, Stages
from .kernels.storage import StateLayout, element_size
from .plan import RescanWave

Writers = Mapping[Tensor, Mapping[Kernel, int]]  # the kernels that write each tensor, with their waves


def plan_rescan(step: KernelGraph, layout: StateLayout) -> tuple[RescanWave, ...]:
    """A record for each wave, or none if only a replay will do. Pages are left to truncation."""
    writers: dict[Tensor, dict[Kernel, int]] = defaultdict(dict)
    for index, wave in enumerate(step.waves):
        for kernel in wave:
            for x in kernel.writes:
                writers[x][kernel] = index
    slabs = {x: layout.slabs[x.name] for x in writers if x.role == "state"}
    dense = {x for x, slab in slabs.items() if not slab.paged}
    if step.graph.name != BATCHED_STEP or step.loops or not dense or any(x.overwritten for x in slabs.values()):
        return ()
    waves, untouched, activations = [], set(dense), step.activations
    for index, wave in enumerate(step.waves):
        scans = {at: kernel for at, kernel in enumerate(wave) if not dense.isdisjoint(kernel.writes)}
        if not all(_repeatable(step, kernel, index, writers, slabs.keys() - dense) for kernel in scans.values()):
            return ()
        inputs = {
            (step.offsets[x], activations[x].stride * element_size(activations[x].element))
            for kernel in scans.values()
            for x in kernel.reads
            if x in activations and writers[x].keys() != {kernel}
        }
        first = {x for kernel in wave for x in kernel.reads if x in untouched}
        untouched -= first
        state = [(slabs[x].offset, slabs[x].size * element_size(slabs[x].element)) for x in first]
        waves.append(RescanWave(tuple(scans), tuple(sorted(inputs)), tuple(sorted(state))))
    rest = _gaps(sorted(extent for wave in waves for extent in wave.state), layout.dense_bytes)
    return (waves[0]._replace(state=(*waves[0].state, *rest)), *waves[1:])


def _repeatable(step: KernelGraph, kernel: Kernel, wave: int, writers: Writers, paged: set[Tensor]) -> bool:
    """Whether it does the same again, given its activations and the dense state as they were, and the pages as now."""
    if not isinstance(kernel, Stages) or kernel.rows != CALLS:
        return False
    loaded = {x for stage in kernel.stages for x in stage.reads if stage.loads_of(x)}
    for x, buffer in step.codes[kernel][1]:
        if buffer.domain or (buffer.space == "result" and x in loaded and writers[x].keys() != {kernel}):
            return False
        if x in paged:
            settled = max(writers[x].values()) < wave  # so it holds now what it held then
            if not (settled or (writers[x].keys() == {kernel} and x not in loaded)):
                return False
    return True


def _gaps(extents: Sequence[tuple[int, int]], size: int) -> list[tuple[int, int]]:
    """The parts of `size` bytes that lie between some extents, each as an offset and a size."""
    starts = [0, *(offset + length for offset, length in extents)]
    ends = [*(offset for offset, _ in extents), size]
    return [(start, end - start) for start, end in zip(starts, ends, strict=True) if end > start]
