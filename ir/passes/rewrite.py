"""The one linear sweep that every graph pass makes."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import replace

from ..builder import Builder, moved
from ..graph import Op, StepGraph, Tensor
from ..ops import Copy, Map, View
from .dead import drop_unread

Rule = Callable[[Builder, Op, Op], Tensor | None]


def rewrite(graph: StepGraph, rule: Rule) -> StepGraph:
    """Offers `rule` each op twice: on its inputs as rewritten so far, and as it stands in `graph`.

    The rule gives the op's new value, or none to keep it.
    Ops that lose their last reader to the rule are dropped, so use counts stay true for the next pass.
    """
    builder = builder_after(graph)
    new: dict[Tensor, Tensor] = {}
    replaced = new.keys()
    for old in graph.ops:
        op = old if replaced.isdisjoint(old.inputs) else moved(old, tuple(map(new.get, old.inputs, old.inputs)))
        builder.origin = op.origin
        result = rule(builder, op, old) or builder.keep(op)
        if result is not old.output:
            new[old.output] = result
    if not new and len(builder.ops) == len(graph.ops):
        return graph
    read = set(graph.outputs).union(*[op.inputs for op in graph.ops])
    never_read = {new.get(op.output, op.output) for op in graph.ops if op.output not in read}
    rewritten = replace(
        graph,
        ops=tuple(builder.ops),
        outputs=tuple(new.get(x, x) for x in graph.outputs),
        bindings={name: new.get(x, x) for name, x in graph.bindings.items()},
    )
    return drop_unread(rewritten, lambda op: op.output not in never_read)


def builder_after(graph: StepGraph) -> Builder:
    """A builder whose names are new to `graph`."""
    numbers = filter(str.isdigit, [op.output.name[1:] for op in graph.ops])
    return Builder(first=1 + max(map(int, numbers), default=-1))


def with_outputs_copied(graph: StepGraph, chosen: Container[Tensor]) -> StepGraph:
    builder, outputs = builder_after(graph), []
    for x in graph.outputs:
        builder.origin = x.origin or builder.origin
        outputs.append(builder.add(Copy(x)) if x in chosen else x)
    return replace(graph, ops=(*graph.ops, *builder.ops), outputs=tuple(outputs))


def args_of(x: Tensor, fn: str) -> tuple[Tensor, ...]:
    """The arguments of the elementwise function `fn`, if that is what makes `x`."""
    return x.op.args if isinstance(x.op, Map) and x.op.fn == fn else ()


def under_views(x: Tensor) -> Tensor:
    while isinstance(x.op, View):
        x = x.op.x
    return x


def is_stored(x: Tensor) -> bool:
    """Whether `x` shows a tensor of the checkpoint, unchanged."""
    base = under_views(x)
    while base.initial is not None and base.role == "constant":
        base = under_views(base.initial)
    return base.role == "constant" and bool(base.sources)


def with_rank(builder: Builder, x: Tensor, rank: int) -> Tensor:
    return builder.reshape(x, (1,) * (rank - len(x.shape)) + x.shape)
