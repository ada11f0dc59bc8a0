"""The scheduler: finds an axis that some stages share, so that each task touches only its own tile of their results.

Everything here works on structure alone and is cached, so equal layers are scheduled once.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

from ..affine import Affine, Dim, Symbol, Term, at_least_zero, bounds, nominal, of
from ..batching.positions import ROW
from ..graph import Shape, Tensor
from .expr import ITEM, PART, Choose, Load, Loop, Nest, Substitution, indices, loads, loop_over, remember, walk
from .kernel import Stage
from .storage import Strips

MOST_PIECES = 16  # into which one stage's loops are cut at the seams of a concatenation
SMALL = 32768  # work that one thread does sooner than several could split it
PART_WORK = 2048
MOST_PARTS = 256  # unless each would then have more work than this:
LARGEST_PART = 16384
WIDEST_TILE = 512  # outputs of a matmul
SMALL_MATRIX = 65536  # weights; such a matmul may be one tile, if its epilogue needs that


class Tile(NamedTuple):
    """A task sees `width` indices of one axis of a slot, from `start`."""

    slot: int
    axis: int
    start: Dim
    width: int


class Group(NamedTuple):
    """Nests whose slots are numbered alike."""

    nests: tuple[Nest, ...]
    shapes: tuple[Shape, ...]
    shared: frozenset[int]  # the slots through which data passes between nests, or to the kernel's driver
    tiles: tuple[Tile, ...] = ()
    parts: int = 1
    strips: tuple[tuple[int, Strips], ...] = ()  # the slots that are best laid out so

    @property
    def work(self) -> int:
        return sum(nest.work for nest in self.nests)

    def tiles_by_slot(self) -> dict[int, list[Tile]]:
        found = defaultdict(list)
        for tile in self.tiles:
            found[tile.slot].append(tile)
        return found


def group_of(
    stages: Sequence[Stage], ports: Sequence[Tensor] = (), simplify: bool = True
) -> tuple[Group, list[Tensor]]:
    """The group, and the tensor in each of its slots. `ports` come first."""
    slots = {x: slot for slot, x in enumerate(ports)}
    numbered = tuple((s.nest, tuple([slots.setdefault(x, len(slots)) for x in s.operands])) for s in stages)
    return _group(numbered, tuple(x.shape for x in slots), len(ports), simplify), list(slots)


@remember
def _group(
    stages: tuple[tuple[Nest, tuple[int, ...]], ...], shapes: tuple[Shape, ...], ports: int, simplify: bool
) -> Group:
    nests = [renumbered(nest, slots) for nest, slots in stages]
    if simplify:
        nests = [piece for nest in nests for piece in simplified(nest)]
    uses = Counter(slot for _, slots in stages for slot in slots)
    shared = {slots[0] for _, slots in stages if uses[slots[0]] > 1}
    return Group(tuple(nests), shapes, frozenset(shared | set(range(ports))))


@remember
def renumbered(nest: Nest, slots: tuple[int, ...]) -> Nest:
    nest = Substitution({}, lambda load: load._replace(slot=slots[load.slot])).nest(nest)
    return nest._replace(table=slots[nest.table]) if nest.fn in ("lookup", "rfft") else nest


@remember
def simplified(nest: Nest) -> list[Nest]:
    """The same work, in loops that are cut where the nest divides an index or chooses by one."""
    done: list[Nest] = []
    pending = [nest]
    while pending:
        nest = pending.pop()
        pieces = next(_simpler(nest), None) if len(done) + len(pending) < MOST_PIECES else None
        if pieces:
            pending += pieces[::-1]
        else:
            done.append(nest)
    return done


def _simpler(nest: Nest) -> Iterator[list[Nest]]:
    """Ways to reshape the loops that take a division or a choice out of them."""
    free = {loop.symbol: loop.extent for loop in nest.loops if isinstance(loop.extent, int) and not loop.serial}
    for expr in (e for root in (nest.value, nest.out) for e in walk(root)):
        for term in (term for index in indices(expr) for term in _terms(index)):
            for atom, factor in term.operand.terms:
                if atom in free and factor == 1 and 1 < term.by < free[atom] and free[atom] % term.by == 0:
                    outer, inner = (
                        loop_over(f"{atom.name}a", free[atom] // term.by),
                        loop_over(f"{atom.name}b", term.by),
                    )
                    yield [_reloop(nest, atom, [outer, inner], of(outer.symbol) * term.by + of(inner.symbol))]
        if isinstance(expr, Choose) and isinstance(expr.test, Affine) and len(expr.test.terms) == 1:
            atom, factor = expr.test.terms[0]
            if atom in free and factor > 0:
                seam = -(expr.test.offset // factor)
                low, high = loop_over(atom.name, seam), loop_over(atom.name, free[atom] - seam)
                yield [_reloop(nest, atom, [low], of(low.symbol)), _reloop(nest, atom, [high], of(high.symbol) + seam)]


def _terms(index: Dim) -> Iterator[Term]:
    for atom, _ in index.terms if isinstance(index, Affine) else ():
        if isinstance(atom, Term):
            yield atom
            yield from _terms(atom.operand)


def _reloop(nest: Nest, symbol: Symbol, loops: Sequence[Loop], value: Dim) -> Nest:
    replaced = [new for loop in nest.loops for new in (loops if loop.symbol == symbol else [loop])]
    return Substitution({symbol.name: value}).nest(nest, replaced)


def _accesses(nest: Nest, group: Group) -> list[Load]:
    return [access for access in (nest.out, *loads(nest)) if access.slot in group.shared]


@remember
def by_rows(group: Group, rows: Dim) -> Group | None:
    """Each task takes one row of a row count."""
    row = of(loop_over(ROW, rows).symbol)
    if any(access.at[:1] != (row,) for nest in group.nests for access in _accesses(nest, group)):
        return None
    return group._replace(tiles=tuple(Tile(slot, 0, row, 1) for slot in sorted(group.shared)))


def split(group: Group, name: str, width: int, size: int, axes: dict[int, int], first_loop: int = 0) -> Group | None:
    """Gives each task `width / size` of one loop of every nest. `axes` has the tiled axis of some slots."""
    parts = -(-size // width)
    task = of(Symbol(name, 0, parts - 1))

    def portion(extent: Dim) -> int:
        return extent * width // size if isinstance(extent, int) and extent * width % size == 0 else 0

    def inside(access: Load, axis: int) -> bool:
        if len(access.at) > len(group.shapes[access.slot]):
            return False
        tile = portion(group.shapes[access.slot][axis])
        low, high = bounds(access.at[axis] - task * tile)
        return low >= 0 and high < tile

    def cut(nest: Nest) -> Nest | None:
        for loop in nest.loops[first_loop:] + nest.loops[:first_loop]:
            if loop.serial or not (tile := portion(loop.extent)):
                continue
            inner = loop_over(loop.symbol.name, tile - at_least_zero((task + 1) * tile - loop.extent))
            tiled = _reloop(nest, loop.symbol, [inner], task * tile + of(inner.symbol))
            accesses = _accesses(tiled, group)
            found = {access.slot: axes[access.slot] for access in accesses if access.slot in axes}
            for access in accesses:
                options = [found[access.slot]] if access.slot in found else range(len(access.at))
                found[access.slot] = next((axis for axis in options if inside(access, axis)), -1)
                if found[access.slot] < 0:
                    break
            else:
                axes.update(found)
                return tiled
        return None

    nests = list(group.nests)
    for index in _linked_first(group, axes):
        if not (tiled := cut(nests[index])):
            return None
        nests[index] = tiled
    widths = {slot: portion(group.shapes[slot][axis]) for slot, axis in axes.items()}
    if any(tile.slot in axes and tile.axis == axes[tile.slot] for tile in group.tiles):
        return None
    tiles = (Tile(slot, axes[slot], task * tile, tile) for slot, tile in widths.items())
    return group._replace(nests=tuple(nests), tiles=(*group.tiles, *tiles), parts=parts if name == PART else 1)


def _linked_first(group: Group, tiled: Collection[int]) -> Iterator[int]:
    """Each nest's index: the first that touches a tiled slot, else the one with most work. `tiled` grows meanwhile."""
    slots = [{access.slot for access in _accesses(nest, group)} for nest in group.nests]
    users: dict[int, list[int]] = defaultdict(list)
    for index, touched in enumerate(slots):
        for slot in touched:
            users[slot].append(index)
    linked = sorted(index for slot in tiled for index in users.pop(slot, ()))
    done = set()
    for largest in sorted(range(len(slots)), key=lambda index: -group.nests[index].work):
        while linked or largest not in done:
            if (index := heappop(linked) if linked else largest) not in done:
                done.add(index)
                yield index
                for other in (other for slot in slots[index] if slot in tiled for other in users.pop(slot, ())):
                    heappush(linked, other)


