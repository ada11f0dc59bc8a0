"""Finds the columns of a scan: pieces of its state that never meet, so that each can stay in a few threads' registers.

A column is one iteration of some loops that every nest has, such as a convolution's channel, or an index of the axis
that a matrix of state keeps. A long column is cut among neighbouring lanes of a warp, which meet only in reductions.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations, permutations, product
from math import gcd
from typing import NamedTuple

from lanec.ir.affine import Affine, Dim, Symbol, evaluate, leaves, nominal, of
from lanec.ir.kernels.code import Block, StagesCode
from lanec.ir.kernels.expr import PART, Apply, Expr, Load, Loop, Nest, Substitution, loads, loop_over, walk

from ..expressions import HALVES
from ..printing import is_fixed, iterations_of
from .blocks import WARP

LANE, COLUMN, CELL = (
    "#lane",
    "#column",
    "#cell",
)  # loops over lanes, over columns, and within a column
MOST_LOOPS = 4  # in a nest; the search tries their permutations
MOST_UNROLLED = 1024  # iterations of all nests, for one thread and row
FEW_CELLS, MANY_CELLS = 4, 16  # of a column, in one lane
COALESCED_LANES = 8  # with more, a warp has under 16 bytes of each row of a strip
LONGEST_MEMORY = 32  # rows


class Cells(NamedTuple):
    """The elements of a buffer that one thread holds: `size` of them, `step` apart."""

    first: Dim
    step: int
    size: int

    def place(self, access: Load) -> Dim:
        return (access.at[1] - self.first) // self.step


class Columns(NamedTuple):
    block: Block  # its nests are those of one thread
    loops: tuple[Loop, ...]  # over one part's columns
    lanes: int  # for each column
    held: Mapping[int, Cells]  # by slot: the state, and all else that the nests both write and read
    joined: frozenset[int] = frozenset()  # the nests whose reduction runs across the lanes

    @property
    def state(self) -> list[int]:
        return [slot for slot in self.held if self.block.buffers[slot].space == "state"]


def columns_of(code: StagesCode) -> Iterator[Columns]:
    """The ways to give a scan's state to threads, the best first."""
    block = code.block
    written = {nest.out.slot for nest in block.nests}
    state = {slot for slot in written if block.buffers[slot].space == "state"}
    held = state | written & {load.slot for nest in block.nests for load in loads(nest)}
    if not state or not all(_is_plain(nest, block, held) for nest in block.nests):
        return
    anchor = max((nest for nest in block.nests if nest.out.slot in state), key=lambda nest: nest.work)
    choices = [some for count in range(len(anchor.loops) + 1) for some in combinations(anchor.loops, count)]
    for chosen in sorted(choices, key=iterations_of, reverse=True):
        loops = tuple(loop_over(f"{COLUMN}{n}", loop.extent) for n, loop in enumerate(chosen))
        nests = _one_column(block.nests, anchor, chosen, loops, held)
        if nests is None or (whole := _cells(nests, loops, held)) is None:
            continue
        depth = max(whole[slot].size for slot in state)
        for lanes in _lane_counts(depth, code.parts * iterations_of(loops)):
            lane = loop_over(LANE, lanes)
            cut = [_one_lane(nest, depth, lane) for nest in nests]
            joined = frozenset(n for n, nest in enumerate(nests) if nest.inner != cut[n].inner)
            if sum(nest.work for nest in cut) <= MOST_UNROLLED and (cells := _cells(cut, (*loops, lane), held)):
                yield Columns(block._replace(nests=tuple(cut)), loops, lanes, cells, joined)


