"""Streams matrices and constants into blobs: files in the build cache that are then mapped, or plain memory."""

from __future__ import annotations

import mmap
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from lanec.base import cache
from lanec.base.errors import Error
from lanec.base.progress import progress
from lanec.ir.constants import RecipeKeys
from lanec.ir.formats import Format

from .recipes import Recipe

LINE = 64  # of the CPU's caches
PAGE = 4096  # each matrix starts on one
MOST_THREADS = 16  # that pack; each holds a chunk
HUGE_PAGE = 2 << 20
Pieces = Callable[[], Iterable[tuple[int, np.ndarray]]]  # rising offsets, and what lies there
Spills = list[list[int]]  # for each matrix of a stack, the bytes that each of its chunks spills
T = TypeVar("T")


class Panels(Protocol):
    """How a target lays out a matrix's rows: `codegen.cpu.panels` or `codegen.rows`."""

    PANEL: int  # rows
    STACK_ALIGNMENT: int  # bytes, for each matrix of a stack that is at least this large

    def panel_bytes(self, format: Format, inputs: int) -> int: ...

    def to_panels(self, rows: np.ndarray, format: Format) -> np.ndarray: ...


class Shrinker(Protocol):
    """A smaller layout of the same panels that loses nothing. What a panel cannot hold spills past the last one."""

    name: str

    def takes(self, format: Format, inputs: int) -> bool: ...

    def panel_bytes(self, inputs: int) -> int: ...

    def builds(self) -> Sequence[Callable[[], Path]]:
        """Jobs that each make a cache entry that shrunk matrices need."""

    def load(self) -> None:
        """Comes before the two methods below, which threads may call side by side."""

    def survey(self, rows: np.ndarray) -> tuple[int, int]:
        """How many escapes the rows could still take, which is negative if they have too many; and their spill."""

    def to_panels(self, rows: np.ndarray, spill: int, distance: int) -> tuple[np.ndarray, np.ndarray]:
        """The panels, and their spill, which will lie `distance` bytes from them."""


class Packed(NamedTuple):
    format: str
    offset: int
    panel_bytes: int
    stack_bytes: int  # from one matrix of a stack to the next
    size: int
    layout: str  # the format again, or a shrinker's name
    bytes_per_weight: float  # that a matmul reads


class Placed(NamedTuple):
    """A matrix to pack."""

    recipe: Recipe
    place: Packed
    spills: Spills | None  # if it is shrunk


def keys_of(recipes: Sequence[Recipe]) -> list[str]:
    """Recipes with equal keys share storage."""
    keys = RecipeKeys(lambda x: recipes[0].sources[x].key if x.sources else None)
    return [f"{keys[recipe.tensor]} {recipe.format}" for recipe in recipes]


def survey(recipes: Mapping[str, Recipe], shrinker: Shrinker, threads: int) -> dict[str, Spills]:
    """Reads matrices that a shrinker takes, and gives the spills of those whose values suit it."""

    def look(key: str, index: int, rows: Callable[[], np.ndarray]) -> tuple[str, int, int, int, int]:
        chunk = rows()
        return key, index, chunk.nbytes, *shrinker.survey(chunk)

    spills: dict[str, Spills] = {key: [[] for _ in range(x.shape[0])] for key, x in recipes.items()}
    slack = dict.fromkeys(recipes, 0)
    jobs = (partial(look, key, index, rows) for key, x in recipes.items() for index, _, rows in x.chunks())
    with progress("Surveying weights", sum(x.format.nbytes(x.tensor.row_size) for x in recipes.values())) as advance:
        for key, index, size, spare, spill in _side_by_side(jobs, threads):
            slack[key] += spare
            spills[key][index].append(spill)
            advance(size)
    return {key: spills[key] for key in recipes if slack[key] >= 0}


def lay_out(
    recipes: Mapping[str, Recipe], panels: Panels, shrinker: Shrinker | None, shrunk: Mapping[str, Spills]
) -> dict[str, Placed]:
    placed, end = {}, 0
    for key, recipe in recipes.items():
        (stack, rows, inputs), format, spills = recipe.shape, recipe.format, shrunk.get(key)
        layout, panel, most, rate = format.name, panels.panel_bytes(format, inputs), 0, format.size / format.block
        if shrinker and spills is not None:
            layout, panel, most = shrinker.name, shrinker.panel_bytes(inputs), max(map(sum, spills))
            rate = (panel / panels.PANEL + sum(map(sum, spills)) / (stack * rows)) / inputs
        each = panel * -(-rows // panels.PANEL) + most + -most % LINE
        each += -each % panels.STACK_ALIGNMENT * (each >= panels.STACK_ALIGNMENT)
        placed[key] = Placed(recipe, Packed(format.name, end, panel, each, each * stack, layout, rate), spills)
        end += each * stack + -(each * stack) % PAGE
    return placed


def panels_of(
    matrices: Sequence[Placed], panels: Panels, shrinker: Shrinker | None, threads: int
) -> Iterator[tuple[int, np.ndarray]]:
    def plain(offset: int, rows: Callable[[], np.ndarray], format: Format) -> list[tuple[int, np.ndarray]]:
        return [(offset, panels.to_panels(rows(), format))]

    def shrunk(offset: int, rows: Callable[[], np.ndarray], spill: int, place: int) -> list[tuple[int, np.ndarray]]:
        assert shrinker
        return list(zip((offset, place), shrinker.to_panels(rows(), spill, place - offset), strict=True))

    def jobs(x: Recipe, at: Packed, spills: Spills | None) -> Iterator[Callable[[], list[tuple[int, np.ndarray]]]]:
        for index, chunks in groupby(x.chunks(), lambda chunk: chunk[0]):
            start = at.offset + index * at.stack_bytes
            end = start + -(-x.shape[1] // panels.PANEL) * at.panel_bytes
            for number, (_, first, rows) in enumerate(chunks):
                offset = start + first // panels.PANEL * at.panel_bytes
                if spills is None:
                    yield partial(plain, offset, rows, x.format)
                else:
                    yield partial(shrunk, offset, rows, spills[index][number], end)
                    end += spills[index][number]

    waiting = deque[tuple[int, np.ndarray]]()  # spills, until the panels before them are out
    with progress("Packing weights", sum(x.place.size for x in matrices)) as advance:
        for (offset, packed), *spill in _side_by_side((job for x in matrices for job in jobs(*x)), threads):
            while waiting and waiting[0][0] <= offset:
                yield waiting.popleft()
            yield offset, packed
            waiting += spill
            advance(packed.nbytes)
    yield from waiting


def _side_by_side(jobs: Iterator[Callable[[], T]], threads: int) -> Iterator[T]:
    """Results in order. NumPy and C work without the GIL; jobs start only a few ahead of their use, to bound memory."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(threads := min(threads, MOST_THREADS)) as pool:
        started = deque(map(pool.submit, islice(jobs, threads)))
        while started:
            started.extend(map(pool.submit, islice(jobs, 1)))
            yield started.popleft().result()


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
