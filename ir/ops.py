"""The primitives. Each class holds its operands, its attributes, its shape rule and its NumPy meaning."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from lanec.base.errors import CacheOverflow, Error

from .affine import Dim, evaluate, rebuild
from .fourier import LONGEST
from .graph import NUMPY_TYPES, Array, Counts, DType, Op, Range, Score, Shape, Tensor, Type, along, shape_text
from .scalars import SCALARS


class Literal(Op):
    kind = "literal"
    data: bytes
    shape: Shape
    dtype: DType

    @property
    def value(self) -> Array:
        return self.meaning({})

    def rule(self) -> Type:
        return self.shape, self.dtype

    def meaning(self, counts: Counts) -> Array:
        return np.frombuffer(self.data, NUMPY_TYPES[self.dtype]).reshape(_sizes(self.shape, counts))

    def attribute_texts(self) -> list[str]:
        return [np.array2string(self.value, threshold=6, separator=", ").replace("\n", "")]


class Iota(Op):
    kind = "iota"
    size: Dim

    def rule(self) -> Type:
        return (self.size,), "i32"

    def meaning(self, counts: Counts) -> Array:
        return np.arange(evaluate(self.size, counts))


class Count(Op):
    """The value of a row count."""

    kind = "count"
    foldable = False
    value: Dim

    def rule(self) -> Type:
        return (), "i32"

    def meaning(self, counts: Counts) -> Array:
        return np.array(evaluate(self.value, counts))


class Map(Op):
    """One of `SCALARS`, elementwise, with broadcasting."""

    kind = "map"
    args: tuple[Tensor, ...]
    fn: str

    @property
    def label(self) -> str:
        return self.fn

    def rule(self) -> Type:
        fn, args, scalar = self.fn, self.args, SCALARS[self.fn]
        operands = args[1:] if fn == "where" else args
        dtype = operands[0].dtype
        mistyped = dtype not in scalar.takes or any(x.dtype != dtype for x in operands)
        if len(args) != scalar.arity or mistyped or (fn == "where" and args[0].dtype != "bool"):
            raise Error(f"`{fn}` does not take {', '.join(x.dtype for x in args)}", "convert with `f32` or `i32`")
        return broadcast_shapes(*(x.shape for x in args)), scalar.gives or dtype

    def meaning(self, counts: Counts, *args: Array) -> Array:
        return SCALARS[self.fn].meaning(*args)


class View(Op):
    """The elements of `x`, at other indices."""

    x: Tensor

    @property
    def shown(self) -> tuple[Tensor, ...]:
        return (self.x,)


class Broadcast(View):
    kind = "broadcast"
    shape: Shape

    def rule(self) -> Type:
        if broadcast_shapes(self.x.shape, self.shape) != self.shape:
            message = f"{shape_text(self.x.shape)} does not broadcast to {shape_text(self.shape)}"
            raise Error(message, "reshape or slice it first")
        return self.shape, self.x.dtype

    def meaning(self, counts: Counts, x: Array) -> Array:
        return np.broadcast_to(x, _sizes(self.shape, counts))


class Reshape(View):
    kind = "reshape"
    shape: Shape

    def rule(self) -> Type:
        before, after = prod(self.x.shape), prod(self.shape)
        if isinstance(before, int) and isinstance(after, int) and before != after:
            raise Error(
                f"cannot reshape {shape_text(self.x.shape)} to {shape_text(self.shape)}",
                f"the new shape must hold {before} elements, not {after}",
            )
        return self.shape, self.x.dtype

    def meaning(self, counts: Counts, x: Array) -> Array:
        return x.reshape(_sizes(self.shape, counts))


class Transpose(View):
    kind = "transpose"
    axes: tuple[int, ...]

    def rule(self) -> Type:
        return tuple(self.x.shape[axis] for axis in self.axes), self.x.dtype

    def meaning(self, counts: Counts, x: Array) -> Array:
        return x.transpose(self.axes)


class Slice(View):
    kind = "slice"
    axis: int
    range: Range

    def rule(self) -> Type:
        return along(self.x.shape, self.axis, self.range.size), self.x.dtype

    def meaning(self, counts: Counts, x: Array) -> Array:
        before, (start, step, size) = (slice(None),) * self.axis, _sizes(self.range, counts)
        return x[*before, start::step][*before, :size]


class Windows(View):
    """An axis as two, [count, size], where element [i, j] is the one at `i * stride + j * dilation`."""

    kind = "windows"
    axis: int
    count: Dim
    size: int
    stride: int
    dilation: int

    def rule(self) -> Type:
        return along(self.x.shape, self.axis, self.count, self.size), self.x.dtype

    def meaning(self, counts: Counts, x: Array) -> Array:
        spans = np.lib.stride_tricks.sliding_window_view(x, (self.size - 1) * self.dilation + 1, self.axis)
        index: tuple = (*(slice(None),) * self.axis, slice(None, None, self.stride))
        chosen = spans[index][..., :: self.dilation]
        return np.moveaxis(chosen, -1, self.axis + 1)


class Concat(Op):
    kind = "concat"
    parts: tuple[Tensor, ...]
    axis: int

    @property
    def shown(self) -> tuple[Tensor, ...]:
        return self.parts

    def rule(self) -> Type:
        first, axis = self.parts[0], self.axis
        for x in self.parts:
            if len(x.shape) != len(first.shape) or along(x.shape, axis) != along(first.shape, axis):
                message = f"cannot join {first.type} and {x.type} along axis {axis}"
                raise Error(message, "their other axes must be equal")
            if x.dtype != first.dtype:
                raise Error(f"cannot join {first.type} and {x.type}", "convert with `f32` or `i32`")
        return along(first.shape, axis, sum(x.shape[axis] for x in self.parts)), first.dtype

    def meaning(self, counts: Counts, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


class Gather(Op):
    """`ids` broadcast together, index the axes from `axis` on, and are clamped: a `Check` reports bad ones."""

    kind = "gather"
    x: Tensor
    ids: tuple[Tensor, ...]
    axis: int

    @property
    def shown(self) -> tuple[Tensor, ...]:
        return (self.x,)

    def rule(self) -> Type:
        shape = self.x.shape
        return (*shape[: self.axis], *_ids_shape(self.ids), *shape[self.axis + len(self.ids) :]), self.x.dtype

    def meaning(self, counts: Counts, x: Array, *ids: Array) -> Array:
        return _gathered(x, ids, self.axis)


class Copy(Op):
    """A value that a later write to state cannot change."""

    kind = "copy"
    foldable = False
    x: Tensor

    def meaning(self, counts: Counts, x: Array) -> Array:
        return x


class Branch(Copy):
    """The flag of a run-time branch: whether a call takes it. It is false wherever its parent's is."""

    number: int
    parent: int  # the branch around it; 0 for none
    otherwise: bool  # whether it is the `else` of the branch whose number comes before

    @property
    def label(self) -> str:
        return "branch"


