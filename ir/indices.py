"""The ops that compute an integer expression."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from .affine import Atom, Dim, Opaque, Symbol, Term
from .builder import Builder
from .graph import Tensor
from .ops import Map

FUNCTIONS = {"//": "floordiv", "%": "mod", "max": "maximum"}


def index_tensor(builder: Builder, index: Dim, leaf: Callable[[Symbol | Opaque], Tensor]) -> Tensor:
    def applied(fn: str, x: Tensor, by: int) -> Tensor:
        return builder.add(Map((x, builder.literal(by, "i32")), fn))

    def term(atom: Atom, factor: int) -> Tensor:
        if isinstance(atom, Term):
            x = applied(FUNCTIONS[atom.kind], index_tensor(builder, atom.operand, leaf), atom.by)
        else:
            x = leaf(atom)
        return x if factor == 1 else applied("mul", x, factor)

    if isinstance(index, int):
        return builder.literal(index, "i32")
    total = reduce(lambda a, b: builder.add(Map((a, b), "add")), (term(*each) for each in index.terms))
    return applied("add", total, index.offset) if index.offset else total
