"""Finds the blocks of a `q8_0` cache that attention can read in place."""

from __future__ import annotations

from ..affine import nominal
from ..formats import CACHE_BLOCK, KEY_BLOCK
from .code import Block, Levels
from .expr import Apply, Load, Substitution, coefficient

KEY = "#p"  # the loop over a block's positions
DEPTH = 4  # features that the kernel takes at a time


def levels_in_place(block: Block, order: str) -> Levels | None:
    """`block` fills a tile of keys or values. None unless it only multiplies levels and scales that lie in `order`."""
    match [nest.value for nest in block.nests]:
        case [Apply("mul", "f32", (Apply("f32", "i32", (Load() as levels,)), Load() as scales))]:
            (nest,) = block.nests
        case _:
            return None
    for load, expected in ((levels, (order, "i8")), (scales, ("keys", "f16"))):
        slab = block.buffers[load.slot].slab
        if not slab or (slab.order, slab.element) != expected:
            return None
        if any(coefficient(load.at[0], loop.symbol.name) != 0 for loop in nest.loops):
            return None

    def steps(name: str) -> list[int | None]:
        return [coefficient(load.at[1], name) for load in (nest.out, levels, scales)]

    # A position's elements are one loop if they share a scale, and else a loop over blocks and one within each.
    unit = KEY_BLOCK if order == "keys" else 1
    within, between = [unit, unit, 0], [CACHE_BLOCK * unit, CACHE_BLOCK * unit, KEY_BLOCK]
    loops = [loop for loop in nest.loops if loop.symbol.name != KEY]
    if [steps(loop.symbol.name) for loop in loops] not in ([within], [between, within]):
        return None
    length, (_, stride, scale_stride) = nominal(loops[-1].extent), steps(KEY)
    if length % DEPTH or (len(loops) > 1 and length != CACHE_BLOCK):
        return None
    if not stride or scale_stride != 1 or (order == "keys" and stride != 1):
        return None
    first = Substitution({loop.symbol.name: 0 for loop in nest.loops}).load
    return Levels(first(levels), unit if order == "keys" else stride, first(scales), KEY_BLOCK * (len(loops) > 1))
