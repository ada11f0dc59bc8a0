"""State in memory: a dense block, pages for the KV cache and other state that grows, and a read-only block.

All are copy-on-write. The read-only block holds what decoding never writes, so forks go on sharing it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Self

import numpy as np

from lanec.ir.formats import KEY_BLOCK, check_f16_range
from lanec.ir.graph import NUMPY_TYPES
from lanec.ir.kernels.storage import Slab, StateLayout, element_size

from .base import State
from .budget import Budget
from .pool import Block, Memory, Pool, Span
from .quantised_state import read_maybe_quantised, write_maybe_quantised


class PagePool:
    """What a lane's states share. A page holds `KEY_BLOCK` positions of every paged tensor."""

    def __init__(self, memory: Memory, layout: StateLayout, starts: Span) -> None:
        self.memory, self.layout, budget = memory, layout, Budget()
        self.starts = starts  # the dense block's starting contents, as far as they are not zeros
        self.zeros = memory.zeros(layout.page_bytes, "a page of state")  # what every unwritten page reads as
        self.table_size = layout.pages if layout.page_bytes or layout.read_only_bytes else 1
        self.table_size += bool(layout.read_only_bytes)
        self.read_only = Pool(memory, layout.read_only_bytes, budget, "a sequence's state")
        self.unwritten = memory.zeros(layout.read_only_bytes, "state") if layout.read_only_bytes else self.zeros
        self.pages = Pool(memory, layout.page_bytes, budget, "pages of state")
        self.dense = Pool(memory, layout.dense_bytes, budget, "a sequence's state")
        paged = [slab for slab in layout.slabs.values() if slab.paged]
        self._series = _series(paged)
        self._compressed = {(slab.every, slab.shape[0] - 1) for slab in paged if slab.every > 1}
        fleeting = [slab for slab in paged if slab.fleeting]
        self.fleeting = _extent(fleeting) if fleeting else None
        sizes = {slab.window for slab in paged if not slab.fleeting}
        self.longest = 0 if None in sizes else max(filter(None, sizes), default=0)  # behind it, whole pages go
        self.windows: dict[int, tuple[int, int]] = {}  # for each window that frees memory, its bytes in a page
        for window in filter(None, sizes):
            extent = _extent([slab for slab in paged if slab.window == window])
            if window == self.longest or memory.can_release(self.zeros.part(*extent)):
                self.windows[window] = extent

    def earlier_pages(self, pos: int) -> set[int]:
        """Those with a compressed cache's row that a call at `pos` may write. A call that fails writes the last."""
        return {min(pos // every, last) * every // KEY_BLOCK for every, last in self._compressed}

    def clear_rows(self, page: Span, index: int, pos: int, end: int) -> None:
        """Clears the rows of a page that calls from `pos` on write. None has come at `end` or later."""
        contents = self.memory.read(page)
        for slab, count, apart, run in self._series:
            block, first = slab.block_rows * run, slab.rows_in(index).start
            shape = count, (_end(slab) - slab.offset) // block, slab.block_rows
            kind = np.dtype(f"u{run}" if run in (1, 2, 4, 8) else f"V{run}")
            rows = np.ndarray(shape, kind, contents, slab.offset, (apart, block, run))
            last = end - first if slab.every == 1 else None
            rows[..., max(0, pos // slab.every - first) : last] = np.zeros((), kind)
        self.memory.write(page, contents)


def _series(slabs: list[Slab]) -> list[tuple[Slab, int, int, int]]:
    """Like slabs at even distances, as equal layers give: the first, their number, the distance, and its `_row_run`."""
    series: dict[Slab, list[list[int]]] = {}
    for slab in sorted(slabs, key=lambda slab: slab.offset):
        lists = series.setdefault(slab._replace(offset=0), [[]])
        if len(last := lists[-1]) > 1 and slab.offset - last[-1] != last[1] - last[0]:
            lists.append([])
        lists[-1].append(slab.offset)
    return [
        (slab._replace(offset=offsets[0]), len(offsets), offsets[:2][-1] - offsets[0], _row_run(slab))
        for slab, lists in series.items()
        for offsets in lists
    ]


def _end(slab: Slab) -> int:
    return slab.offset + slab.size * element_size(slab.element)


def _extent(slabs: list[Slab]) -> tuple[int, int]:
    """The offset and the size of slabs that lie together."""
    start = min(slab.offset for slab in slabs)
    return start, max(map(_end, slabs)) - start


def _row_run(slab: Slab) -> int:
    """The bytes of one position that lie together."""
    view = slab._replace(offset=0).view(np.empty(_end(slab) - slab.offset, np.uint8))
    return view.strides[1] if slab.block_rows > 1 else view.nbytes


class PagedState(State):
    def __init__(self, pool: PagePool, dense: Block | None = None) -> None:
        self._pool = pool
        self._pages: dict[int, Block] = {}
        self.dense = dense or Block(pool.dense)
        self._read_only: Block | None = None  # none until it is written
        if dense is None:
            pool.memory.copy(self.dense.span.part(0, pool.starts.size), pool.starts)
        self._table: Span | None = None  # the pages' addresses, where kernels can read them
        self._changed: set[int] = set()  # the entries of the table that are out of date
        self._end = 0  # no row from here on has been written, and no page begins here or later
        self._cut: int | None = None  # the rest of this row's page is still to be cleared, which may need a copy
        self._fled = 0  # the pages whose fleeting rows have been released
        self._freed = dict.fromkeys(pool.windows, 0)  # pages, for each window

    def __del__(self) -> None:
        for block in self._blocks() if hasattr(self, "_freed") else ():
            block.holders -= 1

    def _blocks(self) -> list[Block]:
        return [block for block in (self.dense, self._read_only, *self._pages.values()) if block]

    def _block_of(self, slab: Slab) -> Span:
        return self._read_only_span() if slab.read_only else self.dense.span

    def _read_only_span(self) -> Span:
        return self._read_only.span if self._read_only else self._pool.unwritten

    @property
    def size(self) -> int:
        pool = self._pool
        return pool.dense.size + bool(self._read_only) * pool.read_only.size + len(self._pages) * pool.pages.size

    def addresses(self) -> tuple[int, int]:
        """The addresses of the dense block and of the page table."""
        pool = self._pool
        if self._cut is not None:
            self._finish_cut()
        if self._table is None:
            table = pool.memory.zeros(8 * pool.table_size, "a page table")
            self._write_entries(table, 0, pool.table_size, self._pages)
            self._table = table
        elif self._changed:
            first, end = min(self._changed), max(self._changed) + 1
            self._write_entries(self._table, first, end, self._pages.keys() & range(first, end))
        return self.dense.span.address, self._table.address

    def _write_entries(self, table: Span, first: int, end: int, held: Collection[int]) -> None:
        """`held` are the allocated pages among the entries. The last entry is the read-only block's, if any."""
        pool = self._pool
        entries = np.full(end - first, pool.zeros.address, np.uint64)
        entries[[index - first for index in held]] = [self._pages[index].span.address for index in held]
        if pool.layout.read_only_bytes and end == pool.table_size:
            entries[-1] = self._read_only_span().address
        pool.memory.write(table.part(8 * first, entries.nbytes), entries)
        self._changed.clear()

    def fork(self) -> Self:
        for block in self._blocks():
            block.holders += 1
        other = type(self)(self._pool, self.dense)
        other._pages, other._freed, other._end, other._cut = dict(self._pages), dict(self._freed), self._end, self._cut
        other.floor, other.in_order, other._read_only = self.floor, self.in_order, self._read_only
        other._fled = self._fled
        return other

    def own_dense(self) -> None:
        if self.dense.holders > 1:
            shared, self.dense = self.dense, self.dense.owned()
            shared.holders -= shared is not self.dense

    def own_read_only(self) -> None:
        shared = self._read_only
        self._changed.add(self._pool.table_size - 1)
        self._read_only = shared.owned() if shared else Block(self._pool.read_only)
        if shared:
            shared.holders -= shared is not self._read_only

    def own_positions(self, first: int, count: int) -> None:
        if self._freed and self.in_order:
            self._free_behind(first)
        if self._pool.fleeting:
            self._release_fleeting(first // KEY_BLOCK - 1, *self._pool.fleeting)
        self._finish_cut()
        self._end = max(self._end, first + count)
        for index in range(first // KEY_BLOCK, (first + count - 1) // KEY_BLOCK + 1):
            self._own_page(index)
        for index in self._pool.earlier_pages(first):
            self._own_page(index)

    def truncate(self, pos: int) -> None:
        for index in self._pages.keys() & range(-(-pos // KEY_BLOCK), -(-self._end // KEY_BLOCK)):
            self._drop_page(index)
        self._cut = pos if self._cut is None else min(pos, self._cut)
        self._fled = min(self._fled, pos // KEY_BLOCK)

    def read(self, name: str) -> np.ndarray:
        return read_maybe_quantised(name, self._pool.layout.quantised, self._read)

    def blocks(self, name: str) -> Iterator[np.ndarray]:
        if not (slab := self._pool.layout.slabs[name]).paged:
            yield self._stored(slab)
            return
        for index in sorted(self._pages, reverse=True):
            yield self._view(slab, self._pages[index].span)[2][0]

    def rows(self, name: str) -> int | None:
        layout = self._pool.layout
        slab = layout.slabs[name := layout.quantised.get(name, (name,))[0]]
        return -(-self._end // slab.every) if slab.paged and name not in layout.position_axes else None

    def write(self, name: str, values: np.ndarray) -> None:
        write_maybe_quantised(name, values, self._pool.layout.quantised, self._write)

    def _own_page(self, index: int) -> Span:
        shared = self._pages.get(index)
        if shared is None or shared.holders > 1:
            self._changed.add(index)
            self._pages[index] = shared.owned() if shared else Block(self._pool.pages)
            if shared:
                shared.holders -= shared is not self._pages[index]
        return self._pages[index].span

    def _drop_page(self, index: int) -> None:
        self._changed.add(index)
        self._pages.pop(index).holders -= 1

    def _finish_cut(self) -> None:
        if self._cut is not None:
            pages = {self._cut // KEY_BLOCK, *self._pool.earlier_pages(self._cut)} if self._cut < self._end else ()
            for index in self._pages.keys() & pages:
                self._pool.clear_rows(self._own_page(index), index, self._cut, self._end)
            self._end, self._cut = min(self._end, self._cut), None

    def _free_behind(self, pos: int) -> None:
        """One page more than a window is kept, so that a short rollback never has to replay."""
        pool = self._pool
        for window, freed in self._freed.items():
            if (count := (pos - window + 1) // KEY_BLOCK - 1) <= freed:
                continue
            self._freed[window], self.floor = count, max(self.floor, count * KEY_BLOCK + window - 1)
            for index in self._pages.keys() & range(freed, count):
                if window == pool.longest:
                    self._drop_page(index)
                elif self._pages[index].holders == 1:
                    self._pages[index].release(*pool.windows[window])

    def _release_fleeting(self, count: int, offset: int, size: int) -> None:
        """Of shared pages too, and with no `floor`: a sequence that returns there only drafts from a row of zeros."""
        if count > self._fled:
            for index in self._pages.keys() & range(self._fled, count):
                self._pages[index].release(offset, size)
            self._fled = count

    def _view(self, slab: Slab, block: Span) -> tuple[Span, np.ndarray, np.ndarray]:
        """A tensor's part of a block, its bytes on the host, and those as the tensor."""
        span = block.part(slab.offset, _end(slab) - slab.offset)
        contents = self._pool.memory.read(span)
        return span, contents, slab._replace(offset=0).view(contents)

    def _read(self, name: str) -> np.ndarray:
        values, axis = self._stored(self._pool.layout.slabs[name]), self._pool.layout.position_axes.get(name)
        return np.ascontiguousarray(np.moveaxis(values, 0, axis)) if axis else values

    def _stored(self, slab: Slab) -> np.ndarray:
        values: np.ndarray = np.zeros(slab.shape, NUMPY_TYPES[slab.dtype])
        if slab.order == "plain":
            values[...] = self._view(slab, self._block_of(slab))[2].reshape(slab.shape)
            return values
        first = self._freed.get(slab.window or 0, 0)
        pages = ((index, self._view(slab, page.span)[2][0]) for index, page in self._pages.items() if index >= first)
        seen = values[: self._cut // slab.every] if slab.paged and self._cut is not None else values
        for index, block in pages if slab.paged else enumerate(self._view(slab, self._block_of(slab))[2]):
            rows = seen[slab.rows_in(index).start : slab.rows_in(index).stop]
            rows[...] = block[: len(rows)]
        return values

    def _write(self, name: str, values: np.ndarray) -> None:
        slab, memory = self._pool.layout.slabs[name], self._pool.memory
        if axis := self._pool.layout.position_axes.get(name):
            values = np.ascontiguousarray(np.moveaxis(values, axis, 0))
        if slab.element == "f16":
            check_f16_range(values)
        end = (len(values) - 1) * slab.every + 1 if slab.order != "plain" else 0
        blocks = [values[rows.start : rows.stop] for rows in map(slab.rows_in, range(-(-end // KEY_BLOCK)))]
        if slab.paged:
            self._end = max(self._end, len(values) * slab.every)
            for index, rows in enumerate(blocks):
                if rows.view(np.uint8).any():  # a page behind a window is not brought back
                    span, contents, view = self._view(slab, self._own_page(index))
                    view[0][tuple(map(slice, rows.shape))] = rows
                    memory.write(span, contents)
            return
        (self.own_read_only if slab.read_only else self.own_dense)()
        span, contents, view = self._view(slab, self._block_of(slab))
        if slab.order == "plain":
            whole = np.array(view).reshape(slab.shape)
            whole[tuple(map(slice, values.shape))] = values
            view[...] = whole.reshape(view.shape)
        for index, rows in enumerate(blocks):
            view[index][tuple(map(slice, rows.shape))] = rows
        memory.write(span, contents)
