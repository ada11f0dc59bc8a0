"""A `Builder` that takes the language's values: it converts and promotes them, and holds the limits."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lanec.base.errors import Error
from lanec.ir.affine import Affine, Dim, Term, bounds
from lanec.ir.builder import Builder
from lanec.ir.graph import DType, Op, Range, Shape, Tensor, shape_text
from lanec.ir.ops import Check, Concat, Count, Gather, Iota
from lanec.ir.scalars import SCALARS

from .lengths import Lengths
from .limits import MAX_OPS, MAX_ROW_COUNT_BITS, MAX_ROW_COUNT_TEXT, MAX_WORK
from .values import NUMBERS, Value, describe, list_size

I32_MIN, I32_MAX = -(2**31), 2**31 - 1
BITS = {"i32": 32, "i64": 64}
OP_WORK = 8
PROMOTIONS = ("bool", "i32", "i64", "f32", "f64")  # only a trace has f64


class Taken(NamedTuple):
    """A run-time branch."""

    flag: Tensor  # whether a call takes it
    number: int


class Emitter(Builder):
    def __init__(self) -> None:
        super().__init__()
        self.work = 0
        self.context = 0  # a trace has no sequence
        self.length_flags: dict[int, Tensor] = {}  # by threshold
        self.taken: Taken | None = None  # the branch that is running
        self.branches = 0  # how many there have been
        self.in_score = False
        self.lengths = Lengths(self._add)

    def spend(self, work: int) -> None:
        self.work += work
        if self.work > MAX_WORK:
            check_limits(self.work, 0)

    def begin_step(self, pos: Tensor | None) -> None:
        self.lengths = Lengths(self._add, pos, self.context)

    def add(self, op: Op) -> Tensor:
        if not self.lengths.of or self.lengths.of.keys().isdisjoint(op.inputs):
            return self._add(op)
        try:
            return self.lengths.add(op)
        except Error as error:
            raise error.at(self.origin) from None

    def _add(self, op: Op) -> Tensor:
        if self.origin.branch != (branch := self.taken.number if self.taken else 0):
            self.origin = self.origin._replace(branch=branch)
        if self.taken and isinstance(op, Check):
            op = op.with_inputs([self.map("where", self.taken.flag, op.x, self.literal(op.low, op.x.dtype))])
        self.work += OP_WORK + len(op.inputs)
        check_limits(self.work, len(self.ops) + 1)
        output = super().add(op)
        if output.rows is not None:
            self.checked_count(output.rows)
        return output

    def checked_count(self, count: Dim) -> Dim:
        length = len(str(count))
        self.spend(2 * OP_WORK + length)
        if length > MAX_ROW_COUNT_TEXT:
            hint = f"its formula may have {MAX_ROW_COUNT_TEXT} characters; derive it in fewer steps"
            raise Error("this row count is too involved", hint)
        if not is_countable(count):
            raise Error(f"the row count `{count}` can grow too large", f"the limit is {MAX_ROW_COUNT_BITS} bits")
        return count

    def checked_list(self, items: Iterable[Value]) -> tuple[Value, ...]:
        made = tuple(items)
        self.spend(list_size(made) // 16)
        return made

    def tensor(self, value: Value, dtype: DType | None = None) -> Tensor:
        """Any numeric value as a tensor: of its own type, or converted to `dtype`."""
        dtype = dtype or self.dtype_of(value)
        if isinstance(value, Affine):
            value = self.add(Count(value))
        if isinstance(value, Tensor):
            if value.dtype == dtype:
                return value
            if dtype == "bool":
                return self.map("ne", value, self.literal(0, value.dtype))
            return self.map(dtype, value)
        if isinstance(value, tuple):
            return self._from_list(value, dtype)
        return self.literal(_element(value, dtype), dtype)

    def _from_list(self, items: tuple[Value, ...], dtype: DType) -> Tensor:
        self.spend(len(items))
        if all(isinstance(item, NUMBERS) for item in items):
            return self.literal([_element(item, dtype) for item in items], dtype)
        parts = [self.tensor(item, dtype) for item in items]
        for part in parts:
            if part.shape != parts[0].shape:
                shapes = f"{shape_text(parts[0].shape)} and {shape_text(part.shape)}"
                raise Error(f"a list with items of shapes {shapes} cannot be a tensor", "give them all one shape")
        return self.add(Concat(tuple(self.reshape(part, (1, *part.shape)) for part in parts), 0))

    def dtype_of(self, *values: Value) -> DType:
        """The type that holds all of `values`: the latest of theirs in `PROMOTIONS`."""
        types: set[DType] = set()
        for value in values:
            if isinstance(value, Tensor):
                types.add(value.dtype)
            elif isinstance(value, tuple):
                self.spend(len(value) // 2)
                types.add(self.dtype_of(*value) if value else "i32")
            elif isinstance(value, int) and not I32_MIN <= value <= I32_MAX:
                types.add("i64")
            elif isinstance(value, int | float | Affine):
                types.add("bool" if isinstance(value, bool) else "f32" if isinstance(value, float) else "i32")
            else:
                raise _not_numeric(value)
        return types.pop() if len(types) == 1 else max(types, key=PROMOTIONS.index, default="bool")

    def number_type(self, *values: Value) -> DType:
        """The type of arithmetic on `values`, which takes a `bool` as 0 or 1."""
        return "i32" if (dtype := self.dtype_of(*values)) == "bool" else dtype

    def wrapping(self, x: Value, y: Value) -> tuple[Value, Value]:
        """The operands of an operator that wraps: a compile-time integer wraps to the width of the other."""
        dtype = self.number_type(*(side for side in (x, y) if not isinstance(side, int)))
        x, y = (wrapped(side, dtype) if type(side) is int and dtype in BITS else side for side in (x, y))
        return x, y

    def ids(self, value: Value, what: str = "an index") -> Tensor:
        """An integer value, as `i32`."""
        dtype = self.dtype_of(value)
        if dtype not in BITS:
            hint = "convert with `i32(…)`" if dtype == "f32" else "choose with `where`, or convert with `i32(…)`"
            raise Error(f"{what} must be an integer, not `{dtype}`", hint)
        narrow = self.tensor(value, "i32")
        if dtype == "i64" and isinstance(value, Tensor | tuple):
            fits = self.map("eq", self.tensor(narrow, "i64"), self.tensor(value))
            self.check(fits, f"{what} does not fit in 32 bits", "bring it into range first, as with `%`")
        return narrow

    def elementwise(self, fn: str, *inputs: Tensor) -> Tensor:
        return self.map(fn, *self.aligned(inputs))

    def aligned(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Gives one formula to row counts that only run time can tell equal, such as `T` and `T // 4 * 4`."""
        if all(x.rows is None for x in tensors):
            return tensors
        rank = max(len(x.shape) for x in tensors)
        sizes = [x.shape[0] for x in tensors if len(x.shape) == rank and x.shape[0] != 1]
        simplest = min(sizes, key=lambda size: (isinstance(size, Affine), len(str(size))), default=1)
        return [self.with_rows(x, simplest) if len(x.shape) == rank else x for x in tensors]

    def with_rows(self, x: Tensor, rows: Dim) -> Tensor:
        """`x` led by `rows`, checked at run time, if rounding or clamping is all that sets the two apart."""
        excess = x.shape[0] - rows
        if isinstance(excess, int) or 1 in (x.shape[0], rows):
            return x
        low, high = bounds(excess)
        if low <= 0 <= high and any(isinstance(atom, Term) for atom, _ in excess.terms):
            return self.reshape(x, (rows, *x.shape[1:]))
        return x

    def spread(self, x: Tensor, shape: Shape, what: str) -> Tensor:
        """`x` broadcast to `shape`. As in a NumPy assignment, extra leading axes of size 1 are dropped."""
        given, extra = x.shape, len(x.shape) - len(shape)
        if extra > 0 and all(size == 1 for size in x.shape[:extra]):
            x = self.reshape(x, x.shape[extra:])
        if shape and len(x.shape) == len(shape):
            x = self.with_rows(x, shape[0])
        if not broadcasts(x.shape, shape):
            hint = "sizes are matched from the last axis, and must be equal or 1"
            raise Error(f"{what} has shape {shape_text(given)}, which does not fit {shape_text(shape)}", hint)
        return self.broadcast(x, shape)

    def range_ids(self, part: Range) -> Tensor:
        """The indices of a range, as a tensor."""
        ids = self.add(Iota(part.size))
        if part.step != 1:
            ids = self.map("mul", ids, self.tensor(part.step, "i32"))
        return ids if part.start == 0 else self.map("add", ids, self.tensor(part.start, "i32"))

    def slice(self, x: Tensor, axis: int, part: Range) -> Tensor:
        if x.rows is None and isinstance(part.start, Affine) and isinstance(part.size, int):
            # No shape here shows the row count, so a slice of a constant would pass for a constant.
            return self.add(Gather(x, (self.range_ids(part),), axis))
        return super().slice(x, axis, part)


