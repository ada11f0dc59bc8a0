"""Hazards between kernels, and the levels that follow from them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..graph import Tensor
from .kernel import Kernel, TimeLoop

LOOK_AHEAD = 16  # how many levels early a kernel may run; results that wait longer would cost memory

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
    apart they were, since everything else that it waits for lies in an earlier level.
    """
    placed: dict[int, Kernel] = {}
    level: dict[int, int] = {}
    joined: dict[int, int] = {}
    top = 0

    def home(index: int) -> int:
        while index in joined:
            index = joined[index]
        return index

    for index, (kernel, after) in enumerate(zip(kernels, hazards(kernels), strict=True)):
        before = sorted({home(earlier) for earlier in after})
        last = max((level[earlier] for earlier in before), default=-1)
        latest = [earlier for earlier in before if level[earlier] == last]
        if merge and latest and (merged := merge([placed[earlier] for earlier in latest], kernel)):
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


def merge_into_producers(kernels: Sequence[Kernel], merge: Merge) -> list[Kernel]:
    return in_loops_too(kernels, lambda some: [kernel for level in levels(some, merge) for kernel in level])


def in_loops_too(kernels: Sequence[Kernel], rewrite: Callable[[Sequence[Kernel]], list[Kernel]]) -> list[Kernel]:
    return rewrite([replace(k, body=tuple(rewrite(k.body))) if isinstance(k, TimeLoop) else k for k in kernels])
