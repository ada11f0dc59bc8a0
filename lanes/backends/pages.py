"""State in host memory: a dense block, and pages that are allocated as a sequence grows. Both are copied on write."""

from __future__ import annotations

import copy
from typing import Self

import numpy as np

from lanec.ir.graph import NUMPY_TYPES
from lanec.ir.kernels.kernel import KEY_BLOCK
from lanec.ir.kernels.storage import StateLayout

from ..weights.packing import anonymous
from .base import State
from .quantised_state import read_maybe_quantised

SLAB_BYTES = 8 << 20  # pages are cut from slabs, which can lie on huge pages
SMALL_PAGE = 64 << 10  # smaller ones are allocated one by one
MOST_SPARE_BYTES = 128 << 20


class PagePool:
    """A page holds `KEY_BLOCK` positions of every paged tensor."""

    def __init__(self, layout: StateLayout, context: int, starts: np.ndarray) -> None:
        self.layout = layout
        self.starts = starts  # the dense block's starting contents, as far as they are not zeros
        self.zeros = anonymous(layout.page_bytes)  # what every unwritten page reads as
        self.table_size = -(-context // KEY_BLOCK) if layout.page_bytes else 1
        self.in_use = 0
        self._fresh: list[np.ndarray] = []
        self._used: list[np.ndarray] = []

    def take(self) -> np.ndarray:
        size = self.layout.page_bytes
        if self._used:
            memory = self._used.pop()
            memory[:] = 0
        else:
            count = max(1, SLAB_BYTES // size) if size >= SMALL_PAGE else 1
            self._fresh = self._fresh or list(anonymous(count * size).reshape(count, size))[::-1]
            memory = self._fresh.pop()
        self.in_use += 1
        return memory

    def give_back(self, memory: np.ndarray) -> None:
        self.in_use -= 1
        if (len(self._used) + 1) * len(memory) <= MOST_SPARE_BYTES:
            self._used.append(memory)


class Page:
    """It returns to the pool with the last state that holds it."""

    def __init__(self, pool: PagePool) -> None:
        self.memory = pool.take()
        self._pool = pool

    def __del__(self) -> None:
        if hasattr(self, "_pool"):
            self._pool.give_back(self.memory)


class PagedState(State):
    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._pages: dict[int, Page] = {}
        self._own_pages: set[int] = set()  # those that no fork shares
        self._own_dense = True
        self._table = np.full(pool.table_size, pool.zeros.ctypes.data, np.uintp)
        self._dense = anonymous(pool.layout.dense_bytes)
        self._dense[: len(pool.starts)] = pool.starts
        self.addresses = (self._dense.ctypes.data, self._table.ctypes.data)

    def fork(self) -> Self:
        self._own_pages, self._own_dense = set(), False
        other = copy.copy(self)
        other._pages, other._own_pages, other._table = dict(self._pages), set(), self._table.copy()
        other.addresses = (self.addresses[0], other._table.ctypes.data)
        return other

    def own_dense(self) -> None:
        if not self._own_dense:
            dense = anonymous(len(self._dense))
            dense[:] = self._dense
            self._dense, self.addresses, self._own_dense = dense, (dense.ctypes.data, self.addresses[1]), True

    def own_positions(self, first: int, count: int) -> None:
        for index in range(first // KEY_BLOCK, (first + count - 1) // KEY_BLOCK + 1):
            if index not in self._own_pages:
                page = Page(self._pool)
                if index in self._pages:
                    page.memory[:] = self._pages[index].memory
                self._pages[index], self._table[index] = page, page.memory.ctypes.data
                self._own_pages.add(index)

    def truncate(self, pos: int) -> None:
        for index in [index for index in self._pages if index * KEY_BLOCK >= pos]:
            self._table[index] = self._pool.zeros.ctypes.data
            self._own_pages.discard(index)
            del self._pages[index]
        if pos // KEY_BLOCK in self._pages:
            self.own_positions(pos, 1)
            for slab in self._pool.layout.slabs.values():
                if slab.paged:
                    slab.view(self._pages[pos // KEY_BLOCK].memory)[0, pos % KEY_BLOCK :] = 0

    def read(self, name: str) -> np.ndarray:
        return read_maybe_quantised(name, self._pool.layout.slabs, self._read)

    def _read(self, name: str) -> np.ndarray:
        slab = self._pool.layout.slabs[name]
        values: np.ndarray = np.zeros(slab.shape, NUMPY_TYPES[slab.dtype])
        if slab.order == "plain":
            values[...] = slab.view(self._dense)
            return values
        pages = ((index, slab.view(page.memory)[0]) for index, page in self._pages.items())
        for index, block in pages if slab.paged else enumerate(slab.view(self._dense)):
            rows = values[index * KEY_BLOCK : (index + 1) * KEY_BLOCK]
            rows[...] = block[: len(rows)]
        return values