def check_limits(work: float, ops: float) -> None:
    if ops > MAX_OPS:
        hint = f"the limit is {MAX_OPS:,}; loops are unrolled, so act on whole tensors"
        raise Error("this step has too many ops", hint)
    if work > MAX_WORK:
        hint = f"the limit is {MAX_WORK:,} operations; loops and calls are unrolled, so compute with tensors"
        raise Error("this program takes too much work to unroll", hint)


def is_countable(count: Dim) -> bool:
    return max(map(abs, bounds(count))).bit_length() <= MAX_ROW_COUNT_BITS


def broadcasts(shape: Shape, to: Shape) -> bool:
    return len(shape) <= len(to) and all(a in (1, b) for a, b in zip(shape[::-1], to[::-1], strict=False))


def wrapped(value: int, dtype: DType = "i32") -> int:
    half = 1 << BITS[dtype] - 1
    return (value + half) % (2 * half) - half


def truncated(value: float) -> int:
    """`i32(value)`, as at run time: it saturates, and NaN gives 0."""
    return int(SCALARS["i32"].meaning(np.array(float(value))))


def _element(value: Value, dtype: DType) -> float:
    if not isinstance(value, NUMBERS):
        raise _not_numeric(value)
    if dtype not in BITS:
        return float(value)
    if isinstance(value, float):
        return truncated(value) if dtype == "i32" else int(SCALARS["i64"].meaning(np.array(value)))
    if value != wrapped(value, dtype):
        raise Error(f"{value} does not fit in `{dtype}`", f"write it as a float, or wrap it with `{dtype}({value})`")
    return value


def _not_numeric(value: Value) -> Error:
    hint = "give a tensor, a number or a list of numbers"
    if value is None:
        hint = "a function without `return` gives `none`"
    return Error(f"expected a tensor or a number, but got {describe(value)}", hint)
