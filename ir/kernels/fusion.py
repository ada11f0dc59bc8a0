"""Passes that join kernels. Each asks the scheduler whether the result can be tiled."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ..affine import nominal
from ..graph import Tensor, reachable
from ..job import Job
from ..ops import Branch, Windows
from .graph import KernelGraph
from .groups import epilogue_group, in_strips, prologue_group, stages_group
from .kernel import MOST_MEMBERS, Kernel, Matmul, Section, Stage, Stages, flatten
from .order import hazards, in_loops_too, levels, merge_into_producers

MOST_STAGES = 48  # in a chain, an epilogue or a prologue
PROLOGUE_SWEEPS = 12  # over the input vector: each thread repeats a prologue, so it must be cheap
SCAN_GROWTH = 2  # how many times its own work a scan may have once a stage joins it


def split_scans(step: KernelGraph, job: Job) -> KernelGraph:
    """A scan over a matrix of state is split into strips."""

    def choose(kernel: Kernel) -> Kernel:
        if not isinstance(kernel, Stages) or not kernel.scan:
            return kernel
        if in_strips(striped := replace(kernel, strips=True), job.target):
            job.matched(kernel.origin, "the scan is split into strips, and its state is stored in that order")
            return striped
        if any(x.role == "state" and len(x.shape) > 1 for x in kernel.writes):
            job.missed(kernel.origin, "no strips: the scan needs to reduce one axis, and keep another of 16, 32, 48…")
        return kernel

    return replace(step, kernels=list(map(choose, step.kernels)))


def fuse_epilogues(step: KernelGraph, job: Job) -> KernelGraph:
    """A stage that needs only a tile of some matmuls' outputs runs on that tile, while it is hot."""

    def merge(latest: list[Kernel], kernel: Kernel) -> Kernel | None:
        matmuls = [other for other in latest if isinstance(other, Matmul)]
        if not matmuls or not isinstance(kernel, Stages) or kernel.scan or kernel.apart:
            return None
        first, what = matmuls[0], f"`{kernel.stages[0].op.label}`"
        sections = [matmul.sections[0] for matmul in matmuls]
        members = tuple(member for section in sections for member in section.members)
        section = Section(members, (*(stage for s in sections for stage in s.epilogue), *kernel.stages))
        if len(matmuls) < len(latest) or any(other.input != first.input for other in matmuls):
            reason = "it also waits for a kernel with another input"
        elif (kernel.rows, kernel.guard) != (first.rows, first.guard):
            reason = "it runs for other rows"
        elif any(x in kernel.writes for stage in first.inputs for x in stage.reads):
            reason = "it overwrites the matmul's input"
        elif len(section.epilogue) > MOST_STAGES or len(members) > MOST_MEMBERS:
            reason = "the kernel is full"
        elif epilogue_group(section, first.rows, job.target) is None:
            reason = "it needs more than one tile of the matmul"
        else:
            job.matched(kernel.origin, f"{what} joins the epilogue of {len(members)} matmul(s)")
            return replace(first, sections=(section,))
        job.missed(kernel.origin, f"{what} is no epilogue: {reason}")
        return None

    return merge_into_producers(step, merge)


def fuse_prologues(step: KernelGraph, job: Job) -> KernelGraph:
    """A cheap stage that only feeds matmuls' inputs, such as a norm, is computed inside each of them."""
    readers: dict[Tensor, list[Kernel]] = defaultdict(list)
    for kernel in flatten(step.kernels):
        for x in kernel.reads:
            readers[x].append(kernel)
    prologues: dict[Matmul, tuple[Stage, ...]] = defaultdict(tuple)
    hosts: dict[Kernel, list[Matmul]] = {}  # for each absorbed kernel, the matmuls that compute it
    results = set(step.graph.outputs)

    def feeds_input(x: Tensor, matmul: Matmul) -> bool:
        return not any(x in stage.reads for stage in matmul.all_stages() if stage is not matmul.vector)

    for kernel in reversed(list(flatten(step.kernels))):
        if not isinstance(kernel, Stages) or kernel.scan or kernel.apart or kernel.stages[0].out.role != "activation":
            continue
        (stage,) = kernel.stages
        found = [
            [r] if isinstance(r, Matmul) and feeds_input(stage.out, r) else hosts.get(r, []) for r in readers[stage.out]
        ]
        matmuls = list(dict.fromkeys(matmul for some in found for matmul in some))
        if not matmuls:
            continue
        if not all(found) or stage.out in results or isinstance(stage.op, Branch):
            reason = "something else reads it"
        elif any(x.role == "state" for x in stage.reads):
            reason = "it reads state"
        elif not all(_fits((stage, *prologues[matmul]), kernel, matmul) for matmul in matmuls):
            reason = "each thread would repeat too much work"
        else:
            job.matched(kernel.origin, f"`{stage.op.label}` joins the prologue of {len(matmuls)} matmul(s)")
            hosts[kernel] = matmuls
            for matmul in matmuls:
                prologues[matmul] = (stage, *prologues[matmul])
            continue
        job.missed(kernel.origin, f"`{stage.op.label}` is no prologue: {reason}")

    def rewrite(some: Sequence[Kernel]) -> list[Kernel]:
        kept = [kernel for kernel in some if kernel not in hosts]
        return [replace(k, prologue=prologues[k]) if isinstance(k, Matmul) else k for k in kept]

    return in_loops_too(step, rewrite)


