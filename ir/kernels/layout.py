"""Gives each state tensor its slab."""

from __future__ import annotations

from collections.abc import Iterable

from ..affine import nominal
from ..batching.state import StateUses
from ..formats import KEY_BLOCK
from ..graph import fixed_sizes
from ..passes.caches import CacheStorage
from ..target import Target
from .groups import in_strips
from .kernel import Kernel, Stages, flatten
from .storage import Slab, StateLayout, aligned, element_size


def lay_out_state(
    state: StateUses, context: int, kernels: Iterable[Kernel], caches: CacheStorage, target: Target
) -> StateLayout:
    """Slabs of equal window lie together in a page, as do fleeting ones, so that each can be released as one range."""
    strips = {x: cut for k in flatten(kernels) if isinstance(k, Stages) for x, cut in in_strips(k, target).items()}
    elements = dict.fromkeys(caches.halves, "f16")
    for levels, scales in caches.quantised.values():
        elements |= {levels: "i8", scales: "f16"}
    # If decoding writes the dense block, what it only reads lies apart, so that forks never copy that.
    apart = any(not use.paged and not use.read_only for use in state.values())
    lengths = (-(-nominal(x.shape[0]) // KEY_BLOCK) * use.every for x, use in state.items() if use.paged)
    pages = max([-(-context // KEY_BLOCK), *lengths])  # kernels read whole blocks of keys
    slabs, ends = {}, dict.fromkeys(("dense", "page", "read-only"), 0)
    for x, use in sorted(state.items(), key=lambda item: (item[1].fleeting, item[1].window or 0)):
        order = use.attended or ("rows" if use.paged else "plain")
        if use.attended and x.part == "scales":  # those of a block's positions lie together, for values too
            order = "keys"
        read_only = apart and use.read_only and not x.sources and not x.initial
        block = "page" if use.paged else "read-only" if read_only else "dense"
        slab = slabs[x] = Slab(
            fixed_sizes(x.shape),
            x.dtype,
            elements.get(x, x.dtype),
            order,
            use.paged,
            offset=ends[block],
            window=use.window,
            strips=strips.get(x) if order == "plain" else None,
            read_only=pages if block == "read-only" else 0,
            every=use.every if use.paged else 1,
            overwritten=use.overwritten,
            draft_only=use.draft_only,
            fleeting=use.fleeting,
        )
        ends[block] += aligned(slab.size * element_size(slab.element))
    named, guarded = {x.name: slabs[x] for x in state}, any(use.guarded for use in state.values())
    return StateLayout(named, ends["dense"], ends["page"], ends["read-only"], caches.parts, pages, guarded)
