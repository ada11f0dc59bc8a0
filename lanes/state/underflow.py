"""Finds the heads of an f16 KV cache whose keys or values are all too small for it.

No element shows that by itself, since a small one beside larger ones is harmless. So the host looks at whole heads.
Their scale comes from the weights, so it looks only until it has seen each in range.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from lanec.base.errors import CacheOverflow

from ..backends.base import State

SMALLEST = 2.0**-17  # the least f16 with 8 significant bits, which is as many as any bf16 has
EACH_TOKEN = 256  # past this length, a blank head is looked at only as sequences double


class UnderflowCheck:
    def __init__(self, caches: Iterable[str]) -> None:
        self.unseen = list(caches)  # those with a head that has held only zeros
        self._due: dict[str, int] = {}  # for each step, the length of a sequence at which to look again

    def after(self, step: str, state: State, length: int) -> None:
        """Looks after a step's first call, and again as sequences grow, since some caches fill slowly."""
        if length >= self._due.get(step, 0):
            self.unseen = [name for name in self.unseen if not _in_range(state.blocks(name))]
            self._due[step] = length + 1 if length < EACH_TOKEN else 2 * length


def _in_range(blocks: Iterable[np.ndarray]) -> bool:
    """A negative number that has underflowed to zero keeps its sign, which tells it from a row that is blank."""
    large = written = np.zeros((), bool)
    for block in blocks:
        axes = tuple({0, block.ndim - 1})
        large = large | ~(np.abs(block) < SMALLEST).all(axes)
        if large.all():
            return True
        written = written | (np.signbit(block) | (block != 0)).any(axes)
    if (written & ~large).any():
        raise CacheOverflow("a head's values are too small for the KV cache's format", CacheOverflow.HINT)
    return False
