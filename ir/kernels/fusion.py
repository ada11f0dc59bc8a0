"""Passes that join kernels. Each asks the scheduler whether the result can be tiled."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ..affine import nominal
from ..graph import StepGraph, Tensor
from ..job import Job
from .groups import epilogue_group, in_strips, prologue_group, stages_group
from .kernel import MOST_MEMBERS, Kernel, Product, Section, Stage, Stages, flatten
from .order import hazards, in_loops_too, levels, merge_into_producers

MOST_STAGES = 48  # in a chain, an epilogue or a prologue
PROLOGUE_SWEEPS = 12  # over the input vector: each thread repeats a prologue, so it must be cheap
SCAN_GROWTH = 2  # how many times its own work a scan may have once a stage joins it


def split_scans(kernels: Sequence[Kernel], graph: StepGraph, job: Job) -> list[Kernel]:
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

    return list(map(choose, kernels))


def fuse_epilogues(kernels: Sequence[Kernel], graph: StepGraph, job: Job) -> list[Kernel]:
    """A stage that needs only a tile of some products' outputs runs on that tile, while it is hot."""

    def merge(latest: list[Kernel], kernel: Kernel) -> Kernel | None:
        products = [other for other in latest if isinstance(other, Product)]
        if not products or not isinstance(kernel, Stages) or kernel.scan or kernel.apart:
            return None
        first, what = products[0], f"`{kernel.stages[0].op.label}`"
        sections = [product.sections[0] for product in products]
        members = tuple(member for section in sections for member in section.members)
        section = Section(members, (*(stage for s in sections for stage in s.epilogue), *kernel.stages))
        if len(products) < len(latest) or any(other.input != first.input for other in products):
            reason = "it also waits for a kernel with another input"
        elif kernel.rows != first.rows:
            reason = "it runs for other rows"
        elif any(x in kernel.writes for stage in first.inputs for x in stage.reads):
            reason = "it overwrites the product's input"
        elif len(section.epilogue) > MOST_STAGES or len(members) > MOST_MEMBERS:
            reason = "the kernel is full"
        elif epilogue_group(section, first.rows, job.target) is None:
            reason = "it needs more than one tile of the product"
        else:
            job.matched(kernel.origin, f"{what} joins the epilogue of {len(members)} product(s)")
            return replace(first, sections=(section,))
        job.missed(kernel.origin, f"{what} is no epilogue: {reason}")
        return None

    return merge_into_producers(kernels, merge)


def fuse_prologues(kernels: Sequence[Kernel], graph: StepGraph, job: Job) -> list[Kernel]:
    """A cheap stage that only feeds products' inputs, such as a norm, is computed inside each of them."""
    readers: dict[Tensor, list[Kernel]] = defaultdict(list)
    for kernel in flatten(kernels):
        for x in kernel.reads:
            readers[x].append(kernel)
    prologues: dict[Product, tuple[Stage, ...]] = defaultdict(tuple)
    hosts: dict[Kernel, list[Product]] = {}  # for each absorbed kernel, the products that compute it
    results = set(graph.outputs)

    def feeds_input(x: Tensor, product: Product) -> bool:
        return not any(x in stage.reads for stage in product.all_stages() if stage is not product.vector)

    for kernel in reversed(list(flatten(kernels))):
        if not isinstance(kernel, Stages) or kernel.scan or kernel.apart or kernel.stages[0].out.role != "activation":
            continue
        (stage,) = kernel.stages
        found = [
            [r] if isinstance(r, Product) and feeds_input(stage.out, r) else hosts.get(r, [])
            for r in readers[stage.out]
        ]
        products = list(dict.fromkeys(product for some in found for product in some))
        if not products:
            continue
        if not all(found) or stage.out in results:
            reason = "something else reads it"
        elif any(x.role == "state" for x in stage.reads):
            reason = "it reads state"
        elif not all(_fits((stage, *prologues[product]), kernel, product) for product in products):
            reason = "each thread would repeat too much work"
        else:
            job.matched(kernel.origin, f"`{stage.op.label}` joins the prologue of {len(products)} product(s)")
            hosts[kernel] = products
            for product in products:
                prologues[product] = (stage, *prologues[product])
            continue
        job.missed(kernel.origin, f"`{stage.op.label}` is no prologue: {reason}")

    def rewrite(some: Sequence[Kernel]) -> list[Kernel]:
        kept = [kernel for kernel in some if kernel not in hosts]
        return [replace(k, prologue=prologues[k]) if isinstance(k, Product) else k for k in kept]

    return in_loops_too(kernels, rewrite)


def _fits(prologue: tuple[Stage, ...], kernel: Kernel, product: Product) -> bool:
    by_call = isinstance(kernel.rows, str) and isinstance(product.rows, str)
    if len(prologue) > MOST_STAGES or not (by_call or kernel.rows == product.rows):
        return False
    if by_call and prologue[0].out.rows is not None:
        return False
    found = prologue_group(prologue, product.vector, product.rows)
    return found is not None and found[0].work <= PROLOGUE_SWEEPS * nominal(product.vector.out.shape[-1])


def pack_products(kernels: Sequence[Kernel], graph: StepGraph, job: Job) -> list[Kernel]:
    """Independent products with the same input become one kernel, which prepares that input once.

    A product waits for later ones until some kernel needs it, so packing never delays a reader.
    """
    position = {op: at for at, op in enumerate(graph.ops)}

    def rewrite(some: Sequence[Kernel]) -> list[Kernel]:
        after = dict(zip(some, hazards(some), strict=True))
        result: list[Kernel] = []
        waiting: dict[object, list[Product]] = {}  # by input

        def close(key: object) -> None:
            pack = waiting.pop(key)
            pack.sort(key=lambda product: position[product.members[0].op])  # so that equal layers share their code
            result.append(replace(pack[0], sections=tuple(part for product in pack for part in product.sections)))

        for level in levels(some):
            for needed in (some[index] for kernel in level for index in sorted(after[kernel])):
                if isinstance(needed, Product) and needed in waiting.get(needed.input, ()):
                    close(needed.input)
            for kernel in level:
                if not isinstance(kernel, Product):
                    result.append(kernel)
                    continue
                if sum(len(product.members) for product in (*waiting.get(kernel.input, ()), kernel)) > MOST_MEMBERS:
                    job.missed(kernel.origin, "not packed with the other products of its input: the kernel is full")
                    close(kernel.input)
                elif kernel.input in waiting:
                    job.matched(kernel.origin, "packed with another product of the same input")
                waiting.setdefault(kernel.input, []).append(kernel)
        for key in list(waiting):
            close(key)
        return result

    return in_loops_too(kernels, rewrite)


def fuse_chains(kernels: Sequence[Kernel], graph: StepGraph, job: Job) -> list[Kernel]:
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
        chain = Stages(kernel.rows, stages, scan=bool(scans), strips=any(scan.strips for scan in scans))
        what = f"`{chain.stages[-1].op.label}`"
        if any(other.rows != kernel.rows for other in latest):
            reason = "it runs for other rows"
        elif len(chain.stages) > MOST_STAGES:
            reason = "the kernel is full"
        elif not parts(chain):
            reason = "they share no axis to split along"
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

    return merge_into_producers(kernels, merge)


def _work(kernel: Stages) -> int:
    return sum(stage.nest.work for stage in kernel.stages)
