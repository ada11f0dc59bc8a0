"""Goes between a graph and the scalar expression of one element, in which views have become index arithmetic."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import count
from typing import NamedTuple

import numpy as np

from ..affine import Dim, Opaque, Symbol, nominal, of
from ..batching.positions import POS, position
from ..builder import Builder
from ..graph import NUMPY_TYPES, Op, Shape, StepGraph, Tensor, along
from ..indices import index_tensor
from ..kernels.expr import Apply, Const, Expr, Load, Position, apply, constant, dtype_of, loop_over
from ..kernels.indexing import Index, Reader
from ..ops import Gather, Iota, Literal, Map, Matvec, Reduce, TopK, View
from ..passes.rewrite import args_of
from ..scalars import SCALARS

DEEPEST = 40  # ops that are followed from one element


class Factor(NamedTuple):
    tensor: Tensor
    at: Index  # one index for each of its axes


class Elements(Reader):
    """Reads through views and integer arithmetic. Any other value is a `Load`, which `opened` can look into."""

    def __init__(self, graph: StepGraph) -> None:
        self.pos = graph.params[1]
        super().__init__(self.pos, (), {self.pos: Position(position(graph.context))})
        self.tensors: list[Tensor] = [self.pos]  # by slot; each version of state has its own
        self._read: dict[tuple[Tensor, Index], Expr] = {}
        self._depth, self._names = 0, count()

    def slot(self, x: Tensor) -> int:
        if self.slots.setdefault(x, len(self.slots)) == len(self.tensors):
            self.tensors.append(x)
        return self.slots[x]

    def index(self, size: Dim) -> Dim:
        """A new symbol that runs along an axis."""
        return of(loop_over(f"#e{next(self._names)}", size).symbol)

    def read(self, x: Tensor, at: Index) -> Expr:
        key = x, aligned(x, at).at
        if key not in self._read:
            self._depth += 1
            self._read[key] = self._through(*key) or super().read(x, at)
            self._depth -= 1
        return self._read[key]

    def _through(self, x: Tensor, at: Index) -> Expr | None:
        if self._depth > DEEPEST or not x.row_size or x.rows is not None:
            return None
        if x.role == "constant" and x.initial is not None:
            return self.read(x.initial, at)
        if isinstance(x.op, Gather) and any(isinstance(i.op, TopK) and i.op.x is x.op.x for i in x.op.ids):
            return None  # a sweep finds the values with the ids
        if isinstance(x.op, View | Gather | Iota) or (isinstance(x.op, Literal) and x.row_size == 1):
            return self.compute(x.op, at)
        value = self.compute(x.op, at) if isinstance(x.op, Map) and x.dtype == "i32" else None
        return value if isinstance(value, Position) else None

    def op_of(self, value: Expr) -> Op | None:
        return self.tensors[value.slot].op if isinstance(value, Load) else None

    def opened(self, value: Expr) -> Expr:
        """An elementwise function's result, as that function of its operands."""
        op = self.op_of(value)
        return self.compute(op, value.at) if isinstance(op, Map) and isinstance(value, Load) else value

    def called(self, value: Expr, fn: str) -> tuple[Expr, ...]:
        """The operands of `fn`, if that is what gives the value."""
        value = self.opened(value)
        return value.args if isinstance(value, Apply) and value.fn == fn else ()

    def term(self, op: Op, at: Index, inner: Dim) -> Expr:
        """What a `Reduce` or a `Matvec` takes for one element of its output, at one index of the reduced axis."""
        if isinstance(op, Reduce):
            return self.read(op.x, along(at, op.axis, inner))
        return apply("mul", op.output.dtype, tuple(self.read(*factor) for factor in factors(op, at, inner)))


def aligned(x: Tensor, at: Index) -> Factor:
    return Factor(
        x, tuple(0 if size == 1 else i for size, i in zip(x.shape, at[len(at) - len(x.shape) :], strict=True))
    )


