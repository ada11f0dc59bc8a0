"""Tensors, ops and the `StepGraph`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import FrozenInstanceError, dataclass, field
from functools import cached_property
from inspect import get_annotations
from math import prod
from typing import ClassVar, Literal, NamedTuple, Self, TypeAlias, dataclass_transform

import numpy as np

from lanec.base.errors import Error, Origin, suggest

from .affine import Dim

DType: TypeAlias = Literal["f32", "i32", "bool", "f64", "i64"]  # only traces of NumPy code have f64
Role: TypeAlias = Literal["parameter", "state", "constant", "activation"]
Shape: TypeAlias = tuple[Dim, ...]
Type: TypeAlias = tuple[Shape, DType]
Array: TypeAlias = np.ndarray
Counts: TypeAlias = Mapping[str, int]  # the values of a call's row counts, by name

ROLES = ("parameter", "state", "constant", "activation")
NUMPY_TYPES: dict[str, type] = {
    "f32": np.float32,
    "i32": np.int32,
    "bool": np.bool_,
    "f64": np.float64,
    "i64": np.int64,
}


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
    init: Tensor | None = None  # declared with `init e`: the constant, with its draws, from which training starts
    state: Tensor | None = None  # a written version: the declared tensor that it is a version of
    part: Literal["levels", "scales"] | None = None  # declared: which half of a quantised KV cache it is

    @property
    def storage(self) -> Tensor:
        """The declared tensor behind a version of state; any other tensor itself."""
        return self.state or self

    @property
    def folded(self) -> bool:
        """Whether it is a constant that binding computes from `initial`."""
        return self.role == "constant" and self.initial is not None and self.op is None

    @property
    def rows(self) -> Dim | None:
        """The run-time row count that leads the shape, if one does."""
        return self.shape[0] if self.shape and not isinstance(self.shape[0], int) else None

    @property
    def row_size(self) -> int:
        """The number of elements, not counting a run-time row count."""
        size = prod(self.shape)
        return size if isinstance(size, int) else prod(fixed_sizes(self.shape))

    @property
    def type(self) -> str:
        return f"{self.dtype}{shape_text(self.shape)}"

    def __repr__(self) -> str:
        return f"{self.name}: {self.type}"


@dataclass_transform(eq_default=False, frozen_default=True)
class Op:
    """One primitive, applied. Each primitive is a subclass, and is built and matched as a frozen dataclass is.

    A subclass's first fields are its operands: each is a `Tensor`, but the last may be a `tuple[Tensor, ...]`. The
    fields after them are its attributes. It defines `meaning`, and overrides `rule` and the traits that differ.
    """

    kind: ClassVar[str]
    effect: ClassVar[bool] = False  # whether it runs even if nothing reads its output
    foldable: ClassVar[bool] = True  # whether constant operands give a constant
    writes: ClassVar[bool] = False  # whether it changes its first operand in place, and gives that state's next version
    meaning: Callable[..., Array]  # takes the row counts, then an array for each of `inputs`

    inputs: tuple[Tensor, ...]  # the operands, in order
    output: Tensor  # this and `origin` are there once `define` has been called, as a `Builder` does
    origin: Origin

    _fields: ClassVar[tuple[str, ...]] = ()
    _single: ClassVar[tuple[str, ...]] = ()  # the names of the operands that are one tensor
    _variadic: ClassVar[str] = ""
    _attributes: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        """`dataclass` itself would add half a millisecond for each primitive to every start."""
        for name, annotation in get_annotations(cls, eval_str=True).items():
            cls._fields += (name,)
            if annotation not in (Tensor, tuple[Tensor, ...]):
                cls._attributes += (name,)
            elif cls._variadic or cls._attributes:
                raise TypeError(f"the operand `{cls.__name__}.{name}` follows an attribute or a tuple of operands")
            elif annotation is Tensor:
                cls._single += (name,)
            else:
                cls._variadic = name
        cls.__match_args__ = cls._fields  # type: ignore[attr-defined,misc]

    def __init__(self, *values: object, **named: object) -> None:
        own = vars(self)
        own.update(zip(self._fields, values, strict=not named), **named)
        own["inputs"] = tuple([own[name] for name in self._single]) + own.get(self._variadic, ())

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(f"cannot assign to `{name}`: build another op")

    def rule(self) -> Type:
        """The output's shape and type: by default, the first operand's. Raises `Error` if the operands do not fit."""
        return self.inputs[0].shape, self.inputs[0].dtype

    def define(self, output: Tensor, origin: Origin) -> Self:
        """Makes this op the one that computes `output`."""
        own = vars(self)
        own["output"], own["origin"], output.op = output, origin, self
        return self

    def with_inputs(self, inputs: Sequence[Tensor]) -> Self:
        """The same primitive and attributes on other operands. It has no output yet."""
        own = vars(self).copy()  # quicker than `__init__`, and each pass makes most ops anew
        own.pop("output", None)
        own["inputs"] = inputs = tuple(inputs)
        for at, name in enumerate(self._single):
            own[name] = inputs[at]
        if self._variadic:
            own[self._variadic] = inputs[len(self._single) :]
        new = object.__new__(type(self))
        object.__setattr__(new, "__dict__", own)
        return new

    def apply(self, inputs: Sequence[Array], counts: Counts) -> Array:
        """The output's value."""
        try:
            with np.errstate(all="ignore"):
                return np.asarray(self.meaning(counts, *inputs)).astype(NUMPY_TYPES[self.output.dtype], copy=False)
        except Error as error:
            raise error.at(self.origin) from None

    @property
    def attrs(self) -> Mapping[str, object]:
        """The attributes by name, for code that prints, hashes or compares any op."""
        own = vars(self)
        return {name: own[name] for name in self._attributes}

    @property
    def label(self) -> str:
        return self.kind

    @property
    def reads(self) -> tuple[Tensor, ...]:
        """The operands whose contents matter."""
        return self.inputs

    @property
    def shown(self) -> tuple[Tensor, ...]:
        """The operands whose elements the output shows unchanged."""
        return ()

    @property
    def attended(self) -> tuple[Tensor, ...]:
        """The operands that are read as keys or values."""
        return ()

    @property
    def inner(self) -> tuple[Op, ...]:
        """The ops of a nested body."""
        return ()

    def attribute_texts(self) -> list[str]:
        hidden = ("fn", "shape", "message", "hint")
        return [f"{key}={value}" for key, value in self.attrs.items() if key not in hidden and value is not None]

    def lines(self) -> list[str]:
        """The op as text, with its line of the program, and any nested ops below it."""
        return [f"{self!r}  # {self.origin}", *(f"  {line}" for op in self.inner for line in op.lines())]

    def __repr__(self) -> str:
        call = f"{self.label}({', '.join([*(x.name for x in self.inputs), *self.attribute_texts()])})"
        return f"{self.output!r} = {call}" if hasattr(self, "output") else call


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
    tensors that the attention op has `captured`.
    """

    params: tuple[Tensor, ...]
    ops: tuple[Op, ...]
    result: Tensor

    def __repr__(self) -> str:
        return f"({', '.join(x.name for x in self.params)}) -> {self.result.name}"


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

    def all_ops(self) -> list[Op]:
        """The ops, each after those nested in it."""
        return [nested for op in self.ops for nested in (*op.inner, op)]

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
        return [op for op in self.ops if any(tensor in (read, read.state) for read in op.reads)]

    def caches(self) -> set[str]:
        """The KV caches: state from which attention reads keys or values, directly or through slices and views."""
        roots = (root for op in self.ops for x in op.attended for root in viewed(x))
        return {root.storage.name for root in roots if root.storage.role == "state"}

    def __repr__(self) -> str:
        return f"<StepGraph {self.name}: {len(self.ops)} ops>"

    def __str__(self) -> str:
        lines = [f"step {self.name}({', '.join(map(repr, self.params))})"]
        leaves = dict.fromkeys([*self.declared, *(x for op in self.ops for x in op.inputs if x.folded)])
        lines += [f"  {tensor.role} {tensor!r}" for tensor in leaves]
        lines += [f"  {line}" for op in self.ops for line in op.lines()]
        lines.append(f"  return {', '.join(tensor.name for tensor in self.outputs)}".rstrip())
        return "\n".join(lines)


def fixed_sizes(shape: Shape) -> tuple[int, ...]:
    """A shape without its row count."""
    return tuple([size for size in shape if isinstance(size, int)])


def along(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    """A shape or an index, with these in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def shape_text(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"


def reachable(starts: Iterable[Tensor], behind: Callable[[Tensor], Iterable[Tensor]]) -> Iterator[Tensor]:
    """Each of `starts`, and all that lies behind it, once. The search is depth first, from the last."""
    pending, seen = list(starts), set()
    while pending:
        if (x := pending.pop()) not in seen:
            seen.add(x)
            yield x
            pending += behind(x)


def viewed(tensor: Tensor) -> set[Tensor]:
    """The tensors whose elements `tensor` shows, through views, concatenation and indexing."""
    return {x for x in reachable([tensor], lambda x: x.op.shown if x.op else ()) if not (x.op and x.op.shown)}
