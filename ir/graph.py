"""Tensors, ops and the `StepGraph`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from lanec.base.errors import Error, Origin, suggest

from .affine import Dim

DType: TypeAlias = Literal["f32", "i32", "bool", "f64", "i64"]  # only traces of NumPy code have the last two
Role: TypeAlias = Literal["parameter", "state", "constant", "activation"]
Shape: TypeAlias = tuple[Dim, ...]

ROLES = ("parameter", "state", "constant", "activation")
NUMPY_TYPES: dict[str, type] = {
    "f32": np.float32,
    "i32": np.int32,
    "bool": np.bool_,
    "f64": np.float64,
    "i64": np.int64,
}
VIEWS = frozenset({"reshape", "transpose", "slice", "broadcast"})


@dataclass(eq=False, slots=True, repr=False)
class Tensor:
    """A value. Each write to state gives a new tensor: the next version of `state`."""

    name: str
    shape: Shape
    dtype: DType
    role: Role
    op: Op | None = None  # what computes it; none for parameters and declared tensors
    origin: Origin | None = None
    sources: tuple[str, ...] = ()  # declared: the checkpoint names to try, in order; `{*}` stacks numbered tensors
    initial: Tensor | None = None  # declared with `= e`: that constant, broadcast to `shape`
    state: Tensor | None = None  # a written version: the declared tensor that it is a version of

    @property
    def storage(self) -> Tensor:
        """The declared tensor behind a version of state; any other tensor itself."""
        return self.state or self

    @property
    def rows(self) -> Dim | None:
        """The run-time row count that leads the shape, if one does."""
        return self.shape[0] if self.shape and not isinstance(self.shape[0], int) else None

    @property
    def row_size(self) -> int:
        """The number of elements, not counting a run-time row count."""
        return prod(size for size in self.shape if isinstance(size, int))

    @property
    def type(self) -> str:
        return f"{self.dtype}{shape_text(self.shape)}"

    def __repr__(self) -> str:
        return f"{self.name}: {self.type}"


@dataclass(eq=False, slots=True, repr=False)
class Op:
    """One primitive, applied. `ops.PRIMITIVES[kind]` says what it means."""

    kind: str
    inputs: tuple[Tensor, ...]
    attrs: Mapping[str, Any]
    output: Tensor
    origin: Origin

    @property
    def label(self) -> str:
        return self.attrs.get("fn", self.kind)

    def __repr__(self) -> str:
        operands = [tensor.name for tensor in self.inputs]
        if self.kind == "literal":
            operands.append(np.array2string(literal_value(self), threshold=6, separator=", ").replace("\n", ""))
        hidden = ("fn", "data", "dtype", "shape", "message", "hint")
        operands += [f"{key}={value}" for key, value in self.attrs.items() if key not in hidden and value is not None]
        return f"{self.output!r} = {self.label}({', '.join(operands)})"


class Port(NamedTuple):
    """A parameter or a result of a step."""

    name: str
    shape: Shape
    dtype: DType


class Range(NamedTuple):
    """`size` indices along one axis, from `start`, `step` apart."""

    start: Dim
    step: int
    size: Dim

    def __repr__(self) -> str:
        return f"{self.size} from {self.start}" + (f" by {self.step}" if self.step != 1 else "")


@dataclass(frozen=True, eq=False, repr=False)
class Score:
    """Attention's `score` function, over scalars.

    `params` are the score, the head, the query's position and the key's, then a stand-in for each of the
    attention op's inputs past the sixth.
    """

    params: tuple[Tensor, ...]
    ops: tuple[Op, ...]
    result: Tensor

    def __repr__(self) -> str:
        return f"<{len(self.ops)} ops>"


@dataclass(frozen=True, eq=False, repr=False)
class StepGraph:
    """One step, as ops in the order of their statements."""

    name: str
    params: tuple[Tensor, ...]
    declared: tuple[Tensor, ...]  # the constants and state that the step can see
    ops: tuple[Op, ...]
    outputs: tuple[Tensor, ...]
    context: int
    bindings: Mapping[str, Tensor] = field(default_factory=dict)  # `layer.path.name`: the value bound to that name
    stored_as: Mapping[int, str] = field(default_factory=dict)  # the parameters, then outputs, that are f16 or bf16

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Every tensor, by name. A declared tensor's name is its path."""
        return {t.name: t for t in (*self.params, *self.declared, *(op.output for op in self.ops))}

    @cached_property
    def users(self) -> Mapping[Tensor, list[Op]]:
        """The ops that take each tensor, once for each use."""
        users: dict[Tensor, list[Op]] = defaultdict(list)
        for op in self.ops:
            for tensor in op.inputs:
                users[tensor].append(op)
        return users

    def of_role(self, role: str) -> list[Tensor]:
        if role not in ROLES:
            raise Error(f"there is no role `{role}`", f"the roles are {', '.join(ROLES)}")
        return [tensor for tensor in self.tensors.values() if tensor.role == role]

    def readers(self, name: str) -> list[Op]:
        """The ops that read a tensor, or any version of it if it is state. A partial write reads its tensor."""
        if name not in self.tensors:
            raise Error(f"step `{self.name}` has no tensor `{name}`", suggest(name, self.tensors))
        tensor = self.tensors[name]
        return [op for op in self.ops if any(tensor in (read, read.state) for read in reads(op))]

    def caches(self) -> set[str]:
        """The state from which attention reads keys or values, directly or through slices and views."""
        roots = (root for op in self.ops if op.kind == "attention" for x in op.inputs[1:3] for root in viewed(x))
        return {root.storage.name for root in roots if root.storage.role == "state"}

    def __repr__(self) -> str:
        return f"<StepGraph {self.name}: {len(self.ops)} ops>"

    def __str__(self) -> str:
        lines = [f"step {self.name}({', '.join(map(repr, self.params))})"]
        lines += [f"  {tensor.role} {tensor!r}" for tensor in self.declared]
        lines += [f"  {op!r}  # {op.origin}" for op in self.ops]
        lines.append(f"  return {', '.join(tensor.name for tensor in self.outputs)}")
        return "\n".join(lines)


def fixed_sizes(shape: Shape) -> tuple[int, ...]:
    """A shape without its row count."""
    return tuple(size for size in shape if isinstance(size, int))


def along(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    """A shape or an index, with these in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def shape_text(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"


def literal_value(op: Op) -> np.ndarray:
    return np.frombuffer(op.attrs["data"], NUMPY_TYPES[op.attrs["dtype"]]).reshape(op.attrs["shape"])


def is_whole_write(op: Op) -> bool:
    return op.kind == "write" and op.attrs["index"] == tuple(Range(0, 1, size) for size in op.output.shape)


def reads(op: Op) -> tuple[Tensor, ...]:
    """The inputs whose contents matter to an op."""
    return op.inputs[1:] if is_whole_write(op) else op.inputs


def viewed(tensor: Tensor) -> set[Tensor]:
    """The tensors whose elements `tensor` shows, through views, concatenation and indexing."""
    roots, seen, pending = set(), {tensor}, [tensor]
    while pending:
        current = pending.pop()
        op = current.op
        if op is None or (op.kind not in VIEWS and op.kind not in ("concat", "gather")):
            roots.add(current)
            continue
        fresh = set(op.inputs if op.kind == "concat" else op.inputs[:1]) - seen
        seen |= fresh
        pending += fresh
    return roots
