"""Rearrangements of loops that a C compiler cannot be relied on to make."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import permutations

from lanec.ir.affine import Dim, bounds, nominal, of
from lanec.ir.kernels.code import Block
from lanec.ir.kernels.expr import (
    PART,
    Apply,
    Choose,
    Expr,
    Load,
    Nest,
    Position,
    Substitution,
    coefficient,
    indices,
    loads,
    loop_over,
    symbols,
    walk,
)

LANES = 16  # partial results of a reduction; fixed, so that the order of a sum depends on its length alone
MOST_TOTALS = 64  # that stay in registers
MOST_TAPS = 128  # terms of a reduction whose strided inputs all stay in the first cache
LONGEST_FETCH = 512  # elements; the hardware fetches longer runs by itself
LARGE_RESULT = 4 << 20  # elements, which are more than the last cache would keep


def holds_totals(nest: Nest) -> bool:
    """Whether a nest is a long reduction with few enough outputs side by side to keep their totals in registers."""
    if nest.fn not in ("sum", "max", "min") or not nest.across or not nest.inner:
        return False
    return nominal(nest.inner.extent) >= LANES and nest.loops[-1].extent in range(LANES, MOST_TOTALS + 1, LANES)


def in_register_tiles(nest: Nest) -> Nest:
    """Cuts a wide, short reduction, such as a depthwise convolution, into pieces whose totals stay in registers."""
    if not nest.across or not nest.inner or nest.inner.extent not in range(LANES, MOST_TAPS + 1):
        return nest
    *outer, last = nest.loops
    if not isinstance(last.extent, int) or last.extent <= MOST_TOTALS or last.extent % LANES:
        return nest
    width = next(width for width in range(MOST_TOTALS, 0, -LANES) if last.extent % width == 0)
    tile, lane = loop_over(f"{last.symbol.name}t", last.extent // width), loop_over(last.symbol.name, width)
    return Substitution({last.symbol.name: of(tile.symbol) * width + of(lane.symbol)}).nest(nest, [*outer, tile, lane])


def with_long_runs(nest: Nest) -> Nest:
    """Joins a last loop that is too short for a vector with the one around it, where all their indices run on."""
    if len(nest.loops) < 2 or any(loop.serial for loop in nest.loops):
        return nest
    *rest, outer, last = nest.loops
    if not isinstance(last.extent, int) or not isinstance(outer.extent, int) or last.extent >= LANES // 2:
        return nest
    for index in (index for root in (nest.value, nest.out) for expr in walk(root) for index in indices(expr)):
        step = coefficient(index, last.symbol.name)
        if step is None or coefficient(index, outer.symbol.name) != step * last.extent:
            return nest
    joined = loop_over(last.symbol.name, outer.extent * last.extent)
    return Substitution({outer.symbol.name: 0, last.symbol.name: of(joined.symbol)}).nest(nest, [*rest, joined])


def update_within(update: Nest, reduction: Nest) -> Nest | None:
    """`update` over the loops of the next nest, if that reduces each element just as it is stored."""
    if update.fn or update.out.dtype != "f32" or not reduction.inner or not holds_totals(reduction):
        return None
    loops = (*reduction.loops, reduction.inner)
    reduced = {load for load in loads(reduction) if load.slot == update.out.slot}
    in_place = all(load == update.out for load in loads(update) if load.slot == update.out.slot)
    if not in_place or len(update.loops) != len(loops) or len(loops) > 4 or any(loop.serial for loop in update.loops):
        return None
    for order in permutations(update.loops):
        if all(ours.extent == theirs.extent for ours, theirs in zip(order, loops, strict=True)):
            names = {ours.symbol.name: of(theirs.symbol) for ours, theirs in zip(order, loops, strict=True)}
            if reduced == {(renamed := Substitution(names).nest(update, loops)).out}:
                return renamed
    return None


def invariants(expr: Expr, name: str) -> Iterator[Expr]:
    """The largest parts of `expr` that are always evaluated, and do not change along a loop."""
    if isinstance(expr, Load | Apply) and name not in symbols(expr):
        yield expr
    elif isinstance(expr, Apply):
        for arg in expr.args:
            yield from invariants(arg, name)


def steady_test(nest: Nest) -> Dim | None:
    """The test of a choice that comes out the same in all of a nest's iterations."""
    own = {loop.symbol.name for loop in (*nest.loops, *nest.fills, *filter(None, [nest.inner]))}
    return next((test for test in tests_in(nest.value) if own.isdisjoint(symbols(Position(test)))), None)


def tests_in(expr: Expr) -> Iterator[Dim]:
    if isinstance(expr, Choose):
        yield expr.test
    for arg in expr.args if isinstance(expr, Apply) else ():
        yield from tests_in(arg)


def decided(expr: Expr, test: Dim, below: bool) -> Expr:
    """`expr`, once it is known which way a test goes."""
    if isinstance(expr, Choose) and expr.test == test:
        return decided(expr.below if below else expr.above, test, below)
    if isinstance(expr, Apply):
        return expr._replace(args=tuple(decided(arg, test, below) for arg in expr.args))
    return expr


def bypasses_cache(nest: Nest, block: Block) -> bool:
    """Whether a nest fills long runs of a large result, whose old contents then need not be read from memory."""
    buffer = block.buffers[nest.out.slot]
    if buffer.space != "result" or buffer.stride < LARGE_RESULT or not nest.loops or nest.loops[-1].serial:
        return False
    read = any(load.slot == nest.out.slot for other in block.nests for load in loads(other))
    last = nest.loops[-1]
    return not read and coefficient(nest.out.at[1], last.symbol.name) == 1 and nominal(last.extent) >= 16 * LANES


def next_inputs(nest: Nest, block: Block) -> list[Load]:
    """What the next task's other nests will read of large arguments, as loads that keep step with this nest's loops."""
    last, found = nest.loops[-1], list[Load]()
    own = {PART, *(loop.symbol.name for loop in nest.loops)}
    for other in block.nests:
        loop = other.inner or (other.loops[-1] if other.loops else None)
        if other is nest or loop is None or loop.extent != last.extent:
            continue
        for load in loads(Substitution({loop.symbol.name: of(last.symbol)}).nest(other, other.loops)):
            buffer = block.buffers[load.slot]
            if buffer.space == "argument" and buffer.stride >= LARGE_RESULT and symbols(load) <= own:
                row, index = load.at
                if coefficient(index, last.symbol.name) == 1 and (step := coefficient(index, PART)):
                    found.append(load._replace(at=(row, index + step)))
    return list(dict.fromkeys(found))


def row_extents(block: Block) -> dict[Load, int]:
    """The short runs of a row's activations that a block touches: the first element of each, and its length."""
    found: dict[Load, int] = {}
    for nest in block.nests:
        loops = (*nest.loops, *nest.fills, *filter(None, [nest.inner]))
        at_start = Substitution({loop.symbol.name: 0 for loop in loops})
        for access in (nest.out, *loads(nest)):
            if block.buffers[access.slot].space != "activation" or len(list(walk(access))) > 1:
                continue
            row, index = access.at
            first = access._replace(at=(row, at_start.index(index)))
            low, high = bounds(index - first.at[1])
            if symbols(first) <= {PART} and low == 0 and high < LONGEST_FETCH:
                found[first] = max(found.get(first, 0), int(high) + 1)
    return found
