"""What the printers of C-like languages share."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from lanec.ir.affine import nominal
from lanec.ir.kernels.expr import Loop, Nest

LONGEST_WINDOW = 2**40
REDUCERS = {"sum": "add", "cumsum": "add", "max": "maximum", "min": "minimum"}
IDENTITIES = {"max f32": "-INFINITY", "min f32": "INFINITY", "max i32": "INT32_MIN", "min i32": "INT32_MAX"}
IDENTITIES |= {"max f64": "-INFINITY", "min f64": "INFINITY", "max i64": "INT64_MIN", "min i64": "INT64_MAX"}

Lines = list[str]


def indented(lines: Sequence[str]) -> Lines:
    return [f"    {line}" for line in lines]


def scoped(head: str, lines: Sequence[str]) -> Lines:
    return [f"{head} {{".lstrip(), *indented(lines), "}"]


def identity(nest: Nest) -> str:
    """What a reduction starts from."""
    return IDENTITIES.get(f"{nest.fn} {nest.out.dtype}", "0")


def is_fixed(loops: Sequence[Loop]) -> bool:
    return all(isinstance(loop.extent, int) for loop in loops)


def iterations_of(loops: Sequence[Loop]) -> int:
    """The iterations of some nested loops; an estimate unless their extents are fixed."""
    return prod(nominal(loop.extent) for loop in loops)


def unflattened(iteration: str, extents: Sequence[str]) -> list[str]:
    """Each loop's index, from one count of their iterations. Neighbouring iterations differ in the last loop."""
    return [
        " / ".join([iteration, *extents[at + 1 :]]) + f" % {extent}" * (at > 0) for at, extent in enumerate(extents)
    ]
