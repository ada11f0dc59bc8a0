"""Passes that join kernels. Each asks the scheduler whether the result can be tiled."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ..graph import StepGraph, Tensor
from ..job import Job
from .expr import nominal
from .groups import epilogue_group, prologue_group, stages_group
from .kernel import Kernel, Product, Section, Stage, Stages, flatten
from .order import in_loops_too, levels, merge_into_producers

MOST_STAGES = 48  # in a chain, an epilogue or a prologue
MOST_MEMBERS = 8  # products in one kernel
PROLOGUE_PASSES = 12  # over the input vector: each thread repeats a prologue, so it must be cheap


def _is_plain(kernel: Kernel) -> bool:
    return isinstance(kernel, Stages) and not kernel.scan


def fuse_epilogues(kernels: Sequence[Kernel], graph: StepGraph, job: Job) -> list[Kernel]:
    """A stage that needs only a tile of some products' outputs runs on that tile, while it is hot."""

    def merge(latest: list[Kernel], kernel: Kernel) -> Kernel | None:
        products = [other for other in latest if isinstance(other, Product)]
        if not products or not isinstance(kernel, Stages) or kernel.scan:
            return None
        first, what = products[0], f"`{kernel.stages[0].op.label}`"
        sections = [product.sections[0] for product in products]
        members = tuple(member for section in sections for member in section.members)
        section = Section(members, (*(stage for s in sections for stage in s.epilogue), *kernel.stages))
        if len(products) < len(latest) or any(other.input != first.input for other in products):
            reason = "it also waits for a kernel with another input"
        elif kernel.rows != first.rows:
            reason = "it runs for other rows"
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

    def feeds_input(x: Tensor, product: Product) -> bool:
        others = (*([product.ids] if product.ids else []), *(s for part in product.sections for s in part.epilogue))
        return not any(x in stage.reads for stage in others)

    for kernel in reversed(list(flatten(kernels))):
        if not isinstance(kernel, Stages) or kernel.scan or kernel.stages[0].out.role != "activation":
            continue
        (stage,) = kernel.stages
        found = [
            [r] if isinstance(r, Product) and feeds_input(stage.out, r) else hosts.get(r, [])
            for r in readers[stage.out]
        ]
        products = list(dict.fromkeys(product for some in found for product in some))
        if not products:
            continue
        if not all(found) or stage.out in graph.outputs:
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
    return found is not None and found[0].work <= PROLOGUE_PASSES * nominal(product.vector.out.shape[-1])


def pack_products(kernels: Sequence[Kernel], graph: StepGraph, job: Job) -> list[Kernel]:
    """Independent products with the same input become one kernel, which prepares that input once."""

    def rewrite(some: Sequence[Kernel]) -> list[Kernel]:
        result: list[Kernel] = []
        for level in levels(some):
            packs: dict[object, Product] = {}
            for kernel in level:
                if not isinstance(kernel, Product):
                    result.append(kernel)
                elif (pack := packs.setdefault(kernel.input, kernel)) is kernel:
                    continue
                elif len(pack.members) + len(kernel.members) > MOST_MEMBERS:
                    job.missed(kernel.origin, "not packed with the other products of its input: the kernel is full")
                    result.append(kernel)
                else:
                    job.matched(kernel.origin, "packed with another product of the same input")
                    packs[kernel.input] = replace(pack, sections=pack.sections + kernel.sections)
            result += packs.values()
        return result

    return in_loops_too(kernels, rewrite)


def fuse_chains(kernels: Sequence[Kernel], graph: StepGraph, job: Job) -> list[Kernel]:
    """Stages that share an axis, or are small, become one kernel, with no barrier between them."""

    def merge(latest: list[Kernel], kernel: Kernel) -> Kernel | None:
        if not all(map(_is_plain, (*latest, kernel))):
            return None
        chain = Stages(kernel.rows, tuple(stage for other in (*latest, kernel) for stage in other.all_stages()))
        what = f"`{chain.stages[-1].op.label}`"
        if any(other.rows != kernel.rows for other in latest):
            reason = "it runs for other rows"
        elif len(chain.stages) > MOST_STAGES:
            reason = "the kernel is full"
        elif stages_group(chain, job.target) is None:
            reason = "they share no axis to split along"
        else:
            job.matched(kernel.origin, f"{what} joins the stages before it")
            return chain
        job.missed(kernel.origin, f"{what} does not join the stages before it: {reason}")
        return None

    return merge_into_producers(kernels, merge)
