"""Prints a kernel as CUDA C: a struct of sizes and blocks, which a hand-written driver is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from lanec.ir.kernels.code import Block, Code
from lanec.ir.kernels.storage import aligned

from ..printing import Lines, indented, scoped
from .blocks import BlockPrinter
from .kernels import Function, shared_limit


class Variant(NamedTuple):
    """Scheduled code, with the formats of the matrices that a launch passes to it."""

    code: Code
    arguments: int
    formats: tuple[tuple[int, str], ...]  # by argument


def constants(**values: object) -> Lines:
    return [f"static constexpr int {name} = {int(x) if isinstance(x, bool) else x};" for name, x in values.items()]


def struct(name: str, lines: Sequence[str]) -> Lines:
    return [f"struct {name} {{", *indented(lines), "};"]


def method(name: str, body: Lines) -> Lines:
    return scoped(f"template <class Threads> static LC_INLINE void {name}(Threads threads, const lc_site &site)", body)


def visitor(name: str, types: Sequence[str]) -> Lines:
    return scoped(
        f"template <class Visit> static LC_INLINE void {name}(Visit visit)", [f"visit({x}{{}});" for x in types]
    )


class Source:
    """The text of one piece of code's kernels, to which each `function` adds."""

    def __init__(self, variant: Variant, name: str, arch: int, precision: str) -> None:
        self.lines: Lines = []
        self._name, self.arch, self.precision = name, arch, precision
        self.formats, self._arguments = dict(variant.formats), max(1, variant.arguments)
        self._local_bytes = 0

    def block(self, name: str, block: Block | None, alone: bool = False) -> Lines:
        body = []
        if block:
            printer = BlockPrinter(block, self.formats, alone)
            body = printer.body()
            self._local_bytes = max(self._local_bytes, 0 if alone else printer.local_bytes)
        return method(name, body)

    def function(
        self,
        driver: str,
        threads: int,
        members: Lines,
        tiles: Mapping[str, int],
        suffix: str = "",
        copies: int = 1,
        resident: int = 0,
    ) -> Function:
        """`tiles` has the floats in each piece of a thread block's memory, of which it may have several `copies`.

        `resident` blocks must fit a processor.
        """
        name, sizes = f"{self._name}_{driver}{suffix}", [aligned(4 * size) for size in tiles.values()]
        offsets = dict(zip((f"AT_{tile}" for tile in (*tiles, "LOCALS")), accumulate(sizes, initial=0), strict=True))
        total, self._local_bytes = copies * (sum(sizes) + self._local_bytes), 0
        on_chip = total <= shared_limit(self.arch)
        sized = [f"static constexpr int64_t {key} = {value};" for key, value in {**offsets, "BYTES": total}.items()]
        self.lines += struct(f"{name}_t", [*constants(THREADS=threads, ON_CHIP=on_chip), *sized, *members])
        # Naming the thread blocks for a processor stops ptxas from spilling registers to fit more.
        limits = f"__launch_bounds__({threads}, {resident or (2 if threads <= 256 else 1)})"
        head = (
            f'extern "C" __global__ void {limits} {name}(const __grid_constant__ lc_launch<{self._arguments}> launch)'
        )
        self.lines += ["", *scoped(head, [f"lc_{driver}<{name}_t>(launch);"]), ""]
        return Function(name, threads, total if on_chip else 0, 0 if on_chip else total)