class Reduce(Op):
    """`sum`, `max`, `min` or `argmax`. The axis stays, with size 1."""

    kind = "reduce"
    x: Tensor
    fn: str
    axis: int

    @property
    def label(self) -> str:
        return self.fn

    def rule(self) -> Type:
        if self.fn != "sum" and self.x.shape[self.axis] == 0:
            raise Error(f"`{self.fn}` of an empty axis has no value", "give it at least one element")
        return along(self.x.shape, self.axis, 1), "i32" if self.fn == "argmax" else self.x.dtype

    def meaning(self, counts: Counts, x: Array) -> Array:
        if self.fn == "sum":
            return x.sum(self.axis, np.float64 if x.dtype.kind == "f" else x.dtype, keepdims=True)
        return getattr(np, self.fn)(x, self.axis, keepdims=True)


class Cumsum(Op):
    kind = "cumsum"
    x: Tensor
    axis: int

    def meaning(self, counts: Counts, x: Array) -> Array:
        return x.cumsum(self.axis, x.dtype)


class TopK(Op):
    """The ids of the `k` largest elements along an axis. NaN counts as the largest."""

    kind = "top_k"
    x: Tensor
    k: int
    axis: int

    def rule(self) -> Type:
        size = self.x.shape[self.axis]
        if self.k < 1 or (isinstance(size, int) and self.k > size):
            raise Error(f"cannot take the top {self.k} of {size} values", f"`k` must lie in 1..{size}")
        return along(self.x.shape, self.axis, self.k), "i32"

    def meaning(self, counts: Counts, x: Array) -> Array:
        descending = ~x if x.dtype.kind == "i" else -x.astype(np.float64)
        return np.take(np.lexsort((descending, ~np.isnan(x)), self.axis), np.arange(self.k), self.axis)


