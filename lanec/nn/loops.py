"""Makes a region's ops the body of a loop over the positions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache
from itertools import takewhile
from typing import Any

from lanec.ir.batching.graph import Region
from lanec.ir.batching.inlining import size
from lanec.ir.batching.ops import Bounded, Ring
from lanec.ir.graph import Op, Tensor, reachable
from lanec.ir.ops import Map, View

from . import state
from .code import Block
from .lowering import Lowering


def lower_loop(code: Lowering, region: Region, run: Callable[..., Any]) -> None:
    """`run(body, T, n, *values)` is the loop: see `scans.run_rows`."""
    body = (*_recomputed(code, region), *region.body)
    own, rings = {op.output for op in body}, [op for op in body if isinstance(op, Ring)]
    names = zip(*(code.naming.module_of(op.origin.layer) for op in region.body), strict=False)
    outer, code.path = code.path, tuple(same[0] for same in takewhile(lambda same: len(set(same)) == 1, names))
    read = dict.fromkeys(x for op in body for x in op.inputs if x not in own and x.storage not in region.carried)
    values = {x: code.value(x) for x in read}
    inputs, results = [x for x in read if x.role != "constant"], code.results(region)
    starts = [*map(code.value, region.carried), *(code.value(ring.x) for ring in rings)]
    params = [code.new_slot() for _ in (*starts, *inputs)]
    with code.loop_body() as instructions:
        held = dict(zip(rings, params[len(region.carried) :], strict=False))
        for x, slot in (*zip(region.carried, params, strict=False), *zip(inputs, params[len(starts) :], strict=True)):
            code.bind(x, slot)
        for op in body:
            if isinstance(op, Ring):
                before, whole = held[op], len(op.x.shape) - 1
                row = code.emit(operator.mod, code.value(op.pos), op.x.shape[0])
                held[op] = code.emit(state.write, before, code.rows(op.value), (None, *[1] * whole), row, *[0] * whole)
                code.bind(op.output, before if op.lag else held[op])
            else:
                code.lower(op)
        ends = (*(code.written[x] for x in region.carried), *held.values(), *map(code.rows, results))
    block = Block(tuple(params), tuple(instructions), ends)
    slots = code.emit_many(len(ends), run, block, code.length, len(starts), *starts, *(values[x] for x in inputs))
    for x, slot in (*zip(region.carried, slots, strict=False), *zip(results, slots[len(starts) :], strict=True)):
        code.bind(x, slot)
    code.path = outer


def _recomputed(code: Lowering, region: Region) -> list[Op]:
    """The ops before a region that are better run inside it, a row at a time: outer products, and what they lead to."""

    @cache
    def grows(x: Tensor) -> bool:
        op = x.op
        movable = isinstance(op, Map | View) and not isinstance(op, Bounded | Ring) and op not in code.regions
        if not op or not movable or x.role == "constant" or x not in code.graph.inlined:
            return False
        return size(x) > sum(size(y) for y in op.inputs if y.role != "constant") or any(map(grows, op.inputs))

    starts = [x for op in region.body for x in op.inputs if grows(x)]
    moved = set(reachable(starts, lambda x: filter(grows, x.op.inputs if x.op else ())))
    return [op for op in code.graph.step.ops if op.output in moved] if moved else []
