"""Hands out blocks of memory under a budget. The pool knows nothing of what they hold."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from lanec.base.errors import Error
from lanec.weights.packing import anonymous

from .budget import Budget, Charge, OutOfMemory

SLAB_BYTES = 8 << 20  # blocks are cut from slabs, which can lie on huge pages
MOST_SLAB_BLOCKS = 64
MOST_SPARE_BYTES = 128 << 20  # spare blocks past this are released to the system


class Span(NamedTuple):
    """Some bytes of an allocation, which lasts as long as any of its spans."""

    owner: Any
    address: int
    size: int

    def part(self, offset: int, size: int) -> Span:
        return Span(self.owner, self.address + offset, size)


class Memory:
    """The host's memory. A device overrides `zeros`, `read`, `write`, `clear` and `copy`."""

    def zeros(self, size: int, purpose: str) -> Span:
        array = anonymous(size)
        return Span(array, array.ctypes.data, size)

    def read(self, span: Span) -> np.ndarray:
        start = span.address - span.owner.ctypes.data
        return span.owner[start : start + span.size]

    def write(self, span: Span, data: np.ndarray) -> None:
        self.read(span)[:] = data.view(np.uint8)

    def clear(self, span: Span) -> None:
        contents = self.read(span)
        if span.size > SLAB_BYTES and self.release(span):  # it may never be touched again, so let the system do it
            contents[: mmap.PAGESIZE] = contents[-mmap.PAGESIZE :] = 0
        else:
            contents[:] = 0

    def copy(self, to: Span, source: Span) -> None:
        self.write(to, self.read(source))

    def can_release(self, span: Span) -> bool:
        return sys.platform == "linux" and isinstance(span.owner, np.ndarray) and span.size >= 2 * mmap.PAGESIZE

    def release(self, span: Span) -> bool:
        """Lets the system take back a span's whole pages, which then read as zeros. Tells whether it did."""
        if not self.can_release(span):
            return False
        start = span.address + -span.address % mmap.PAGESIZE
        size = (span.address + span.size - start) // mmap.PAGESIZE * mmap.PAGESIZE
        return not _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


class Pool:
    """Blocks of one size. One may come back on any thread, so all that changes then is the list of spares."""

    def __init__(self, memory: Memory, size: int, budget: Budget, purpose: str) -> None:
        self.memory, self.size, self.budget, self._purpose = memory, size, budget, purpose
        self._taken = 0  # of the fresh ones
        self._fresh: list[Span] = []
        self._spare: list[Span] = []

    @property
    def in_use(self) -> int:
        return self._taken - len(self._spare)

    def take(self, contents: Span | None) -> Span:
        """Zeros, or a block that begins with `contents`."""
        reused = bool(self._spare)
        span = self._spare.pop() if reused else self._take_fresh()
        if contents is not None:
            self.memory.copy(span.part(0, contents.size), contents)
        elif reused:
            self.memory.clear(span)
        return span

    def give_back(self, span: Span) -> None:
        if (len(self._spare) + 1) * self.size > MOST_SPARE_BYTES:
            self.memory.release(span)
        self._spare.append(span)

    def _take_fresh(self) -> Span:
        if not self._fresh:
            count = max(1, min(MOST_SLAB_BLOCKS, SLAB_BYTES // max(1, self.size)))
            try:
                slab = self.memory.zeros(count * self.size, self._purpose)
            except Error as error:
                raise OutOfMemory(error.diagnostic.message, error.diagnostic.hint) from None
            self._fresh = [slab.part(index * self.size, self.size) for index in reversed(range(count))]
        self._taken += 1
        return self._fresh.pop()


class Block:
    """A block returns to its pool with the last state that holds it."""

    __slots__ = ("_charge", "_pool", "_released", "holders", "span")

    def __init__(self, pool: Pool, contents: Span | None = None) -> None:
        charge = Charge(pool.budget, pool.size)
        self.span = pool.take(contents)
        self.holders = 1  # too many costs a copy; too few would let one state write another's
        self._charge, self._pool, self._released = charge, pool, tuple[int, ...]()

    def owned(self) -> Block:
        """For a holder that is about to write: this block, or a copy of it if it is shared."""
        return self if self.holders == 1 else Block(self._pool, self.span)

    def release(self, offset: int, size: int) -> None:
        """Gives the system back a part that will not be read again. Each holder may ask."""
        if offset not in self._released and self._pool.memory.release(self.span.part(offset, size)):
            self._released += (offset,)
            self._charge.refund(size)

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if hasattr(self, "_pool") and not exiting():  # by then, this module's names may be gone
            self._pool.give_back(self.span)