class Sweep(Op):
    """A reduction along `axis`, over the indices from `first` to before `end`. Only passes make these.

    Those two are functions of `pos`, and lie in order within the axis. Kernels take the indices a block at a time.
    `sum`, `max` and `min` start from `rest`. For `top_k`, all other elements equal `rest`; it gives the values and
    then the ids, along a new first axis.
    """

    kind = "sweep"
    foldable = False
    x: Tensor
    pos: Tensor
    rest: Tensor  # as `x`, with size 1 along the axis
    fn: str
    axis: int
    first: Dim
    end: Dim
    k: int | None

    @property
    def label(self) -> str:
        return f"{self.fn}_sweep"

    def rule(self) -> Type:
        return (2, *along(self.x.shape, self.axis, self.k)) if self.k else self.rest.shape, self.x.dtype

    def meaning(self, counts: Counts, x: Array, pos: Array, rest: Array) -> Array:
        first, end = (rebuild(end, lambda _: int(pos)) for end in (self.first, self.end))
        swept = (*(slice(None),) * self.axis, slice(first, end))
        if not self.k:
            return Reduce(self.x, self.fn, self.axis).meaning(counts, np.concatenate([rest, x[swept]], self.axis))
        whole = np.broadcast_to(rest, x.shape).copy()
        whole[swept] = x[swept]
        ids = TopK(self.x, self.k, self.axis).meaning(counts, whole)
        return np.stack([np.take_along_axis(whole, ids, self.axis), ids])