def reduced_size(op: Op | None) -> int:
    """The length of the axis that a `Reduce` or a `Matvec` takes away. 0 for other ops."""
    if isinstance(op, Reduce | Matvec) and all(x.rows is None and x.row_size for x in op.inputs):
        return nominal(op.x.shape[op.axis] if isinstance(op, Reduce) else op.vector.shape[-1])
    return 0


def factors(op: Op | None, at: Index, inner: Dim) -> tuple[Factor, ...]:
    """The two operands of a dot product, however it is spelt, with their indices in one term."""
    if isinstance(op, Matvec):
        return aligned(op.matrix, (*at, inner)), aligned(op.vector, (*at[:-1], inner))
    if isinstance(op, Reduce) and op.fn == "sum":
        return tuple(aligned(x, along(at, op.axis, inner)) for x in args_of(op.x, "mul"))
    return ()


def number(value: Expr) -> float | None:
    """The value of a constant."""
    if isinstance(value, Position):
        return value.value if isinstance(value.value, int) else None
    if isinstance(value, Const) and value.dtype in ("f32", "bool"):
        return float(np.uint32(value.bits).view(np.float32)) if value.dtype == "f32" else value.bits
    return None


def folded(value: Apply) -> Expr:
    """The function's result, if its operands are constants."""
    numbers, dtype = [number(arg) for arg in value.args], dtype_of(value)
    if None in numbers or dtype not in ("f32", "i32", "bool"):
        return value
    arrays: list[np.ndarray] = [np.array(number(arg), NUMPY_TYPES[dtype_of(arg)]) for arg in value.args]
    with np.errstate(all="ignore"):
        return constant(np.asarray(SCALARS[value.fn].meaning(*arrays)).astype(NUMPY_TYPES[dtype]).item(), dtype)


class Writer:
    """Adds the ops that compute an expression. `symbols` has a tensor for each index, and they broadcast together."""

    def __init__(self, builder: Builder, elements: Elements, symbols: Mapping[Dim, Tensor] | None = None) -> None:
        self._builder, self._tensors = builder, elements.tensors
        self._indices = symbols or {}
        self._pos = elements.pos
        self.values: dict[Expr, Tensor] = {}

    def value(self, expr: Expr) -> Tensor:
        if expr not in self.values:
            self.values[expr] = self._written(expr)
        return self.values[expr]

    def _written(self, expr: Expr) -> Tensor:
        builder = self._builder
        match expr:
            case Position(value):
                return self.index(value)
            case Load(slot, at):
                return (
                    builder.add(Gather(self._tensors[slot], tuple(map(self.index, at)), 0))
                    if at
                    else self._tensors[slot]
                )
            case Apply(fn, _, args):
                return builder.add(Map(tuple(map(self.value, args)), fn))
        assert isinstance(expr, Const)
        return builder.literal(expr.bits if (size := number(expr)) is None else size, expr.dtype)

    def index(self, index: Dim) -> Tensor:
        return index_tensor(self._builder, index, self._leaf)

    def _leaf(self, leaf: Symbol | Opaque) -> Tensor:
        if isinstance(leaf, Symbol):
            return self._pos if leaf.name == POS else self._indices[of(leaf)]
        inside = Apply("maximum", "i32", (leaf.value, Position(0)))
        return self.value(Apply("minimum", "i32", (inside, Position(leaf.size - 1))))


def tensor_of(builder: Builder, elements: Elements, value: Expr, at: Index, shape: Shape) -> Tensor:
    """The tensor that has `value` at the index `at`, which is a symbol or 0 for each axis."""
    counters = {
        i: builder.reshape(builder.add(Iota(shape[axis])), (shape[axis], *(1 for _ in shape[axis + 1 :])))
        for axis, i in enumerate(at)
        if i != 0
    }
    return builder.broadcast(Writer(builder, elements, counters).value(value), shape)