def _fits(prologue: tuple[Stage, ...], kernel: Kernel, matmul: Matmul) -> bool:
    by_call = isinstance(kernel.rows, str) and isinstance(matmul.rows, str)
    if len(prologue) > MOST_STAGES or not (by_call or kernel.rows == matmul.rows):
        return False
    if by_call and prologue[0].out.rows is not None:
        return False
    found = prologue_group(prologue, matmul.vector, matmul.rows)
    return found is not None and found[0].work <= PROLOGUE_SWEEPS * nominal(matmul.vector.out.shape[-1])


def pack_matmuls(step: KernelGraph, job: Job) -> KernelGraph:
    """Independent matmuls with the same input become one kernel, which prepares that input once.

    A matmul waits for later ones until some kernel needs it, so packing never delays a reader.
    """
    position = {op: at for at, op in enumerate(step.graph.ops)}

    def rewrite(some: Sequence[Kernel]) -> list[Kernel]:
        after = dict(zip(some, hazards(some), strict=True))
        result: list[Kernel] = []
        waiting: dict[object, list[Matmul]] = {}  # by input

        def close(key: object) -> None:
            pack = waiting.pop(key)
            pack.sort(key=lambda matmul: position[matmul.members[0].op])  # so that equal layers share their code
            result.append(replace(pack[0], sections=tuple(part for matmul in pack for part in matmul.sections)))

        for level in levels(some):
            for needed in (some[index] for kernel in level for index in sorted(after[kernel])):
                if isinstance(needed, Matmul) and needed in waiting.get(needed.input, ()):
                    close(needed.input)
            for kernel in level:
                if not isinstance(kernel, Matmul):
                    result.append(kernel)
                    continue
                if sum(len(matmul.members) for matmul in (*waiting.get(kernel.input, ()), kernel)) > MOST_MEMBERS:
                    job.missed(kernel.origin, "not packed with the other matmuls of its input: the kernel is full")
                    close(kernel.input)
                elif kernel.input in waiting:
                    job.matched(kernel.origin, "packed with another matmul of the same input")
                waiting.setdefault(kernel.input, []).append(kernel)
        for key in list(waiting):
            close(key)
        return result

    return in_loops_too(step, rewrite)


def fuse_chains(step: KernelGraph, job: Job) -> KernelGraph:
    """Stages that share an axis, or are small, become one kernel, with no barrier between them.

    A scan takes the stages after it too, as long as it keeps enough parts: its rows cannot run side by side.
    """

    def parts(kernel: Stages) -> int:
        tiled = stages_group(kernel, job.target)
        return tiled[0].parts if tiled else 0

    def merge(latest: list[Kernel], kernel: Kernel) -> Kernel | None:
        links = [other for other in (*latest, kernel) if isinstance(other, Stages)]
        if len(links) <= len(latest) or links[-1].scan or any(link.apart and not link.scan for link in links):
            return None
        scans = [other for other in links if other.scan]
        stages = tuple(stage for other in links for stage in other.stages)
        chain = Stages(kernel.rows, stages, bool(scans), any(scan.strips for scan in scans), guard=kernel.guard)
        what = f"`{chain.stages[-1].op.label}`"
        if any((other.rows, other.guard) != (kernel.rows, kernel.guard) for other in latest):
            reason = "it runs for other rows"
        elif len(chain.stages) > MOST_STAGES:
            reason = "the kernel is full"
        elif not parts(chain):
            reason = "they share no axis to split along"
        elif not scans and parts(chain) > 1 and _reads_windows(links[-1], latest):
            reason = "its windows cross the tiles, so only the channels could be split"
        elif scans and _work(chain) > SCAN_GROWTH * max(map(_work, scans)):
            reason = "the scan would run too much one row at a time"
        elif any(scan.strips and not in_strips(chain, job.target) for scan in scans):
            reason = "the scan could not be split into strips"
        elif any(parts(chain) < parts(scan) for scan in scans):
            reason = "the scan would lose parts"
        else:
            job.matched(kernel.origin, f"{what} joins the stages before it")
            return chain
        job.missed(kernel.origin, f"{what} does not join the stages before it: {reason}")
        return None

    return merge_into_producers(step, merge)


def _reads_windows(kernel: Stages, producers: Sequence[Kernel]) -> bool:
    """Whether it reduces windows of their results, as pooling does of its padded input."""

    def inlined(x: Tensor) -> Sequence[Tensor]:
        return x.op.inputs if x.op and x.storage not in kernel.reads else ()

    behind = reachable([x for stage in kernel.stages if stage.nest.inner for x in stage.op.inputs], inlined)
    windowed = reachable([x.op.x for x in behind if isinstance(x.op, Windows)], inlined)
    return any(x in producer.writes for x in windowed for producer in producers)


def _work(kernel: Stages) -> int:
    return sum(stage.nest.work for stage in kernel.stages)
