"""Streams matrices and constants into blobs: files in the build cache that are then mapped, or plain memory."""

from __future__ import annotations

import mmap
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from lanec.base import cache
from lanec.base.errors import Error
from lanec.base.progress import progress
from lanec.ir.constants import RecipeKeys
from lanec.ir.formats import Format

from .recipes import Recipe

PAGE = 4096  # each matrix starts on one
MOST_THREADS = 16  # that pack; each holds a chunk
HUGE_PAGE = 2 << 20
Pieces = Callable[[], Iterable[tuple[int, np.ndarray]]]  # rising offsets, and what lies there


class Panels(Protocol):
    """How a target lays out a matrix's rows: `codegen.cpu.panels` or `codegen.rows`."""

    PANEL: int  # rows
    STACK_ALIGNMENT: int  # bytes, for each matrix of a stack that is at least this large

    def panel_bytes(self, format: Format, inputs: int) -> int: ...

    def to_panels(self, rows: np.ndarray, format: Format) -> np.ndarray: ...


class Packed(NamedTuple):
    format: str
    offset: int
    panel_bytes: int
    stack_bytes: int  # from one matrix of a stack to the next
    size: int


def lay_out(recipes: Sequence[Recipe], panels: Panels) -> tuple[list[Packed], dict[str, tuple[Recipe, Packed]]]:
    """Where each matrix lies, and the distinct ones by key. Equal recipes share storage."""
    distinct: dict[str, tuple[Recipe, Packed]] = {}
    keys = RecipeKeys(lambda x: recipes[0].sources[x].key if x.sources else None)
    places, end = [], 0
    for recipe in recipes:
        key = f"{keys[recipe.tensor]} {recipe.format}"
        if key not in distinct:
            stack, rows, inputs = recipe.shape
            panel = panels.panel_bytes(recipe.format, inputs)
            each = panel * -(-rows // panels.PANEL)
            each += -each % panels.STACK_ALIGNMENT * (each >= panels.STACK_ALIGNMENT)
            distinct[key] = recipe, Packed(recipe.format.name, end, panel, each, each * stack)
            end += each * stack + -(each * stack) % PAGE
        places.append(distinct[key][1])
    return places, distinct


def panels_of(
    matrices: Sequence[tuple[Recipe, Packed]], panels: Panels, threads: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Chunks are converted side by side, since NumPy does that without the GIL, and only a few ahead of their use."""
    from concurrent.futures import ThreadPoolExecutor

    def pack(offset: int, rows: Callable[[], np.ndarray], format: Format) -> tuple[int, np.ndarray]:
        return offset, panels.to_panels(rows(), format)

    threads, total = min(threads, MOST_THREADS), sum(place.size for _, place in matrices)
    with progress("Packing weights", total) as advance, ThreadPoolExecutor(threads) as pool:
        jobs = (
            pool.submit(
                pack, at.offset + index * at.stack_bytes + first // panels.PANEL * at.panel_bytes, rows, x.format
            )
            for x, at in matrices
            for index, first, rows in x.chunks()
        )
        started = deque(islice(jobs, threads))
        while started:
            started.extend(islice(jobs, 1))
            offset, packed = started.popleft().result()
            yield offset, packed
            advance(packed.nbytes)


def anonymous(size: int) -> np.ndarray:
    """Zeroed memory that costs nothing until it is touched, on huge pages if it is large and the system has them."""
    if size < HUGE_PAGE:
        memory = np.zeros(size + 64, np.uint8)
        return memory[-memory.ctypes.data % 64 :][:size]
    try:
        mapping = mmap.mmap(-1, size + -size % HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise Error(f"cannot allocate {size / 2**20:,.0f} MiB", "lower `context`, or use smaller weights") from None
    cache.ask_for_huge_pages(mapping)
    return np.frombuffer(mapping, np.uint8, size)


def blob_in_memory(size: int, pieces: Pieces) -> np.ndarray:
    memory = anonymous(size)
    for offset, piece in pieces():
        memory[offset : offset + piece.nbytes] = bytes_of(piece)
    return memory


def bytes_of(piece: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(piece).reshape(-1).view(np.uint8)


def blob_in_cache(name: str, size: int, pieces: Pieces) -> Path:
    def write(path: Path) -> None:
        """Whole huge pages at a time, which Linux then keeps, and maps, as such."""
        page, start = np.zeros(HUGE_PAGE, np.uint8), 0
        with path.open("wb") as file:
            for offset, piece in pieces():
                data = bytes_of(piece)
                assert offset >= start or not len(data)
                while len(data):
                    if offset >= start + HUGE_PAGE:
                        file.write(page.data)
                        page[:], start = 0, file.seek(offset - offset % HUGE_PAGE)
                    count = min(len(data), start + HUGE_PAGE - offset)
                    page[offset - start :][:count] = data[:count]
                    offset, data = offset + count, data[count:]
            file.write(page[: size - start].data)
            file.truncate(max(1, size))

    return cache.entry(name, write)


def mapped(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    cache.ask_for_huge_pages(mapping)
    return np.frombuffer(mapping, np.uint8)
