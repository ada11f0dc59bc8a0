"""Lowers a whole step, and calls one."""

from __future__ import annotations

from collections.abc import Sequence, Set
from typing import Any, NamedTuple

import torch

from lanec.base.errors import Error
from lanec.base.units import counted
from lanec.ir.affine import INT_MAX, leaves
from lanec.ir.batching.graph import BatchedGraph, Region
from lanec.ir.graph import Tensor

from . import functions as f
from .code import Block, Slot, Value, run
from .elementwise import to_float
from .lowering import Lowering
from .naming import Naming
from .nesting import pruned
from .rules import lower_op
from .scans import lower_region
from .standard import Standard


class Argument(NamedTuple):
    name: str
    shape: tuple[int | str, ...]  # a string names a row count
    dtype: str


class Step(NamedTuple):
    """Its block takes `like`, the length, the row counts, the arguments and the state that it is `given`."""

    name: str
    arguments: tuple[Argument, ...]
    counts: tuple[str, ...]
    given: tuple[str, ...]
    written: tuple[str, ...]  # the state that follows its results
    context: int | None  # of the batched step
    block: Block

    @property
    def sizes(self) -> tuple[Slot, ...]:
        return self.block.params[: 2 + len(self.counts)]

    def __call__(self, module: Any, like: Value, args: Sequence[Any], state: dict[str, Value]) -> list[Value]:
        """The results for each sequence, and in the batched step for each position. `state` gets what is written."""
        if len(args) != len(self.arguments):
            names = ", ".join(x.name for x in self.arguments)
            raise Error(f"`{self.name}` takes ({names}), but got {counted(len(args), 'argument')}")
        counts: dict[str, int] = {}
        values = [self._checked(like, x, arg, counts) for x, arg in zip(self.arguments, args, strict=True)]
        batch, length = _batch([*values, *state.values()]), 1
        if self.context is not None:
            length = values[0].shape[1]
            if length > self.context:
                hint = "pass fewer, or make the module with a larger `context`"
                raise Error(f"{length} tokens do not fit the context of {self.context}", hint)
        sizes, given = [counts[name] for name in self.counts], [state.get(name) for name in self.given]
        results = run(module, self.block, like, length, *sizes, *values, *given)
        results = [x if x.shape[:2] == (batch, length) else x.expand(batch, length, *x.shape[2:]) for x in results]
        own = len(results) - len(self.written)
        state.update(zip(self.written, results[own:], strict=True))
        return [x if self.context else x[:, 0] for x in results[:own]]

    def _checked(self, like: Value, param: Argument, arg: Any, counts: dict[str, int]) -> Value:
        """[B, T, ...]"""
        shape = ("T",) if self.context else param.shape
        what, wanted = f"`{param.name}` of `{self.name}`", f"[{', '.join(['batch', *map(str, shape)])}]"
        if not isinstance(arg, torch.Tensor):
            raise Error(f"{what} must be a torch tensor {wanted}, not {type(arg).__name__}", "use `torch.tensor`")
        if arg.is_floating_point() and param.dtype != "f32":
            raise Error(f"{what} must hold integers, not {arg.dtype}", "convert it with `.long()`")
        sizes = [
            size if isinstance(size, int) else counts.setdefault(size, own)
            for size, own in zip(shape, arg.shape[1:], strict=False)
        ]
        empty = shape and isinstance(shape[0], str) and 0 in sizes[:1]
        if arg.dim() != 1 + len(shape) or list(arg.shape[1:]) != sizes or empty or not arg.shape[0]:
            hint = "the first axis is the batch, which `x[None]` adds; it and a row count are at least 1"
            raise Error(f"{what} must be {wanted}, but is {list(arg.shape)}", hint)
        if param.dtype == "f32":
            arg = to_float(arg, like)
        elif param.dtype == "i32":  # an id that wrapped could pass its check
            arg = (arg.clamp(-INT_MAX - 1, INT_MAX) if arg.dtype == torch.int64 else arg).int()
        else:
            arg = arg.long()
        return arg if self.context else arg[:, None]


def _batch(values: Sequence[Value]) -> int:
    batch = 1
    for x in values:
        if x.shape[0] != 1 and batch not in (1, x.shape[0]):
            raise Error(f"the arguments have batches of {batch} and of {x.shape[0]}", "give each the same first size")
        batch = batch if x.shape[0] == 1 else x.shape[0]
    return batch


def lower_step(graph: BatchedGraph, naming: Naming, standard: Standard, given: Set[Tensor]) -> Step:
    """`given` is the state that a step before it can write."""
    code = Lowering(graph, naming, standard, lower_op)
    step = code.graph.step
    params = step.params[:1] if code.is_batched else step.params
    counts = {str(leaf.name): code.new_slot() for x in params for size in x.shape for leaf in leaves(size)}  # type: ignore[union-attr]
    code.counts |= counts
    slots = [code.new_slot() for _ in params]
    code.given = {x: code.new_slot() for x in step.declared if x in given}
    for x, slot in zip(params, slots, strict=True):
        code.bind(x, slot)
    if code.is_batched:
        code.bind(step.params[1], code.emit(f.positions, code.like, code.length))
    for node in code.graph.nodes:
        if isinstance(node, Region):
            lower_region(code, node)
        else:
            code.lower(node)
    written = {} if code.is_batched else code.written
    results = (*map(code.rows, step.outputs), *written.values())
    all_params = (code.like, code.length, *counts.values(), *slots, *code.given.values())
    return Step(
        step.name,
        tuple(Argument(x.name, tuple(n if isinstance(n, int) else str(n) for n in x.shape), x.dtype) for x in params),
        tuple(counts),
        tuple(x.name for x in code.given),
        tuple(x.name for x in written),
        step.context if code.is_batched else None,
        pruned(Block(all_params, tuple(code.instructions), results)),
    )
