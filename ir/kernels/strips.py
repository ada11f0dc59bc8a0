"""Strips: how a scan over a matrix of state is split, and how that state then lies in memory.

A strip is a few vectors' worth of the axis that the scan keeps, by all of the axis that it reduces or shifts. One task
owns it through all rows, so it stays in the nearest cache, and every vector lane has a sum of its own.
"""

from __future__ import annotations

from math import prod

from ..affine import Dim, Symbol, of
from ..graph import fixed_sizes
from .expr import PART, Substitution, coefficient, loads, remember
from .storage import Strips
from .tiling import Group, simplified, split

WIDTHS = (128, 64, 32, 16)  # 32 gives four independent sums in 256-bit registers
DEEP = 512  # elements; a strip is wider than 32 only while it stays this small
SHORT = 16  # a last axis below this cannot fill a vector
LEAST_WORK = 256  # in a part
STRIP = "#strip"


@remember
def by_strips(group: Group, carried: frozenset[int]) -> Group | None:
    """`group` must have its loops as they were staged: one for each axis."""
    state = max(sorted(carried), key=lambda slot: prod(fixed_sizes(group.shapes[slot])))
    shape, depth = fixed_sizes(group.shapes[state]), _depth_axis(group, state)
    kept = [axis for axis, size in enumerate(shape) if axis != depth and size > 1]
    if depth is None or not kept:
        return None
    *leading, column = kept
    width = next((w for w in WIDTHS if shape[column] % w == 0 and (w <= 32 or w * shape[depth] <= DEEP)), 0)
    if not width:
        return None
    tiled = group if width == shape[column] else split(group, STRIP, width, shape[column], {state: column})
    if not tiled:
        return None
    strips = _layouts(tiled, width) | {state: Strips(column, width, min(column, depth))}
    digits = {STRIP: shape[column] // width}
    for axis in leading:
        name, size = f"{STRIP}{axis}", shape[axis]
        tiles = [tile for tile in range(1, size) if size % tile == 0 and tiled.work * tile >= LEAST_WORK * size]
        for tile in tiles[:4]:
            if finer := split(tiled, name, tile, size, {state: axis}):
                tiled, digits[name] = finer, size // tile
                break
    return _numbered(tiled, digits)._replace(strips=tuple(strips.items()))


def _depth_axis(group: Group, state: int) -> int | None:
    """The axis of the state that is reduced; failing that, a short last one."""
    for nest in group.nests:
        if nest.inner and nest.fn in ("sum", "max", "min"):
            for load in (load for load in loads(nest) if load.slot == state):
                axes = [axis for axis, at in enumerate(load.at) if coefficient(at, nest.inner.symbol.name) != 0]
                if len(axes) == 1:
                    return axes[0]
    shape = fixed_sizes(group.shapes[state])
    return len(shape) - 1 if shape and 1 < shape[-1] < SHORT else None


def _layouts(group: Group, width: int) -> dict[int, Strips]:
    """For the other slots that the strips cut across, such as a convolution's weights."""
    found: dict[int, Strips] = {}
    for access in (access for nest in group.nests for access in (nest.out, *loads(nest))):
        shape = fixed_sizes(group.shapes[access.slot])
        for axis, at in enumerate(access.at if len(shape) == len(access.at) else ()):
            if coefficient(at, STRIP) == width and shape[axis] % width == 0 and prod(shape[axis + 1 :]) > 1:
                found.setdefault(access.slot, Strips(axis, width, axis))
    whole_rows = {nest.out.slot for nest in group.nests if nest.fn == "lookup"}
    return {slot: strips for slot, strips in found.items() if slot not in whole_rows}


def _numbered(group: Group, digits: dict[str, int]) -> Group:
    """Several splits become one, whose part has a digit for each, the lowest first."""
    parts = prod(digits.values())
    rest: Dim = of(Symbol(PART, 0, parts - 1))
    values = {}
    for name, size in digits.items():
        values[name], rest = rest % size, rest // size
    change = Substitution(values)
    nests = tuple(piece for nest in group.nests for piece in simplified(change.nest(nest)))
    tiles = tuple(tile._replace(start=change.index(tile.start)) for tile in group.tiles)
    return group._replace(nests=nests, tiles=tiles, parts=parts)
