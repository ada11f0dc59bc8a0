"""Lays a matrix's rows out as the GPU targets read them. A panel here is one row."""

from __future__ import annotations

import numpy as np

from lanec.ir.formats import Format

from . import octets
from .abi import FLOAT_MULTIPLE, LOAD_BYTES

PANEL = 1
STACK_ALIGNMENT = 1  # kernels find a stack's matrices by their row numbers


def panel_bytes(format: Format, inputs: int) -> int:
    if not format.quantised:
        return format.nbytes(inputs + -inputs % FLOAT_MULTIPLE)
    sizes = (inputs // format.block * size for size, _ in format.fields)
    return LOAD_BYTES * format.row_scale + sum(size + -size % LOAD_BYTES for size in sizes)


def to_panels(rows: np.ndarray, format: Format) -> np.ndarray:
    """uint8[n, row bytes] to uint8[n, panel bytes]."""
    blocks = rows.reshape(len(rows), -1, format.size)
    out = np.zeros((len(rows), panel_bytes(format, blocks.shape[1] * format.block)), np.uint8)
    start = end = 0
    if format.row_scale:
        out[:, :4], end = rows[:, -4:], LOAD_BYTES
    if format.octets:
        blocks = octets.repacked(rows, format).reshape(*blocks.shape[:2], -1)
    for size in [size for size, _ in format.fields] if format.quantised else [format.size]:
        field = blocks[..., start : start + size].reshape(len(rows), -1)
        out[:, end : end + field.shape[1]] = field
        start, end = start + size, end + field.shape[1] + -field.shape[1] % LOAD_BYTES
    return out
