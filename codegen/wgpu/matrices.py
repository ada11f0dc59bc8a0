"""How a matrix is cut into bindings, and the WGSL that reads it."""

from __future__ import annotations

from typing import NamedTuple

from lanec.base.errors import Error
from lanec.ir.formats import FORMATS
from lanec.ir.graph import Tensor, fixed_sizes

from ..abi import LOAD_BYTES
from ..printing import Lines, scoped
from ..rows import panel_bytes

# The operands of each format's `lc_unpack_…`, as indices of a row's pairs of words.
PAIRS = {
    "f32": ("4 * chunk", "4 * chunk + 1", "4 * chunk + 2", "4 * chunk + 3"),
    "f16": ("2 * chunk", "2 * chunk + 1"),
    "bf16": ("2 * chunk", "2 * chunk + 1"),
    "q8_0": ("chunk >> 4u", "{levels} + chunk"),
    "q4_0": ("chunk >> 4u", "{levels} + (chunk >> 2u) * 2 + (chunk & 1)"),
}


class Matrix(NamedTuple):
    """A matrix, or a stack as one tall matrix. Each binding holds a piece of `piece_rows` whole rows."""

    format: str
    inputs: int
    piece_rows: int
    pieces: int

    @staticmethod
    def of(tensor: Tensor, format: str, binding_bytes: int) -> Matrix:
        inputs = fixed_sizes(tensor.shape)[-1]
        fitting = binding_bytes // panel_bytes(FORMATS[format], inputs)
        if not fitting:
            message = f"a row of `{tensor.name}` is larger than the adapter's bindings of {binding_bytes:,} bytes"
            raise Error(message, "use `quant`, or another target", tensor.origin)
        return Matrix(format, inputs, fitting, -(-tensor.row_size // inputs // fitting))

    @property
    def row_bytes(self) -> int:
        return panel_bytes(FORMATS[self.format], self.inputs)

    def reader(self, number: int, first_binding: int) -> Lines:
        """Declares its bindings, and `lc_matrix<number>`, which gives a chunk of a row."""
        scale_bytes = 2 * (self.inputs // FORMATS[self.format].block)
        pairs = [index.format(levels=(scale_bytes + -scale_bytes % LOAD_BYTES) // 8) for index in PAIRS[self.format]]
        lines, body = [], []
        for piece in range(self.pieces):
            name = f"piece{first_binding + piece}"
            lines.append(f"@group(1) @binding({first_binding + piece}) var<storage, read> {name}: array<vec2u>;")
            operands = [f"{name}[at + ({index})]" for index in pairs] + ["chunk"] * FORMATS[self.format].quantised
            read = [
                f"let at = (row - {piece * self.piece_rows}) * {self.row_bytes // 8};",
                f"return lc_unpack_{self.format}({', '.join(operands)});",
            ]
            body += read if piece == self.pieces - 1 else scoped(f"if row < {(piece + 1) * self.piece_rows}", read)
        return lines + scoped(f"fn lc_matrix{number}(row: i32, chunk: i32) -> Chunk", body)
