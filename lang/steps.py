"""Runs a step's body, and assembles its graph once the roles are known."""

from __future__ import annotations

from dataclasses import replace

from lanec.base.errors import Error
from lanec.ir import affine
from lanec.ir.builder import MAX_RUNTIME_ELEMENTS, check_shape
from lanec.ir.constants import ingredients
from lanec.ir.drafts import DRAFT_FORM, is_draft
from lanec.ir.graph import Op, StepGraph, Tensor, reachable
from lanec.ir.ops import Gather, View

from . import syntax as s
from .lengths import MASK_INSTEAD
from .scope import UNBOUND, Frame, Function, Scope
from .statements import Runner
from .values import size_of

# The steps that lanes call: how each is written, and its parameters' types and ranks.
KNOWN_STEPS = {
    "decode": ("decode(token, pos)", [("i32", "scalar"), ("i32", "scalar")]),
    "prefill": ("prefill(tokens[T], pos)", [("i32", "rows"), ("i32", "scalar")]),
}


def run_step(runner: Runner, step: Function) -> StepGraph:
    """A draft of the step's graph: its own ops alone, with roles that a later step may yet change."""
    b = runner.emitter
    frame = Frame(Scope(step.above), step)
    params = tuple(_parameter(runner, param, frame) for param in step.node.params)
    runner.place(step.node.span, frame)
    _check_known(step.name, params)
    b.begin_step(params[1] if step.name in KNOWN_STEPS or is_draft(step.name, params) else None)
    outputs = []
    if (returned := runner.run_body(step, frame)) and returned.value is not None:
        runner.place(returned.span, frame)
        values = returned.value if isinstance(returned.value, tuple) else (returned.value,)
        outputs = [b.tensor(value) for value in values]
        if not b.lengths.of.keys().isdisjoint(outputs):
            raise Error("a step cannot return a tensor whose length follows from `pos`", MASK_INSTEAD)
    if is_draft(step.name, params) and [x.type for x in outputs] != ["i32[]"]:
        raise Error("`draft` must return one token's id", "end it with `return argmax(logits)`")
    declared = tuple(runner.storage.seen)
    return StepGraph(step.name, params, declared, tuple(b.ops), tuple(outputs), b.context, runner.bindings)


def _parameter(runner: Runner, param: s.Param, frame: Frame) -> Tensor:
    if count := frame.row_count_name(param):
        frame.scope.bind(count, affine.of(affine.Symbol(count)))
    for size in (param.dims or [])[1:]:
        if isinstance(size, s.Name) and frame.scope.get(size.name) is UNBOUND:
            runner.place(size.span, frame)
            hint = "only the first dimension can be a row count; bind the other sizes above the step"
            raise Error(f"`{size.name}` is not defined", hint)
    shape = tuple(size_of(runner.placed(size, frame), "a parameter's size") for size in param.dims or [])
    dtype = runner.declared_type(param.dtype, "i32", frame)
    runner.place(param.span, frame)
    check_shape(shape, MAX_RUNTIME_ELEMENTS)
    tensor = Tensor(param.name, shape, dtype, "parameter", origin=runner.emitter.origin)
    frame.scope.bind(param.name, tensor)
    return tensor


def _check_known(name: str, params: tuple[Tensor, ...]) -> None:
    if name not in KNOWN_STEPS and not is_draft(name, params):
        return
    form, expected = KNOWN_STEPS.get(name, (DRAFT_FORM, [("i32", "scalar")] * 3))
    found = [(x.dtype, "scalar" if not x.shape else "rows" if x.shape == (x.rows,) else "other") for x in params]
    if found != expected:
        hint = (
            f"write `step {form}`, with a row count that is not bound above" if "[" in form else f"write `step {form}`"
        )
        raise Error(f"`{name}` cannot take ({', '.join(map(repr, params))})", hint)


def assemble(draft: StepGraph, top_level: list[Op], order: dict[Op, int]) -> StepGraph:
    """The step's graph: the ops from outside it that it needs, then its own. `order` numbers all ops."""
    roots = [*draft.outputs, *(x for op in draft.ops for x in op.inputs)]
    roots += [op.output for op in top_level if op.effect] + [x.initial for x in draft.declared if x.initial]
    used = list(reachable(roots, ingredients))
    declared = dict.fromkeys([*draft.declared, *(x for x in used if x.op is None and x.role != "parameter")])
    needed = {x.op for x in used if x.op}.difference(draft.ops)
    ops = (*sorted(needed, key=order.__getitem__), *draft.ops)
    _check_sizes(ops)
    paths = {tensor.name for tensor in declared}
    for param in draft.params:
        if param.name in paths:
            param.name = f"%{param.name}"
    present = {*draft.params, *declared, *(op.output for op in ops)}
    bindings = {name: tensor for name, tensor in draft.bindings.items() if tensor in present}
    return replace(draft, declared=tuple(declared), ops=ops, bindings=bindings)


def _check_sizes(ops: tuple[Op, ...]) -> None:
    """Views and gathers of a constant, such as the chosen experts, are never stored, so they may be as large."""
    unstored = set()
    for op in ops:
        of_constant = isinstance(op, View | Gather) and (op.x.role == "constant" or op.x in unstored)
        if op.output.role == "constant" or of_constant:
            unstored.add(op.output)
        else:
            check_shape(op.output.shape, MAX_RUNTIME_ELEMENTS, op.origin)
