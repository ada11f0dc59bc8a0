"""The batched graph: a step, as it runs on many rows at once."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass
from typing import ClassVar

from ..graph import Op, StepGraph, Tensor
from .positions import BATCHED_STEP
from .state import StateUses


@dataclass(frozen=True, eq=False)
class Region:
    """Ops that take each sequence's rows in order. Later nodes see their values for every row."""

    kind: ClassVar[str]
    carried: tuple[Tensor, ...]  # the state that it writes. Outside, ops read only the finished rows of a cache.
    body: tuple[Op, ...]


class Scan(Region):
    """Its body has no matmul with weights and no attention, so one kernel can loop over the rows."""

    kind = "scan"


class TimeLoop(Region):
    """The last resort: its body's kernels are launched again for each time step."""

    kind = "loop"


Node = Op | Region


@dataclass(frozen=True, eq=False, repr=False)
class BatchedGraph:
    """A row is one call of the step. Each node runs on all rows before the next starts; shapes are those of one row.

    All versions of a state tensor are the same memory. So an append-only cache holds every row's `Append` by the time
    that it is read, and a `Bounded` view hides the later ones.
    """

    step: StepGraph  # the same ops, in an order for a single row
    state: StateUses
    nodes: tuple[Node, ...]
    inlined: Set[Tensor]  # the values that are not stored, but computed where they are read
    streamed: Set[Tensor] = frozenset()  # those of them that are computed a tile at a time, not element by element
    chosen: Set[Tensor] = frozenset()  # the gathers and slices that read streamed values, and are stored

    def __str__(self) -> str:
        step, body = self.step, list[str]()
        for node in self.nodes:
            lines = [line for op in ops_of(node) for line in self._lines(op)]
            if isinstance(node, Region):
                title = f"{node.kind} over rows, carrying ({', '.join(x.name for x in node.carried)})"
                lines = [f"{title} {{", *(f"  {line}" for line in lines), "}"]
            body += lines
        state = (f"state {x!r}  # {self.state[x]}" for x in step.declared if x.role == "state")
        result = f"return {', '.join(x.name for x in step.outputs)}".rstrip()
        title = f"step {step.name}({', '.join(map(repr, step.params))}) for each row"
        return "\n  ".join([title, *state, *body, result])

    def _lines(self, op: Op) -> list[str]:
        first, *nested = op.lines()
        how = ", streamed" if op.output in self.streamed else ", inlined" * (op.output in self.inlined)
        return [first + how, *nested]


def row_by_row(step: StepGraph, state: StateUses) -> BatchedGraph:
    """The plainest batched graph: all of `decode` in one loop. Any other step has one row for each sequence."""
    carried = tuple(x for x, use in state.items() if use.kind != "unchanged")
    nodes = (TimeLoop(carried, step.ops),) if step.name == BATCHED_STEP else step.ops
    return BatchedGraph(step, state, nodes, inlined=frozenset())


def ops_of(node: Node) -> tuple[Op, ...]:
    return node.body if isinstance(node, Region) else (node,)
