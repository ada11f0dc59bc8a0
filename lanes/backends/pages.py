"""State in memory: a dense block, and pages that are allocated as a sequence grows. Both are copied on write."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple, Self

import numpy as np

from lanec.ir.graph import NUMPY_TYPES
from lanec.ir.kernels.kernel import KEY_BLOCK
from lanec.ir.kernels.storage import StateLayout, element_size

from ..weights.packing import anonymous
from .base import State
from .quantised_state import read_maybe_quantised

SLAB_BYTES = 8 << 20  # pages are cut from slabs, which can lie on huge pages
MOST_SLAB_PAGES = 64
MOST_SPARE_BYTES = 128 << 20


class Span(NamedTuple):
    """Some bytes of an allocation, which lasts as long as any of its spans."""

    owner: Any
    address: int
    size: int

    def part(self, offset: int, size: int) -> Span:
        return Span(self.owner, self.address + offset, size)


class Memory:
    """The host's. A device overrides each method."""

    def zeros(self, size: int, purpose: str) -> Span:
        array = anonymous(size)
        return Span(array, array.ctypes.data, size)

    def read(self, span: Span) -> np.ndarray:
        start = span.address - span.owner.ctypes.data
        return span.owner[start : start + span.size]

    def write(self, span: Span, data: np.ndarray) -> None:
        self.read(span)[:] = data.view(np.uint8)

    def clear(self, span: Span) -> None:
        self.read(span)[:] = 0

    def copy(self, to: Span, source: Span) -> None:
        self.write(to, self.read(source))


class PagePool:
    """A page holds `KEY_BLOCK` positions of every paged tensor."""

    def __init__(self, memory: Memory, layout: StateLayout, context: int, starts: Span) -> None:
        self.memory, self.layout = memory, layout
        self.starts = starts  # the dense block's starting contents, as far as they are not zeros
        self.zeros = memory.zeros(layout.page_bytes, "a page of state")  # what every unwritten page reads as
        self.table_size = -(-context // KEY_BLOCK) if layout.page_bytes else 1
        self.in_use = 0
        self._fresh: list[Span] = []
        self._used: list[Span] = []

    def take(self) -> Span:
        size = self.layout.page_bytes
        if self._used:
            page = self._used.pop()
            self.memory.clear(page)
        else:
            if not self._fresh:
                count = max(1, min(MOST_SLAB_PAGES, SLAB_BYTES // size))
                slab = self.memory.zeros(count * size, "pages of state")
                self._fresh = [slab.part(index * size, size) for index in reversed(range(count))]
            page = self._fresh.pop()
        self.in_use += 1
        return page

    def give_back(self, page: Span) -> None:
        self.in_use -= 1
        if (len(self._used) + 1) * page.size <= MOST_SPARE_BYTES:
            self._used.append(page)


class Page:
    """It returns to the pool with the last state that holds it."""

    def __init__(self, pool: PagePool) -> None:
        self.span = pool.take()
        self._pool = pool

    def __del__(self) -> None:
        if hasattr(self, "_pool"):
            self._pool.give_back(self.span)


class PagedState(State):
    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._pages: dict[int, Page] = {}
        self._own_pages: set[int] = set()  # those that no fork shares
        self._dense, self._own_dense = pool.memory.zeros(pool.layout.dense_bytes, "a sequence's state"), True
        pool.memory.copy(self._dense.part(0, pool.starts.size), pool.starts)
        self._table: Span | None = None  # the pages' addresses, where kernels can read them
        self._stale = True

    def addresses(self) -> tuple[int, int]:
        """Of the dense block and of the page table."""
        pool = self._pool
        self._table = self._table or pool.memory.zeros(8 * pool.table_size, "a page table")
        if self._stale:
            table = np.full(pool.table_size, pool.zeros.address, np.uint64)
            table[list(self._pages)] = [page.span.address for page in self._pages.values()]
            pool.memory.write(self._table, table)
            self._stale = False
        return self._dense.address, self._table.address

    def fork(self) -> Self:
        self._own_pages, self._own_dense = set(), False
        other = copy.copy(self)
        other._pages, other._own_pages, other._table, other._stale = dict(self._pages), set(), None, True
        return other

    def own_dense(self) -> None:
        if not self._own_dense:
            dense = self._pool.memory.zeros(self._dense.size, "a sequence's state")
            self._pool.memory.copy(dense, self._dense)
            self._dense, self._own_dense = dense, True

    def own_positions(self, first: int, count: int) -> None:
        for index in range(first // KEY_BLOCK, (first + count - 1) // KEY_BLOCK + 1):
            if index not in self._own_pages:
                page, self._stale = Page(self._pool), True
                if index in self._pages:
                    self._pool.memory.copy(page.span, self._pages[index].span)
                self._pages[index] = page
                self._own_pages.add(index)

    def truncate(self, pos: int) -> None:
        self._stale = True
        for index in [index for index in self._pages if index * KEY_BLOCK >= pos]:
            self._own_pages.discard(index)
            del self._pages[index]
        if pos // KEY_BLOCK in self._pages:
            self.own_positions(pos, 1)
            span = self._pages[pos // KEY_BLOCK].span
            contents = self._pool.memory.read(span)
            for slab in self._pool.layout.slabs.values():
                if slab.paged:
                    slab.view(contents)[0, pos % KEY_BLOCK :] = 0
            self._pool.memory.write(span, contents)

    def read(self, name: str) -> np.ndarray:
        return read_maybe_quantised(name, self._pool.layout.slabs, self._read)

    def _read(self, name: str) -> np.ndarray:
        slab = self._pool.layout.slabs[name]
        values: np.ndarray = np.zeros(slab.shape, NUMPY_TYPES[slab.dtype])

        def view(span: Span) -> np.ndarray:
            own = span.part(slab.offset, slab.size * element_size(slab.element))
            return slab._replace(offset=0).view(self._pool.memory.read(own))

        if slab.order == "plain":
            values[...] = view(self._dense)
            return values
        pages = ((index, view(page.span)[0]) for index, page in self._pages.items())
        for index, block in pages if slab.paged else enumerate(view(self._dense)):
            rows = values[index * KEY_BLOCK : (index + 1) * KEY_BLOCK]
            rows[...] = block[: len(rows)]
        return values
