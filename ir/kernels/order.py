"""Hazards between kernels, and the levels that follow from them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..graph import Tensor
from .graph import KernelGraph
from .kernel import Kernel, Stages, TimeLoop

LOOK_AHEAD = 16  # how many levels early a kernel may run; results that wait longer would cost memory
HEAVY = 1 << 20  # work whose results would not stay in the cache until the next level

Merge = Callable[[list[Kernel], Kernel], Kernel | None]


def hazards(kernels: Sequence[Kernel]) -> list[set[int]]:
    """For each kernel, the earlier ones that must finish first.

    Reads may overlap. A view counts as its base, and all versions of state are the same memory.
    """
    writer: dict[Tensor, int] = {}
    readers: dict[Tensor, list[int]] = defaultdict(list)
    result = []
    for index, kernel in enumerate(kernels):
        after = {writer[x] for x in kernel.reads if x in writer}
        for x in kernel.writes:
            after.update(readers.pop(x, ()))
            writer[x] = index
        for x in kernel.reads:
            if x.role == "state" and x not in kernel.writes:
                readers[x].append(index)
        result.append(after)
    return result


def levels(kernels: Sequence[Kernel], merge: Merge | None = None) -> list[list[Kernel]]:
    """Puts each kernel in the earliest level that it may have. Kernels in one level are independent.

    `merge` may join a kernel with the latest ones that it waits for. That cannot make a cycle, however far
    apart they were, since everything else that it waits for lies in an earlier level. Failing that, heavy stages
    that nothing else waits for yet may move down to the kernel's level, and join it there.
    """
    placed: dict[int, Kernel] = {}
    level: dict[int, int] = {}
    joined: dict[int, int] = {}
    awaited: set[int] = set()
    top = 0

    def home(index: int) -> int:
        while index in joined:
            index = joined[index]
        return index

    for index, (kernel, after) in enumerate(zip(kernels, hazards(kernels), strict=True)):
        before = sorted({home(earlier) for earlier in after})
        last = max((level[earlier] for earlier in before), default=-1)
        latest = [earlier for earlier in before if level[earlier] == last]
        heavy = [earlier for earlier in latest if earlier not in awaited and _is_heavy(placed[earlier])]
        merged = merge([placed[earlier] for earlier in latest], kernel) if merge and latest else None
        if merge and not merged and len(heavy) == 1 < len(latest) and (merged := merge([placed[heavy[0]]], kernel)):
            latest, level[heavy[0]], top = heavy, last + 1, max(top, last + 1)
        awaited.update(set(before) - set(latest) if merged else before)
        if merged:
            if not awaited.isdisjoint(latest):
                awaited.add(latest[0])
            for other in latest[1:]:
                del placed[other]
            joined |= dict.fromkeys([index, *latest[1:]], latest[0])
            placed[latest[0]] = merged
            continue
        placed[index], level[index] = kernel, max(last + 1, top - LOOK_AHEAD)
        top = max(top, level[index])
    result: list[list[Kernel]] = [[] for _ in range(top + 1)]
    for index, kernel in placed.items():
        result[level[index]].append(kernel)
    return [members for members in result if members]


def _is_heavy(kernel: Kernel) -> bool:
    return isinstance(kernel, Stages) and not kernel.scan and sum(stage.nest.work for stage in kernel.stages) > HEAVY


def merge_into_producers(step: KernelGraph, merge: Merge) -> KernelGraph:
    return in_loops_too(step, lambda some: [kernel for level in levels(some, merge) for kernel in level])


def in_loops_too(step: KernelGraph, rewrite: Callable[[Sequence[Kernel]], list[Kernel]]) -> KernelGraph:
    kernels = [replace(k, body=tuple(rewrite(k.body))) if isinstance(k, TimeLoop) else k for k in step.kernels]
    return replace(step, kernels=rewrite(kernels))