def _is_plain(nest: Nest, block: Block, held: Collection[int]) -> bool:
    """Whether it can be unrolled so that each access to a held buffer names one register."""
    loops, out = all_loops(nest), block.buffers[nest.out.slot]
    if nest.fn not in ("", "sum", "max", "min") or not is_fixed(loops) or any(loop.serial for loop in loops):
        return False
    if nest.blocks:
        return False
    if len(loops) > MOST_LOOPS or out.space == "page" or out.element in HALVES or any(x.domain for x in block.buffers):
        return False
    accesses = [load for load in loads(nest) if load.slot in held]
    if len(accesses) != sum(isinstance(x, Load) and x.slot in held for x in operands(nest.value)):
        return False  # one lies within an index, or on one side of a choice
    own = {PART, *(loop.symbol.name for loop in loops)}
    indices = [leaf for access in (nest.out, *accesses) for at in access.at for leaf in leaves(at)]
    return all(isinstance(leaf, Symbol) and leaf.name in own for leaf in indices) and nest.work > 0


def operands(expr: Expr) -> Iterator[Expr]:
    """What an expression applies its functions to."""
    if isinstance(expr, Apply):
        yield from (operand for arg in expr.args for operand in operands(arg))
    else:
        yield expr


def all_loops(nest: Nest) -> tuple[Loop, ...]:
    return (*nest.loops, nest.inner) if nest.inner else nest.loops


def _accesses(nest: Nest, held: Collection[int]) -> list[Load]:
    return [access for access in (nest.out, *loads(nest)) if access.slot in held]


def _base(access: Load) -> Dim:
    """The part of an address that differs between threads."""
    offset = access.at[1]
    terms = offset.terms if isinstance(offset, Affine) else ()
    return sum(of(atom) * by for atom, by in terms if not (isinstance(atom, Symbol) and atom.name.startswith(CELL)))


def _one_column(
    nests: Sequence[Nest], anchor: Nest, chosen: Sequence[Loop], columns: Sequence[Loop], held: Collection[int]
) -> list[Nest] | None:
    """Each nest without the loops that stand for `columns`: those that make its accesses agree with the others'."""
    bases: dict[int, Dim] = {}
    done: dict[Nest, Nest] = {}
    pending = {nest: {access.slot for access in _accesses(nest, held)} for nest in (anchor, *nests)}
    while pending:
        nest = next((nest for nest, slots in pending.items() if slots & bases.keys()), next(iter(pending)))
        del pending[nest]
        for loops in permutations(nest.loops, len(columns)) if done else [tuple(chosen)]:
            if [loop.extent for loop in loops] == [loop.extent for loop in columns]:
                inside, found = _without(nest, loops, columns), dict(bases)
                if all(found.setdefault(x.slot, _base(x)) == _base(x) for x in _accesses(inside, held)):
                    done[nest], bases = inside, found
                    break
        else:
            return None
    return [done[nest] for nest in nests]


def _without(nest: Nest, loops: Sequence[Loop], columns: Sequence[Loop]) -> Nest:
    rest = [loop for loop in all_loops(nest) if loop not in loops]
    cells = [loop_over(f"{CELL}{n}", loop.extent) for n, loop in enumerate(rest)]
    names = {old.symbol.name: of(new.symbol) for old, new in zip((*loops, *rest), (*columns, *cells), strict=True)}
    inner = cells.pop() if nest.inner else None
    return Substitution(names).nest(nest, cells)._replace(inner=inner)


def _lane_counts(depth: int, columns: int) -> list[int]:
    """Lanes shuffle with their whole warp, so several for a column must leave no warp part full."""
    best = 1
    while best < WARP and depth // best > (2 * FEW_CELLS - 1 if best < COALESCED_LANES else MANY_CELLS):
        best *= 2
    counts = [best >> n for n in range(best.bit_length())]
    return [lanes for lanes in counts if lanes == 1 or depth % lanes == columns * lanes % WARP == 0]


def _one_lane(nest: Nest, depth: int, lane: Loop) -> Nest:
    """A lane's piece of the loop along the column. Each lane repeats a nest that has no such loop."""
    whole = next((loop for loop in reversed(all_loops(nest)) if loop.extent == depth), None)
    if whole is None or lane.extent == 1:
        return nest
    each = depth // nominal(lane.extent)
    piece = loop_over(whole.symbol.name, each)
    change = Substitution({whole.symbol.name: of(lane.symbol) * each + of(piece.symbol)})
    nest = change.nest(nest, [piece if loop == whole else loop for loop in nest.loops])
    return nest._replace(inner=piece) if nest.inner == whole else nest


