"""A step at the grain of its statements, with repeated layers merged: what a drawing shows."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from lanec.base.errors import Origin
from lanec.ir.constants import stored_behind
from lanec.ir.graph import Op, StepGraph, Tensor
from lanec.ir.ops import View

from .repeats import NUMBER, grouped, merged_path, pattern


class Use(NamedTuple):
    """A statement's use of a tensor that no statement computes."""

    tensor: Tensor
    kind: str  # "parameter", "constant", "state" or "cache"
    written: bool


@dataclass(eq=False)
class Statement:
    origin: Origin
    labels: list[str]  # of its ops, without views
    result: Tensor
    uses: list[Use]
    inputs: list[Statement]
    paths: list[str] = field(default_factory=list)  # of the layers that it stands for
    returned: bool = False

    @property
    def layer(self) -> str:
        """The path of the statement's layers, as far as the last part that differs among them."""
        parts = merged_path(self.paths).replace("..", "…").split(".")
        return ".".join(parts[: max((i + 1 for i, part in enumerate(parts) if "{" in part), default=0)])

    @property
    def key(self) -> Hashable:
        origin = self.origin
        uses = tuple((pattern(use.tensor.name), use.tensor.shape) for use in self.uses)
        return (
            origin.span.file,
            origin.span.line,
            origin.calls,
            pattern(origin.path),
            tuple(self.labels),
            self.result.type,
            uses,
        )


def merged_statements(graph: StepGraph) -> list[Statement]:
    """One statement for all like it. An input that does not come earlier in the list is from the previous iteration."""
    statements = _statements(graph)
    groups = grouped(statements, lambda statement: statement.key)
    first = {statement: group[0] for group in groups for statement in group}
    for group in groups:
        group[0].paths = [statement.origin.path for statement in group]
        group[0].inputs = list(dict.fromkeys(first[x] for statement in group for x in statement.inputs))
        group[0].returned = any(statement.returned for statement in group)
    return _in_order(statements, first)


def _in_order(statements: list[Statement], first: dict[Statement, Statement]) -> list[Statement]:
    """A branch that only later layers take stands before the statement at which it joins the others."""
    order: list[Statement] = []
    for _, layer in groupby(statements, lambda statement: NUMBER.split(statement.origin.path)[:2]):
        branch: list[Statement] = []
        for statement in layer:
            if first[statement] is statement:
                branch.append(statement)
            elif branch and first[statement] in order:
                at = order.index(first[statement])
                order[at:at], branch = branch, []
        order += branch
    return order


def _statements(graph: StepGraph) -> list[Statement]:
    caches, names = graph.caches(), {x: name for name, x in graph.bindings.items()}
    made_by: dict[Tensor, Statement] = {}
    shown: dict[Tensor, Tensor] = {}  # a view of something that no statement computes
    statements = []

    def uses_of(x: Tensor, written: bool) -> Iterator[Use]:
        if x.storage.role == "state":
            yield Use(x.storage, "cache" if x.storage.name in caches else "state", written)
        elif x.op is None:
            yield Use(x, x.role, False)
        elif x.role == "constant":
            named = [Tensor(names[x], x.shape, x.dtype, "constant")] if x in names else []
            yield from (Use(y, "constant", False) for y in list(stored_behind([x])) or named)

    computed = (op for op in graph.ops if op.output.role != "constant" and not _is_check(op))
    for _, run in groupby(
        computed, lambda op: (op.origin.span.file, op.origin.span.line, op.origin.calls, op.origin.path)
    ):
        ops = list(run)
        work = [op for op in ops if not isinstance(op, View)]
        if not work:
            for op in ops:
                source = op.inputs[0]
                if source in made_by:
                    made_by[op.output] = made_by[source]
                else:
                    shown[op.output] = shown.get(source, source)
            continue
        read = [shown.get(x, x) for op in ops for x in op.inputs]
        written = {op.output.storage for op in ops if op.writes}
        uses = {use.tensor.name: use for x in read for use in uses_of(x, x.storage in written)}
        inputs = list(dict.fromkeys(made_by[x] for x in read if x in made_by))
        labels = list(dict.fromkeys(op.label for op in work))
        statements.append(Statement(work[0].origin, labels, ops[-1].output, list(uses.values()), inputs))
        made_by |= dict.fromkeys((op.output for op in ops), statements[-1])
    for x in graph.outputs:
        if x in made_by:
            made_by[x].returned = True
    return statements


def _is_check(op: Op) -> bool:
    return op.effect and not op.writes
