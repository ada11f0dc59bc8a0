"""What the kernels of an excerpt should give, by the NumPy interpreter.

Each tensor is worked out from the tensors before it as the device had them. So rounding errors do not add up across
kernels, both sides route to the same experts, and a wrong tensor points to its own kernel.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lanec.base.errors import Error
from lanec.ir import ops
from lanec.ir.affine import evaluate
from lanec.ir.batching.ops import Prefix
from lanec.ir.graph import Op, Tensor, fixed_sizes
from lanec.ir.interpreter import apply

from .excerpt import Step
from .stand_ins import Weights

Array = np.ndarray
FAILED = Tensor("the outcome of the program's checks", (), "bool", "activation")
SUMS = (ops.Matmul, ops.Matvec, ops.Attention, ops.Rfft, ops.Reduce, ops.Cumsum)
LAST_BITS = 2.0**-20  # by how much an elementwise function may differ from NumPy's


class Recording(NamedTuple):
    """One forward pass on the device."""

    step: str
    calls: list[tuple[Array, ...]]  # the arguments of each
    counts: Mapping[str, int]
    state: Mapping[str, Array]  # as the batch found it
    values: dict[Tensor, Array]  # with the calls along a first axis; but state is as the batch left it
    precision: float  # of its sums
    by_levels: Collection[Op]  # the ops of the kernels that give quantised matrices 8-bit inputs


class Reference:
    """For one batch: the tensors `targets`, and all that they need."""

    def __init__(self, step: Step, weights: Weights, recording: Recording, targets: Collection[Tensor]) -> None:
        self._graph, self._weights, self._recording, self._targets = step.graph, weights, recording, targets
        kept = [op for site in step.sites for op in site.ops()]
        writes = defaultdict(list)
        for op in kept:
            writes[op.output.state].append(op)
        needed: set[Op] = set()
        pending = [op for op in kept if FAILED in targets or op.output.storage in targets]
        while pending:
            needed.add(op := pending.pop())
            for x in op.inputs:
                if x.storage.role == "state":
                    pending += writes.pop(x.storage, ())
                elif x.op and x not in step.places and x.op not in needed:
                    pending.append(x.op)
        self._ops = [op for op in step.graph.ops if op in needed]

    def run(self, noise: np.random.Generator | None = None) -> dict[Tensor, Array]:
        """With `noise`, results are moved by somewhat more than the device's rounding could move them."""
        state = dict(self._recording.state)
        calls = [self._call(index, state, noise) for index in range(len(self._recording.calls))]
        found = {x: np.stack([call[x] for call in calls]) for x in self._targets if x in calls[0]}
        found |= {x: state[x.name] for x in self._targets if x.role == "state"}
        return found | {FAILED: np.array(any(call[FAILED] for call in calls))}

    def _call(self, index: int, state: dict[str, Array], noise: np.random.Generator | None) -> dict[Tensor, Array]:
        recording = self._recording
        values = {**dict(zip(self._graph.params, recording.calls[index], strict=True)), FAILED: np.array(False)}

        def value(x: Tensor) -> Array:
            if x.storage.role == "state":
                return state[x.storage.name] if x.storage.name in state else self._weights.constants[x.storage]
            if x in recording.values:
                return recording.values[x][index]
            return values[x] if x in values else self._weights.constants[x]

        for op in self._ops:
            if isinstance(op, ops.Packed):
                matrix, inputs = self._weights.matrices[op], [value(x) for x in op.inputs[1:]]
                if isinstance(op, ops.Matmul) and matrix.quantised and op in recording.by_levels:
                    inputs[0] = _as_levels(inputs[0])
                result = matrix.times(*inputs) if isinstance(op, ops.Matmul) else matrix.rows(*inputs)
            else:
                try:
                    result = _apply(op, [value(x) for x in op.inputs], recording.counts)
                except Error:  # a check, perhaps one within attention's `score`
                    values[FAILED] = np.array(True)
                    result = np.full([evaluate(size, recording.counts) for size in op.output.shape], np.nan)
            if op.writes:
                state[op.output.storage.name] = result
            else:
                values[op.output] = _jittered(op, result, recording.precision, noise) if noise else result
        return values