@remember
def by_items(group: Group, ports: int) -> Group | None:
    """Each task takes one index of the ports' fixed leading axis, if they have one."""
    shape = group.shapes[0]
    axis = int(not isinstance(shape[0], int)) if shape else 0
    items = shape[axis] if axis < len(shape) else 1
    assert isinstance(items, int)
    return split(group, ITEM, 1, items, dict.fromkeys(range(ports), axis)) if items > 1 else group


@remember
def by_columns(group: Group, ports: int, inputs: int, lanes: int) -> Group | None:
    """Each task takes whole panels of each port's last axis: the outputs of a matmul with `inputs` inputs."""
    sizes = [shape[-1] for shape in group.shapes[:ports] if isinstance(shape[-1], int)]
    size = min(sizes)
    first = 2 * lanes if size >= 16 * lanes else lanes
    for width in range(first, min(size, WIDEST_TILE + 1), lanes):
        if all(other * width % (size * lanes) == 0 for other in sizes):
            axes = {port: len(group.shapes[port]) - 1 for port in range(ports)}
            if tiled := split(group, PART, width, size, axes):
                return tiled
    return group if size <= first or (sum(sizes) * inputs <= SMALL_MATRIX and group.work <= SMALL) else None


@remember
def by_any_axis(group: Group, lanes: int, scan: bool) -> Group | None:
    """Splits along the outermost axis that works. Small work stays whole, except in a scan, which repeats it."""
    if group.work <= (PART_WORK if scan else SMALL):
        return group
    loops = max(group.nests, key=lambda nest: nest.work).loops
    parts = max(min(MOST_PARTS, -(-group.work // PART_WORK)), 0 if scan else group.work // LARGEST_PART)
    # Large work goes by an axis that is long enough to keep its tiles in the cache, if it has one.
    for depth, loop in sorted(enumerate(loops), key=lambda x: MOST_PARTS < parts > 8 * nominal(x[1].extent)):
        if isinstance(size := loop.extent, int):
            ideal = max(1, size // parts)
            for width in _widths(size, ideal, lanes, innermost=loop is loops[-1]):
                if tiled := split(group, PART, width, size, {}, depth):
                    return tiled
    return None


def _widths(size: int, ideal: int, lanes: int, innermost: bool) -> list[int]:
    """Whole vectors if possible; else widths that divide the axis, which keep heads whole."""
    vectors = -(-ideal // lanes) * lanes
    dividing = [size // parts for parts in range(MOST_PARTS, 1, -1) if size % parts == 0 and size // parts >= ideal]
    if innermost or ideal >= lanes:
        return [width for width in (vectors, *(w for w in dividing if w > vectors), *dividing) if width < size][:12]
    return [width for width in (ideal, *dividing) if width < size][:12]