class Rfft(Op):
    """[..., n] to [..., 2, n // 2 + 1]: the real parts, then the imaginary ones."""

    kind = "rfft"
    x: Tensor

    def rule(self) -> Type:
        size = self.x.shape[-1]
        if not isinstance(size, int) or size < 1:
            hint = "reshape the rows into frames of one length"
            raise Error(f"`rfft` needs a fixed, positive length, not {size}", hint)
        if size > LONGEST:
            hint = f"the limit is {LONGEST:,}: cut them into frames"
            raise Error(f"`rfft` cannot take {size:,} samples at once", hint)
        return (*self.x.shape[:-1], 2, size // 2 + 1), "f32"

    def meaning(self, counts: Counts, x: Array) -> Array:
        spectrum = np.fft.rfft(x.astype(np.float64))
        return np.stack([spectrum.real, spectrum.imag], -2)


class Matvec(Op):
    kind = "matvec"
    matrix: Tensor  # [..., n, k]
    vector: Tensor  # [..., k]

    def rule(self) -> Type:
        m, v = self.matrix.shape, self.vector.shape
        if len(m) < 2 or not v or m[-1] != v[-1]:
            raise Error(
                f"cannot multiply a matrix {shape_text(m)} by a vector {shape_text(v)}",
                "the matrix's last size must be the vector's length; `transpose` swaps a matrix's axes",
            )
        return (*broadcast_shapes(m[:-2], v[:-1]), m[-2]), self.matrix.dtype

    def meaning(self, counts: Counts, matrix: Array, vector: Array) -> Array:
        return _multiplied(matrix, vector)


class Attention(Op):
    kind = "attention"
    q: Tensor  # [R, H, d]
    keys: Tensor  # [S, KV, d]
    values: Tensor  # [S, KV, dv]
    pos: Tensor  # [R]
    length: Tensor  # [R]
    sink: Tensor  # [H]
    captured: tuple[Tensor, ...]  # what `score` reads from outside
    causal: bool
    scale: float
    window: int | None
    score: Score | None

    @property
    def attended(self) -> tuple[Tensor, ...]:
        return self.keys, self.values

    @property
    def inner(self) -> tuple[Op, ...]:
        return self.score.ops if self.score else ()

    def rule(self) -> Type:
        q, keys, values = self.q.shape, self.keys.shape, self.values.shape
        shapes = f"queries {shape_text(q[1:])}, keys {shape_text(keys)} and values {shape_text(values)}"
        if len(keys) != 3 or len(values) != 3 or keys[:2] != values[:2]:
            raise Error(f"attention cannot take {shapes}", "keys are [S, KV, d] and values are [S, KV, dv]")
        heads, key_heads = q[1], keys[1]
        assert isinstance(heads, int) and isinstance(key_heads, int)
        if q[2] != keys[2]:
            raise Error(f"attention cannot take {shapes}", "queries and keys must have the same number of features")
        if key_heads == 0 or heads % key_heads:
            raise Error(f"attention cannot take {shapes}", f"{heads} heads must be a multiple of the key heads")
        return (*q[:2], values[2]), "f32"

    def meaning(self, counts: Counts, *inputs: Array) -> Array:
        """Each query attends to one unbroken run of keys."""
        q, keys, values, pos, length, sink, *captured = inputs
        rows, heads, features = q.shape
        key_heads = keys.shape[1]
        out = np.zeros((rows, heads, values.shape[2]))
        for row in range(rows):
            at = int(pos[row])
            first, end = 0, min(len(keys), int(length[row]))
            if self.causal:
                end = min(end, at + 1)
            if self.window is not None:
                first, end = max(0, at - self.window + 1), min(end, at + self.window)
            if first >= end or not heads:
                continue
            grouped = q[row].astype(np.float64).reshape(key_heads, heads // key_heads, features)
            scores = (grouped @ keys[first:end].transpose(1, 2, 0)).reshape(heads, end - first) * self.scale
            if self.score:
                pairs = np.broadcast_arrays(
                    scores.astype(np.float32),
                    np.arange(heads, dtype=np.int32)[:, None],
                    np.int32(at),
                    np.arange(first, end, dtype=np.int32),
                )
                changed = _score_pairs(self.score, counts, [x.ravel() for x in pairs], captured)
                scores = changed.reshape(scores.shape).astype(np.float64)
            weights, total = self.weighed(scores, sink)
            mixed = weights.reshape(key_heads, heads // key_heads, end - first) @ values[first:end].transpose(1, 0, 2)
            out[row] = mixed.reshape(out.shape[1:]) / np.where(total == 0, 1, total)[:, None]
        return out

    def weighed(self, scores: Array, sink: Array) -> tuple[Array, Array]:
        """The keys' weights, and what each head's weighted sum is divided by."""
        top = np.maximum(scores.max(-1), sink)
        top = np.where(top == -np.inf, 0, top)
        weights = np.exp(scores - top[:, None])
        return weights, weights.sum(-1) + np.exp(sink - top)


class Mix(Attention):
    """Attention without the softmax: the scores are the weights. Only passes make these."""

    kind = "mix"

    def weighed(self, scores: Array, sink: Array) -> tuple[Array, Array]:
        return scores, np.ones(len(scores))


class Write(Op):
    """The next version of state. `value` has the axes of `ids`, then those of the ranges. `ids` are clamped."""

    kind = "write"
    effect = writes = True
    foldable = False
    target: Tensor
    value: Tensor
    ids: tuple[Tensor, ...]
    index: tuple[Range | None, ...]  # for each axis; none where one of `ids` chooses

    @property
    def whole(self) -> bool:
        return self.index == tuple(Range(0, 1, size) for size in self.target.shape)

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return (self.value,) if self.whole else self.inputs

    def rule(self) -> Type:
        target, value = self.target, self.value
        region = (*_ids_shape(self.ids), *(part.size for part in self.index if part is not None))
        if value.shape != region or value.dtype != target.dtype:
            raise Error(f"cannot write {value.type} into {target.dtype}{shape_text(region)}", "convert or reshape it")
        return target.shape, target.dtype

    def meaning(self, counts: Counts, target: Array, value: Array, *ids: Array) -> Array:
        chosen = [axis for axis, part in enumerate(self.index) if part is None]
        view = np.moveaxis(target, chosen, range(len(chosen)))
        ranges = (_sizes(part, counts) for part in self.index if part is not None)
        region = np.ix_(*(start + step * np.arange(size) for start, step, size in ranges))
        spread = np.broadcast_arrays(*(index.clip(0, size - 1) for index, size in zip(ids, view.shape, strict=False)))
        for at in np.ndindex(spread[0].shape if ids else ()):  # in order, so that the last duplicate wins
            view[(*(index[at] for index in spread), *region)] = value[at]
        return target


class Check(Op):
    """Fails the call unless every element lies in `low..high`."""

    kind = "check"
    effect = True
    x: Tensor
    low: int
    high: int
    message: str
    hint: str

    def rule(self) -> Type:
        return (), "bool"

    def meaning(self, counts: Counts, x: Array) -> Array:
        outside = np.ravel((x < self.low) | (x > self.high))
        if outside.any():
            raise failed_check(self.message, self.hint, int(np.ravel(x)[outside.argmax()]))
        return np.array(True)


class Require(Op):
    """Fails the call, before it starts, unless an expression of row counts is zero (`exact`) or at least zero."""

    kind = "require"
    effect = True
    foldable = False
    value: Dim
    exact: bool
    message: str
    hint: str

    def rule(self) -> Type:
        return (), "bool"

    def meaning(self, counts: Counts) -> Array:
        value = evaluate(self.value, counts)
        if value < 0 or (self.exact and value):
            raise Error(self.message, self.hint)
        return np.array(True)


class Packed(Op):
    """A fused op that reads a constant matrix in its stored format. Only passes make these."""

    matrix: Tensor


class Matmul(Packed):
    """`matrix[n, k] @ vector`. With one tensor in `ids`, it chooses from `matrix[E, n, k]` for each vector."""

    kind = "product"
    vector: Tensor  # [..., k]
    ids: tuple[Tensor, ...]

    def rule(self) -> Type:
        return (*self.vector.shape[:-1], self.matrix.shape[-2]), "f32"

    def meaning(self, counts: Counts, matrix: Array, vector: Array, *ids: Array) -> Array:
        return _multiplied(_gathered(matrix, ids) if ids else matrix, vector)


class Lookup(Packed):
    """The rows of `matrix[n, k]` at `ids`."""

    kind = "lookup"
    ids: Tensor

    def rule(self) -> Type:
        return (*self.ids.shape, self.matrix.shape[1]), "f32"

    def meaning(self, counts: Counts, matrix: Array, ids: Array) -> Array:
        return _gathered(matrix, [ids])


# The kinds that a `StepGraph` may hold: those of the classes above.
PRIMITIVES = frozenset(x.kind for x in list(globals().values()) if isinstance(x, type) and hasattr(x, "kind"))


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                raise Error(
                    f"shapes {' and '.join(map(shape_text, shapes))} do not broadcast",
                    "sizes are matched from the last axis, and must be equal or 1; `x[..., none]` adds an axis",
                )
    return tuple(result)


def failed_check(message: str, hint: str, value: int) -> Error:
    """The error of a `Check`. A NUL in its message stands for the value that failed."""
    kind = CacheOverflow if message == CacheOverflow.MESSAGE else Error
    return kind(message.replace("\0", str(value)), hint)


def _sizes(sizes: Sequence[Dim], counts: Counts) -> list[int]:
    return [size if isinstance(size, int) else evaluate(size, counts) for size in sizes]


def _ids_shape(ids: Sequence[Tensor]) -> Shape:
    for index in ids:
        if index.dtype != "i32":
            raise Error(f"an index must be `i32`, not `{index.dtype}`", "convert with `i32`, or choose with `where`")
    return broadcast_shapes(*(index.shape for index in ids))


def _gathered(x: Array, ids: Sequence[Array], axis: int = 0) -> Array:
    clamped = (np.clip(index, 0, size - 1) for index, size in zip(ids, x.shape[axis:], strict=False))
    return x[(*(slice(None),) * axis, *clamped)]


def _multiplied(matrix: Array, vector: Array) -> Array:
    return vector @ matrix.T if matrix.ndim == 2 else (matrix @ vector[..., None])[..., 0]


def _score_pairs(score: Score, counts: Counts, pairs: Sequence[Array], captured: Sequence[Array]) -> Array:
    """Runs a scalar function on many pairs: each value gains a leading axis, of size 1 where it is the same for all."""
    values = dict(zip(score.params, [*pairs, *(x[None] for x in captured)], strict=True))
    size = len(pairs[0])
    for op in score.ops:
        inputs = [values[x] for x in op.inputs]
        if isinstance(op, Map | Check):
            rank = max(x.ndim for x in inputs)
            aligned = [x.reshape(x.shape[:1] + (1,) * (rank - x.ndim) + x.shape[1:]) for x in inputs]
            values[op.output] = op.apply(aligned, counts)
        elif isinstance(op, Gather) and op.axis == 0 and all(x.ndim == 1 for x in inputs[1:]):
            values[op.output] = op.apply([inputs[0], np.arange(len(inputs[0]), dtype=np.int32), *inputs[1:]], counts)
        else:
            values[op.output] = np.stack([op.apply([x[i % len(x)] for x in inputs], counts) for i in range(size)])
    return np.broadcast_to(values[score.result], (size,))