def _values(index: Dim, loops: Sequence[Loop]) -> list[int]:
    """An index in each iteration of those loops that it depends on, within the first part."""
    used = [loop for loop in loops if loop.symbol in set(leaves(index))]
    names, ranges = [loop.symbol.name for loop in used], [range(nominal(loop.extent)) for loop in used]
    return [evaluate(index, {PART: 0, **dict(zip(names, at, strict=True))}) for at in product(*ranges)]


def _cells(nests: Sequence[Nest], threads: Sequence[Loop], held: Collection[int]) -> dict[int, Cells] | None:
    """None unless each element belongs to one thread, or to all lanes of one column alike."""
    if sum(nest.work for nest in nests) > WARP * MOST_UNROLLED:
        return None
    bases: dict[int, Dim] = {}
    offsets: dict[int, set[int]] = {slot: set() for slot in sorted(held)}
    for nest in nests:
        for access in _accesses(nest, held):
            if bases.setdefault(access.slot, base := _base(access)) != base or access.at[0] != 0:
                return None
            offsets[access.slot].update(_values(access.at[1] - base, all_loops(nest)))
    found = {}
    for slot, own in offsets.items():
        first = min(own)
        step = gcd(*(offset - first for offset in own)) or 1
        if max(own) - first != step * (len(own) - 1) or not _are_apart(bases[slot], threads, step, len(own)):
            return None
        found[slot] = Cells(bases[slot] + first, step, len(own))
    return found


def _are_apart(base: Dim, threads: Sequence[Loop], step: int, count: int) -> bool:
    """Whether no two cells of any threads share an address: each stride steps over all that the smaller ones reach."""
    extents, axes = {loop.symbol: nominal(loop.extent) for loop in threads}, [(step, count)] * (count > 1)
    for atom, by in base.terms if isinstance(base, Affine) else ():
        if isinstance(atom, Symbol) and atom in extents:
            axes.append((abs(by), extents[atom]))
        elif any(isinstance(leaf, Symbol) and leaf.name != PART for leaf in leaves(of(atom))):
            return False
    reach = 0
    for stride, extent in sorted(axes):
        if stride <= reach:
            return False
        reach += stride * (extent - 1)
    return True


def memory_of(columns: Columns) -> int | None:
    """After how many rows the state no longer depends on what it was before them, as a convolution's does not."""
    block, held = columns.block, columns.held
    if columns.lanes > 1 or any(_may_work_in_place(nest, block) for nest in block.nests if nest.out.slot in held):
        return None
    flows = [flow for nest in block.nests if nest.out.slot in held for flow in _flows(nest, held)]
    state = {(slot, cell) for slot in columns.state for cell in range(held[slot].size)}
    old = set(state)
    for rows in range(1, LONGEST_MEMORY + 1):
        for target, sources in flows:
            (old.add if old & sources else old.discard)(target)
        if not old & state:
            return rows
    return None


def _may_work_in_place(nest: Nest, block: Block) -> bool:
    """The memory plan may put its result over its input, and then its row cannot be run a second time."""
    out = block.buffers[nest.out.slot]
    alike = (x for x in loads(nest) if block.buffers[x.slot]._replace(number=out.number) == out)
    return out.space == "activation" and not nest.fn and any(alike)


def _flows(nest: Nest, held: Mapping[int, Cells]) -> Iterator[tuple[tuple[int, int], set[tuple[int, int]]]]:
    """Each cell that a nest writes, in order, with the cells that it is made from."""
    reads = [x for x in walk(nest.value) if isinstance(x, Load) and x.slot in held]
    for at in product(*(range(nominal(loop.extent)) for loop in nest.loops)):
        known = Substitution({loop.symbol.name: n for loop, n in zip(nest.loops, at, strict=True)})
        (target,) = _values(known.index(held[nest.out.slot].place(nest.out)), ())
        inner = all_loops(nest)[len(nest.loops) :]
        sources = {(x.slot, n) for x in reads for n in _values(known.index(held[x.slot].place(x)), inner)}
        yield (nest.out.slot, target), sources