def _as_levels(vectors: Array) -> Array:
    """Each 32 values become whole multiples of 1/127 of their largest; NaN, if one is not finite."""
    groups = vectors.astype(np.float32).reshape(*vectors.shape[:-1], vectors.shape[-1] // 32, 32)
    largest = np.abs(groups).max(-1, keepdims=True)
    with np.errstate(all="ignore"):
        levels = np.rint(groups * np.where(largest > 2.0**-120, 127 / largest, np.float32(0)))
        return np.reshape(levels * (largest / 127), vectors.shape)


def _jittered(op: Op, result: Array, precision: float, noise: np.random.Generator) -> Array:
    if result.dtype.kind != "f" or not isinstance(op, (*SUMS, ops.Map)):
        return result
    with np.errstate(all="ignore"):
        size = LAST_BITS * np.abs(result) if isinstance(op, ops.Map) else 3 * precision * typical_size(result)
        noisy = result + size * noise.standard_normal(result.shape)
        return np.where(np.isfinite(result), noisy, result).astype(result.dtype)


def typical_size(values: Array) -> float:
    """Zeros do not count, since most of a cache is still unwritten."""
    seen = values[values != 0].astype(np.float64)
    return float(np.sqrt(np.square(finite).mean())) if (finite := seen[np.isfinite(seen)]).size else 0.0


def _apply(op: Op, inputs: list[Array], counts: Mapping[str, int]) -> Array:
    """Paged state is held as its first rows, of which the last is unwritten and so stands for all the rest."""
    if isinstance(op, ops.Write):
        return apply(op, [np.array(inputs[0], order="C"), _whole(op.value, inputs[1]), *inputs[2:]], counts)
    short = [len(value) for x, value in zip(op.inputs, inputs, strict=True) if _is_short(x, value)]
    if short and _keeps_rows(op, inputs):
        if isinstance(op, ops.Reshape | ops.Broadcast):
            return type(op)(op.inputs[0], (short[0], *op.shape[1:])).meaning(counts, *inputs)
        return apply(op, inputs, counts)
    spared = _seen_in_part(op, inputs, short[0]) if short else ()
    return apply(op, [v if n in spared else _whole(op.inputs[n], v) for n, v in enumerate(inputs)], counts)


def _is_short(x: Tensor, value: Array) -> bool:
    return bool(x.shape) and isinstance(x.shape[0], int) and len(value) < x.shape[0]


def _whole(x: Tensor, value: Array) -> Array:
    return value[np.minimum(np.arange(fixed_sizes(x.shape)[0]), len(value) - 1)] if _is_short(x, value) else value


def _keeps_rows(op: Op, inputs: Sequence[Array]) -> bool:
    """Whether each row of the output comes from the same row of the short inputs, and in the same way."""
    if isinstance(op, Prefix):
        return True
    shape = op.output.shape
    inside_rows = isinstance(op, ops.Slice | ops.Concat) and op.axis > 0
    if not inside_rows and not isinstance(op, ops.Map | ops.Reshape | ops.Broadcast | ops.Copy):
        return False
    return all(
        x.shape[:1] == shape[:1] and (isinstance(op, ops.Reshape) or len(x.shape) == len(shape))
        if _is_short(x, value)
        else isinstance(op, ops.Map) and (len(x.shape) < len(shape) or x.shape[0] == 1)
        for x, value in zip(op.inputs, inputs, strict=True)
    )


def _seen_in_part(op: Op, inputs: Sequence[Array], rows: int) -> tuple[int, ...]:
    """The inputs of which an op needs only so many rows."""
    if isinstance(op, ops.Attention):
        pos, length = (inputs[op.inputs.index(x)] for x in (op.pos, op.length))
        ends = np.minimum(pos.astype(np.int64) + 1, length) if op.causal else length
        return (1, 2) if (ends <= rows).all() else ()
    return (0,) if isinstance(op, ops.Gather) and op.axis == 0 else ()
