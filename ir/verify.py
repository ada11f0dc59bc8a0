"""What must hold of a `StepGraph` after every pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lanec.base.errors import Error

from .builder import role_of
from .graph import Op, StepGraph, Tensor, shape_text


def graph_faults(graph: StepGraph) -> Iterator[str]:
    defined = {*graph.params, *graph.declared}
    names = {x.name for x in defined}
    latest: dict[Tensor, Tensor] = {}  # the version of each state tensor
    for op in graph.ops:
        yield from (f"`{op!r}` {fault}" for fault in _op_faults(op, defined))
        output = op.output
        if output.name in names:
            yield f"`{output.name}` names two tensors"
        names.add(output.name)
        if op.writes:
            target = op.inputs[0]
            if target.storage.role != "state" or output.state is not target.storage:
                yield f"`{op!r}` does not give a version of the state that it writes"
            elif latest.get(target.storage, target.storage) is not target:
                yield f"`{op!r}` writes a version of `{target.storage.name}` that was already overwritten"
            latest[target.storage] = output
        elif output.state:
            yield f"`{op!r}` gives a version of state, but writes none"
    yield from (f"the result `{x.name}` is never defined" for x in _undefined(graph.outputs, defined))


def _op_faults(op: Op, defined: set[Tensor]) -> list[str]:
    """Adds the op's output to `defined`."""
    output = op.output
    faults = [f"uses `{x.name}` before it is defined" for x in _undefined(op.inputs, defined)]
    if output.op is not op:
        faults.append("is not the op that its output names")
    try:
        shape, dtype = op.rule()
        if (shape, dtype) != (output.shape, output.dtype):
            faults.append(f"should give {dtype}{shape_text(shape)}")
    except Error as error:
        faults.append(f"breaks its rule: {error}")
    if (role := role_of(op, output.shape)) != output.role:
        faults.append(f"has the role {output.role}, and should have {role}")
    if op.inner:  # a body sees only its own parameters
        inside = {x for nested in op.inner for x in nested.inputs if x.role == "parameter"}
        faults += [f"holds `{nested!r}`, which {fault}" for nested in op.inner for fault in _op_faults(nested, inside)]
    defined.add(output)
    return faults


def _undefined(tensors: Sequence[Tensor], defined: set[Tensor]) -> list[Tensor]:
    return [x for x in tensors if x not in defined and not x.folded]
