"""Run-time branches: which ops a call needs only if it takes one.

A graph has no control flow. A branch is a `Branch` flag, and its ops stand among the others: `where(flag, …)` chooses
among the arms' values, and masks each write and check. So a graph means the same whether or not anything is skipped,
and no pass needs to know of branches. A masked write or check has the number of its branch in its origin.
"""

from __future__ import annotations

from .graph import Op, StepGraph, Tensor
from .ops import Branch, Check, Map


class Branches:
    """A step's branches, by number. They form a tree, whose root is 0: the step itself."""

    def __init__(self, graph: StepGraph) -> None:
        self.flags = {op.number: op for op in graph.ops if isinstance(op, Branch)}
        self._needed = self._find_needs(graph) if self.flags else {}

    def needing(self, op: Op) -> int:
        """The innermost branch outside which nothing needs an op to run."""
        return self._needed.get(op, 0)

    def around(self, one: int, other: int) -> int:
        """The innermost branch that holds both. A branch has a higher number than those around it."""
        while one != other:
            if not (one and other):
                return 0
            one, other = self.flags[max(one, other)].parent, min(one, other)
        return one

    def exclusive(self, earlier: int, later: int) -> bool:
        """Whether they lie in the two sides of one condition, so that no call takes both."""
        outer = self.around(earlier, later)
        if outer in (earlier, later):
            return False
        first, second = (self._child_towards(outer, number) for number in (earlier, later))
        return second.otherwise and second.number == first.number + 1

    def _child_towards(self, outer: int, inner: int) -> Branch:
        while self.flags[inner].parent != outer:
            inner = self.flags[inner].parent
        return self.flags[inner]

    def _masked_by(self, effect: Op) -> int:
        masked = effect.writes or isinstance(effect, Check)
        return effect.origin.branch if masked and effect.origin.branch in self.flags else 0

    def _find_needs(self, graph: StepGraph) -> dict[Op, int]:
        wanted: dict[Tensor, int] = dict.fromkeys(graph.outputs, 0)
        needed = {}
        for op in reversed(graph.ops):
            needs = [self._masked_by(x) for x in (op, *op.inner) if x.effect]
            if op.output in wanted and not op.writes:
                needs.append(wanted[op.output])
            own = needs.pop() if needs and not isinstance(op, Branch) else 0
            for other in needs:
                own = self.around(own, other)
            needed[op] = own
            for at, x in enumerate(op.inputs):
                need = own
                if at == 1 and (flag := _mask(op)) and self.around(own, flag.number) != flag.number:
                    need = flag.number
                wanted[x] = self.around(wanted.get(x, need), need)
        return needed


def _mask(op: Op | None) -> Branch | None:
    return op.args[0].op if isinstance(op, Map) and op.fn == "where" and isinstance(op.args[0].op, Branch) else None


def unmasked(check: Check) -> Tensor:
    """What a check tests in the calls that take its branch."""
    mask = check.x.op
    flag = _mask(mask)
    return mask.inputs[1] if mask and flag and flag.number == check.origin.branch else check.x
