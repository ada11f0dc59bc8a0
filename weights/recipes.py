"""A matrix as a lazy recipe: a source, views of it, and a format."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from lanec.base.errors import Error
from lanec.ir.affine import nominal
from lanec.ir.constants import stored_behind
from lanec.ir.formats import FORMATS, Format
from lanec.ir.graph import Range, Tensor
from lanec.ir.interpreter import Constants
from lanec.ir.ops import Broadcast, Reshape, Slice, Transpose, View

from .quantise import dequantise, quantise
from .source import CHUNK, INTEGERS, NATIVE, Source
from .views import Widened

ROW_MULTIPLE = 64  # a chunk of rows holds whole panels


@dataclass(frozen=True)
class Recipe:
    tensor: Tensor  # [n, k], or a stack [E, n, k]
    format: Format
    notices: tuple[str, ...]
    source: Source | None  # none if its values must be computed
    views: tuple[View, ...]  # of the source, which move whole blocks
    sources: Mapping[Tensor, Source]

    @property
    def shape(self) -> tuple[int, int, int]:
        *stack, rows, inputs = (size for size in self.tensor.shape if isinstance(size, int))
        return (stack[0] if stack else 1, rows, inputs)

    def chunks(self) -> Iterator[tuple[int, int, Callable[[], np.ndarray]]]:
        """For each chunk of rows: its matrix in the stack, its first row, and a job that gives it in this format."""
        stack, rows, inputs = self.shape
        step = max(1, CHUNK // inputs // ROW_MULTIPLE) * ROW_MULTIPLE
        blocks = self._blocks()
        for index in range(stack):
            matrix = blocks[index] if len(self.tensor.shape) == 3 else blocks
            for start in range(0, rows, step):
                yield index, start, partial(self._convert, matrix[start : start + step])

    def values(self) -> np.ndarray:
        """The numbers that a kernel will multiply by."""
        parts = [dequantise(rows(), self.format.name) for _, _, rows in self.chunks()]
        return np.concatenate(parts).reshape(self.shape[-len(self.tensor.shape) :])

    def _blocks(self) -> np.ndarray:
        """The matrix with one opaque element for each block."""
        if self.source is None:
            return Constants(lambda x: self.sources[x].values())[self.tensor]
        format = FORMATS[self.source.format]
        blocks = self.source.blocks().view(f"V{format.size}" if format.quantised else f"u{format.size}")
        blocks = blocks.reshape(self.source.shape) if not format.quantised else blocks
        for op in self.views:
            view = _on_blocks(op, format)
            assert view is not None
            blocks = view.meaning({}, blocks)
        return blocks

    def _convert(self, rows: np.ndarray) -> np.ndarray:
        part, stored = np.ascontiguousarray(rows).view(np.uint8), self.source.format if self.source else "f32"
        try:
            return part if stored == self.format.name else quantise(dequantise(part, stored), self.format.name)
        except Error as error:
            raise error.at(self.tensor.origin) from None


def recipe_for(tensor: Tensor, sources: Mapping[Tensor, Source], quant: str | None, formats: Collection[str]) -> Recipe:
    """`quant` is the format that was asked for, if any, and `formats` are those that the target reads."""
    views: list[View] = []
    base = tensor
    while base.initial or isinstance(base.op, View):
        views = [base.op, *views] if isinstance(base.op, View) else views
        base = base.initial or views[0].x
    source, notices = sources.get(base), []
    if (
        source
        and source.transposed
        and views
        and isinstance(views[0], Transpose)
        and views[0].axes in ((1, 0), (0, 2, 1))
    ):
        source, views = source.transposed, views[1:]
    if source and NATIVE[source.format].octets and keep_blocks(views, "q8_0"):
        if not keep_blocks(views, source.format):
            source = Widened(source, f"{source.format} matrices whose blocks a view cuts across")
        elif not quant and source.format not in formats and "q8_0" in formats:
            source = Widened(source, f"this target cannot read {source.format} matrices, so they")
    if source and source.notice:
        notices.append(source.notice)
    if source and source.format in INTEGERS:
        source = None
    if source and not keep_blocks(views, source.format):
        notices.append(
            f"a view cuts across the blocks of a {source.format} matrix ({tensor.origin}), so it is converted"
        )
        source = None
    name = source.format if source else "f32"
    if quant and any(stored_behind([tensor])):  # a matrix that the program computes, such as a filter bank, stays exact
        inputs = tensor.shape[-1]
        fitting = (x for x in (quant, FORMATS[quant].fallback) if x and inputs % FORMATS[x].block == 0)
        name = next(fitting, name)
        if name != quant and not (source and source.format == name == FORMATS[quant].fallback):
            notices.append(f"{quant} blocks do not divide rows of {inputs} weights, so those matrices are {name}")
    if name not in formats:
        notices.append(f"this target cannot read {name} matrices, so they are converted to f32")
        name = "f32"
    return Recipe(tensor, FORMATS[name], tuple(notices), source, tuple(views), sources)


def keep_blocks(views: list[View], format: str) -> bool:
    return all(_on_blocks(op, FORMATS[format]) is not None for op in views)


def _on_blocks(op: View, format: Format) -> View | None:
    """The same view of an array of blocks; none if it does not keep them whole."""
    shape, last, block = op.output.shape, len(op.output.shape) - 1, format.block
    if block == 1:
        return op
    if last < 0 or shape[-1] % block:
        return None
    match op:
        case Reshape() if format.row_scale and nominal(op.x.shape[-1]) % nominal(shape[-1]):  # several scales a row
            return None
        case Reshape() | Broadcast():
            return type(op)(op.x, (*shape[:-1], shape[-1] // block))
        case Transpose() if op.axes[-1] == last:
            return op
        case Slice() if op.axis < last:
            return op
        case Slice(range=Range(start, 1, size)) if start % block == 0:
            return Slice(op.x, op.axis, Range(start // block, 1, size // block))
    return None
