"""Whether a plan may write a result over one of its arguments."""

from __future__ import annotations

from collections.abc import Sequence

from lanec.ir.kernels.code import Code, StagesCode
from lanec.ir.kernels.expr import loads
from lanec.ir.plan import StepPlan


def safe_in_place(plan: StepPlan, codes: Sequence[Code]) -> set[tuple[int, int]]:
    """The pairs of an argument and a result that may alias, by their places among both.

    The proof is the simplest one: the last wave is one kernel of stages, and all its reads of the argument are of the
    very element that the same iteration of the same loop then writes.
    """
    if not plan.waves or len(plan.waves[-1]) > 1 or not isinstance(code := codes[plan.waves[-1][0].code], StagesCode):
        return set()
    args, block = plan.waves[-1][0].args, code.block
    ports = {slot: args[x.number] for slot, x in enumerate(block.buffers) if x.space in ("argument", "result")}
    pairs = set()
    for writer in (nest for nest in block.nests if nest.out.slot in ports and not nest.fn):
        if sum(nest.out.slot == writer.out.slot for nest in block.nests) > 1:
            continue
        for argument in range(len(plan.signature.params)):
            reads = [(nest, load) for nest in block.nests for load in loads(nest) if ports.get(load.slot) == argument]
            if all(nest is writer and load.at == writer.out.at for nest, load in reads):
                pairs.add((argument, ports[writer.out.slot]))
    return pairs
