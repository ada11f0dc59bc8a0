"""Makes ops one at a time, with their shapes inferred and their run-time checks beside them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import count
from math import prod
from typing import TypeVar

import numpy as np

from lanec.base.errors import Error, Origin, Span

from .affine import Dim, bounds
from .graph import NUMPY_TYPES, DType, Op, Range, Role, Shape, Tensor, shape_text
from .ops import Broadcast, Check, Count, Gather, Literal, Map, Require, Reshape, Slice, Transpose, Write

AnyOp = TypeVar("AnyOp", bound=Op)

MAX_ELEMENTS = 2**38  # in a constant: a stack of experts, or a table of n-grams
MAX_RUNTIME_ELEMENTS = 2**31 - 1  # in state, or in one row of an activation
MAX_AXES = 12
NOWHERE = Origin(Span("<python>", 1, 1, 0, ""))


def check_shape(shape: Shape, limit: int = MAX_ELEMENTS, origin: Origin | None = None) -> None:
    """Refuses a shape that no tensor may have."""
    if len(shape) > MAX_AXES:
        raise Error(f"a tensor cannot have {len(shape)} axes", f"the limit is {MAX_AXES}", origin)
    total = 1
    for axis, size in enumerate(shape):
        if isinstance(size, int):
            if size < 0:
                raise Error(f"the shape {shape_text(shape)} has a negative size", "sizes are zero or more", origin)
            total *= size or 1
        elif axis:
            message = f"the row count `{size}` must be the leading axis, and is not in {shape_text(shape)}"
            raise Error(message, "keep rows first; `attention`, reductions and indexing can act across them", origin)
    if total > limit:
        raise Error(f"a tensor of shape {shape_text(shape)} is too large", f"the limit is {limit:,} elements", origin)


def role_of(op: Op, shape: Shape) -> Role:
    for x in op.inputs:
        if x.role != "constant":
            return "activation"
    return "constant" if op.foldable and all(isinstance(size, int) for size in shape) else "activation"


def moved(op: AnyOp, inputs: tuple[Tensor, ...]) -> AnyOp:
    """An op of another graph, on inputs of the same types as its own. Its output keeps its name."""
    if inputs == op.inputs:
        return op
    new, old = op.with_inputs(inputs), op.output
    output = Tensor(old.name, old.shape, old.dtype, role_of(new, old.shape), new, old.origin)
    output.state = old.state
    return new.define(output, op.origin)


def assign_roles(ops: Iterable[Op]) -> None:
    """Infers the roles of the ops' outputs again, once those of the declared tensors are known."""
    for op in ops:
        op.output.role = role_of(op, op.output.shape)


