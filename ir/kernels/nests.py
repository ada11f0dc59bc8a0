"""The parts that each kind of stage is built from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..affine import Dim, of
from ..batching.positions import ROW
from ..graph import DType, Op, Shape, Tensor
from .expr import Expr, Load, Loop, Nest, loop_over, remember
from .indexing import Index
from .kernel import CALLS, Rows


class Space(NamedTuple):
    rows: Rows
    loops: tuple[Loop, ...]
    at: Index


@remember
def space_of(shape: Shape, skip: int | None = None, parallel: bool = True) -> Space:
    """The loops over a shape, but for one axis. A leading row count becomes the kernel's rows, if `parallel`."""
    rows: Rows = CALLS
    loops, at = [], list[Dim]()
    for axis, size in enumerate(shape):
        loop = loop_over(f"#i{axis}", size)
        if axis == skip:
            at.append(0)
        elif not isinstance(size, int) and parallel:
            rows = size
            at.append(of(loop.symbol._replace(name=ROW)))
        else:
            loops.append(loop)
            at.append(of(loop.symbol))
    return Space(rows, tuple(loops), tuple(at))


def store(out: Tensor, loops: Sequence[Loop], at: Index, value: Expr, slot: int = 0) -> Nest:
    return Nest(tuple(loop for loop in loops if loop.extent != 1), Load(slot, at, out.dtype), value)


def temporary(op: Op, purpose: str, shape: Shape, dtype: DType) -> Tensor:
    return Tensor(f"{op.output.name}.{purpose}", shape, dtype, "activation", origin=op.origin)
