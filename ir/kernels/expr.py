"""Scalar expressions, and the loop nests that evaluate them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from ..affine import Affine, Dim, Opaque, Symbol, bounds, combine, leaves, nominal, of, rebuild
from ..graph import DType
from ..scalars import SCALARS

# The indices that a kernel's driver supplies, besides `POS` and `ROW`.
ITEM = "#item"  # along the fixed leading axis of a matmul or of attention
PART = "#part"  # which tile of the axis that the stages share; attention's key head
BLOCK = "#block"  # which block of keys

remember = lru_cache(maxsize=4096)  # for what depends on structure alone, and so is the same in equal layers


class Const(NamedTuple):
    bits: int  # a float's bit pattern, an i64, or 0 or 1
    dtype: DType


class Position(NamedTuple):
    """An `i32` that is known from the indices alone."""

    value: Dim


class Load(NamedTuple):
    slot: int  # which operand
    at: tuple[Dim, ...]  # one index more than it has axes reads another call's value: the first counts from `START`
    dtype: DType


class Apply(NamedTuple):
    fn: str  # one of `SCALARS`
    dtype: DType  # of the operands
    args: tuple[Expr, ...]


class Choose(NamedTuple):
    """Evaluates only `below` if `test < 0`, and else only `above`: the two sides of a concatenation."""

    test: Dim
    below: Expr
    above: Expr


Expr: TypeAlias = Const | Position | Load | Apply | Choose


class Loop(NamedTuple):
    symbol: Symbol
    extent: Dim
    serial: bool = False  # its iterations may write the same element, so they keep their order


class Nest(NamedTuple):
    """`out[loops] = fn?(value)`.

    With no `fn`, it stores `value`. `sum`, `max`, `min`, `argmax` and `cumsum` reduce it over `inner`. `top_k` and
    `rfft` read it over `inner`, then write over `fills`. `lookup` writes, over `fills`, row `value` of `table`.
    `check` stores nothing, and fails the call unless `value` lies within `limits`.
    `offer` adds it over `inner` to the ranking of the best `k` at `out`, whose first four words start as zeros.
    Its ids, from `first_id`, must come after those offered before.
    `ranked` writes the values and then the ids of the ranking at `value`, over `fills`.
    """

    loops: tuple[Loop, ...]
    out: Load
    value: Expr
    fn: str = ""
    inner: Loop | None = None
    fills: tuple[Loop, ...] = ()
    table: int = 0  # the slot of `lookup`'s rows, or of `rfft`'s factors
    limits: tuple[int, int] = (0, 0)  # of `check`, both included
    across: bool = False  # whether a reduction is best run outside the last loop, which is then the one to vectorise
    blocks: tuple[Dim, Dim] | None = None  # in a sweep: it and its neighbours run for each `BLOCK` in this range
    k: int = 0
    first_id: Dim = 0  # of what is offered

    @property
    def work(self) -> int:
        extents = [loop.extent for loop in (*self.loops, *((self.inner,) if self.inner else self.fills))]
        return prod(map(nominal, extents)) * (nominal(self.blocks[1]) if self.blocks else 1)


def dtype_of(expr: Expr) -> DType:
    if isinstance(expr, Apply):
        return SCALARS[expr.fn].gives or expr.dtype
    return "i32" if isinstance(expr, Position) else dtype_of(expr.below) if isinstance(expr, Choose) else expr.dtype


def loop_over(name: str, extent: Dim, serial: bool = False) -> Loop:
    return Loop(Symbol(name, 0, max(0, bounds(extent)[1] - 1)), extent, serial)


def constant(value: float, dtype: DType) -> Expr:
    if dtype == "i32":
        return Position(int(value))
    if dtype == "f64":
        return Const(int(np.float64(value).view(np.uint64)), dtype)
    return Const(int(np.float32(value).view(np.uint32)) if dtype == "f32" else int(value), dtype)


def choose(test: Dim, below: Callable[[], Expr], above: Callable[[], Expr]) -> Expr:
    low, high = bounds(test)
    if high < 0 or low >= 0:
        return below() if high < 0 else above()
    return Choose(_coarsest(test), below(), above())


def _coarsest(test: Dim) -> Dim:
    """`32 * part + i - 64 < 0` is `part - 2 < 0`, where `i` is below 32. Such a choice can leave the loop over `i`."""
    for _, factor in test.terms if isinstance(test, Affine) and len(test.terms) > 1 else ():
        coarse = test // factor if factor > 1 else test
        if isinstance(coarse, Affine) and isinstance(test, Affine) and set(dict(coarse.terms)) < set(dict(test.terms)):
            return _coarsest(coarse)
    return test


def apply(fn: str, dtype: DType, args: tuple[Expr, ...]) -> Expr:
    """Arithmetic on positions stays a position, where it is affine and cannot wrap."""
    known = [arg.value for arg in args if isinstance(arg, Position)]
    result = combine(fn, known) if len(known) == len(args) else None
    return Apply(fn, dtype, args) if result is None else Position(result)


def as_index(value: Expr, size: Dim) -> Dim:
    """`value` as an index along an axis: clamped, unless it is known to lie inside."""
    if isinstance(value, Position) and bounds(value.value)[0] >= 0 and bounds(value.value)[1] < bounds(size)[0]:
        return value.value
    return of(Opaque(value, size))


def unclamped(index: Dim) -> Dim:
    """What an index is in a call that succeeds."""
    if isinstance(index, Affine) and not index.offset and len(index.terms) == 1:
        atom, coefficient = index.terms[0]
        if coefficient == 1 and isinstance(atom, Opaque) and isinstance(atom.value, Position):
            return atom.value.value
    return index


def walk(expr: Expr) -> Iterator[Expr]:
    """Every expression in `expr`, those inside indices too."""
    yield expr
    children = expr.args if isinstance(expr, Apply) else (expr.below, expr.above) if isinstance(expr, Choose) else ()
    for child in children:
        yield from walk(child)
    for index in indices(expr):
        for leaf in leaves(index):
            if isinstance(leaf, Opaque):
                yield from walk(leaf.value)


def indices(expr: Expr) -> tuple[Dim, ...]:
    if isinstance(expr, Load):
        return expr.at
    return (expr.value,) if isinstance(expr, Position) else (expr.test,) if isinstance(expr, Choose) else ()


def loads(nest: Nest) -> list[Load]:
    """What a nest reads."""
    return [e for root in (nest.value, nest.out) for e in walk(root) if isinstance(e, Load) and e is not nest.out]


def nest_symbols(nest: Nest) -> set[str]:
    """All that a nest names, in its extents too."""
    sizes = (nest.first_id, *(nest.blocks or ()), *(loop.extent for loop in (*nest.loops, nest.inner) if loop))
    return {name for root in (nest.value, nest.out, *map(Position, sizes)) for name in symbols(root)}


def symbols(expr: Expr) -> set[str]:
    return {leaf.name for e in walk(expr) for index in indices(e) for leaf in leaves(index) if isinstance(leaf, Symbol)}


def coefficient(index: Dim, name: str) -> int | None:
    """How far `index` moves with each iteration of a loop; none if that varies."""
    found = 0
    for atom, factor in index.terms if isinstance(index, Affine) else ():
        if isinstance(atom, Symbol):
            found += factor * (atom.name == name)
        elif name in symbols(Position(of(atom))):
            return None
    return found


class Substitution:
    """Replaces symbols, and passes each load through `on_load`, simplifying as it goes."""

    def __init__(self, values: Mapping[str, Dim], on_load: Callable[[Load], Load] | None = None) -> None:
        self._values = values
        self._on_load = on_load

    def index(self, index: Dim) -> Dim:
        return rebuild(index, self._leaf)

    def _leaf(self, leaf: Symbol | Opaque) -> Dim:
        if isinstance(leaf, Opaque):
            return as_index(self.expr(leaf.value), leaf.size)
        return self._values[leaf.name] if leaf.name in self._values else of(leaf)

    def load(self, load: Load) -> Load:
        load = load._replace(at=tuple(map(self.index, load.at)))
        return self._on_load(load) if self._on_load else load

    def expr(self, expr: Expr) -> Expr:
        if isinstance(expr, Load):
            return self.load(expr)
        if isinstance(expr, Position):
            return Position(self.index(expr.value))
        if isinstance(expr, Apply):
            return apply(expr.fn, expr.dtype, tuple(map(self.expr, expr.args)))
        if isinstance(expr, Choose):
            return choose(self.index(expr.test), lambda: self.expr(expr.below), lambda: self.expr(expr.above))
        return expr

    def nest(self, nest: Nest, loops: Sequence[Loop] | None = None) -> Nest:
        kept = tuple(loop for loop in (nest.loops if loops is None else loops) if loop.extent != 1)
        return nest._replace(loops=kept, out=self.load(nest.out), value=self.expr(nest.value))