class Builder:
    """Appends ops to `ops`. Set `origin` before adding any: each op and error takes it."""

    def __init__(self, first: int = 0) -> None:
        self.ops: list[Op] = []
        self.origin = NOWHERE
        self._names = (f"%{number}" for number in count(first))

    def add(self, op: Op) -> Tensor:
        """Any new op, as it is. The methods below add the checks that a program's ops need."""
        try:
            shape, dtype = op.rule()
            check_shape(shape)
        except Error as error:
            raise error.at(self.origin) from None
        output = Tensor(next(self._names), shape, dtype, role_of(op, shape), origin=self.origin)
        if op.writes:
            output.state = op.inputs[0].storage
        self.ops.append(op.define(output, self.origin))
        return output

    def keep(self, op: Op, inputs: tuple[Tensor, ...] | None = None) -> Tensor:
        """An op of another graph, perhaps `moved` to other inputs."""
        self.ops.append(op := op if inputs is None else moved(op, inputs))
        return op.output

    def literal(self, value: float | Sequence[float] | np.ndarray, dtype: DType) -> Tensor:
        with np.errstate(over="ignore"):
            array: np.ndarray = np.asarray(value).astype(NUMPY_TYPES[dtype])
        return self.add(Literal(array.tobytes(), array.shape, dtype))

    def map(self, fn: str, *inputs: Tensor) -> Tensor:
        """An elementwise function of operands that already have the types that it takes."""
        if fn in ("floordiv", "mod") and inputs[1].dtype in ("i32", "i64"):
            nonzero = self.map("ne", inputs[1], self.literal(0, inputs[1].dtype))
            self.check(nonzero, "integer division by zero", "guard the divisor, as with `maximum(n, 1)`")
        return self.add(Map(inputs, fn))

    def broadcast(self, x: Tensor, shape: Shape) -> Tensor:
        return x if x.shape == shape else self.add(Broadcast(x, shape))

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        if x.shape == shape:
            return x
        check_shape(shape, origin=self.origin)
        excess = prod(x.shape) - prod(shape)
        if not isinstance(excess, int) or (excess and (x.rows is not None or not all(type(n) is int for n in shape))):
            message = f"the rows do not fit: {shape_text(x.shape)} cannot become {shape_text(shape)}"
            self.require(excess, message, "pass a number of rows that fills the new shape", exact=True)
        return self.add(Reshape(x, shape))

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x if list(axes) == sorted(axes) else self.add(Transpose(x, tuple(axes)))

    def swap_last(self, x: Tensor) -> Tensor:
        """Transposes the last two axes."""
        rank = len(x.shape)
        return self.transpose(x, [*range(rank - 2), rank - 1, rank - 2])

    def slice(self, x: Tensor, axis: int, part: Range) -> Tensor:
        """`part` must lie inside the axis."""
        return x if part == (0, 1, x.shape[axis]) else self.add(Slice(x, axis, part))

    def gather(self, x: Tensor, ids: Sequence[Tensor], axis: int, name: str) -> Tensor:
        """`x[:, ..., *ids]`. A bad index fails the call, in a message that calls `x` by `name`."""
        for index, size in zip(ids, x.shape[axis:], strict=False):
            self.check_index(index, size, name)
        return self.add(Gather(x, tuple(ids), axis))

    def write(self, target: Tensor, value: Tensor, index: Sequence[Range | Tensor]) -> Tensor:
        """The next version of `target`. `index` covers every axis; `value` has the ids' axes, then the ranges'."""
        for part, size in zip(index, target.shape, strict=True):
            if isinstance(part, Tensor):
                self.check_index(part, size, target.storage.name)
        ids = tuple(part for part in index if isinstance(part, Tensor))
        ranges = tuple(None if isinstance(part, Tensor) else part for part in index)
        return self.add(Write(target, value, ids, ranges))

    def check(self, condition: Tensor, message: str, hint: str = "") -> None:
        """Fails the call unless every element of a bool tensor is true."""
        self.add(Check(self.map("i32", condition), 1, 1, message, hint))

    def require(self, value: Dim, message: str, hint: str, exact: bool = False) -> None:
        """Fails the call unless an expression of row counts is at least zero, or zero if `exact`."""
        low, high = bounds(value)
        if high < 0 or (exact and low > 0):
            raise Error(message, hint, self.origin)
        if low < 0 or (exact and high > 0):
            self.add(Require(value, exact, message, hint))

    def check_index(self, index: Tensor, size: Dim, name: str) -> None:
        if index.dtype != "i32":
            return  # the op's own rule refuses it
        hint = "a run-time index cannot be negative, or reach the size of its axis"
        if isinstance(size, int):
            if size == 0:
                raise Error(f"`{name}` is empty, so no index lies inside it", hint, self.origin)
            message = f"index \0 is outside `{name}`, whose axis has size {size}"
            self.add(Check(index, 0, size - 1, message, hint))
            return
        self.require(size - 1, f"`{name}` has no rows to index", "pass more rows")
        below = self.map("lt", index, self.add(Count(size)))
        inside = self.map("and", self.map("le", self.literal(0, "i32"), index), below)
        self.check(inside, f"an index is outside the {size} rows of `{name}`", hint)
