"""Interleaves a matrix's rows into the panels that `native/formats.h` reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from lanec.ir.formats import Format

from .. import abi, octets
from .reordering import REORDERED

PANEL = abi.PANEL  # rows
STACK_ALIGNMENT = 4096  # experts start on page boundaries
UNITS = {0: np.uint32, 1: np.uint8, 2: np.uint16, 4: np.uint32}
TWELVE_BITS = Format("bf16_12", 8, 12)  # no file holds this: it is a layout of bf16, in `native/twelve_bits.h`


def panel_bytes(format: Format, inputs: int) -> int:
    block = block_bytes(format)
    blocks = inputs // format.block if format.quantised else -(-inputs // 2)
    return PANEL * (blocks * block + 4 * format.row_scale)


def to_panels(rows: np.ndarray, format: Format) -> np.ndarray:
    """uint8[n, row bytes] to uint8[panels, ...]. Missing rows, and a last odd weight's partner, are zeros."""
    if not format.octets:
        return _interleaved(rows, format, *REORDERED.get(format.name, (np.asarray, format.fields)))
    factors, (side, _), words = format.fields
    fields = (factors, (side - side % 4, 4), (side % 4, 1), words)
    panels = _interleaved(octets.repacked(rows, format), format, np.asarray, fields)
    if not format.row_scale:
        return panels
    scales = np.pad(rows[:, -4:], [(0, -len(rows) % PANEL), (0, 0)])
    return np.concatenate([x.reshape(len(panels), -1) for x in (panels, scales)], axis=1)


def _interleaved(
    rows: np.ndarray, format: Format, reorder: Callable[[np.ndarray], np.ndarray], fields: Sequence[tuple[int, int]]
) -> np.ndarray:
    block = block_bytes(format)
    padding = (-rows.shape[0] % PANEL, -rows.shape[1] % block)
    rows = np.pad(rows, [(0, size) for size in padding]) if any(padding) else np.ascontiguousarray(rows)
    blocks = reorder(rows.reshape(len(rows) // PANEL, PANEL, -1, block))
    panels = np.empty((len(blocks), blocks.shape[2], PANEL * block), np.uint8)
    start = 0
    for size, unit in fields:
        field = blocks[..., start : start + size]
        units = (field if unit else _spread_bits(field)).view(UNITS[unit])
        place = panels[..., PANEL * start : PANEL * (start + size)].view(UNITS[unit])
        place.reshape(*place.shape[:2], -1, PANEL)[...] = units.transpose(0, 2, 3, 1)
        start += size
    return panels


def block_bytes(format: Format) -> int:
    return sum(size for size, _ in format.fields)


def _spread_bits(words: np.ndarray) -> np.ndarray:
    """Moves bit 4 j + b of each 4-byte word to bit j of byte b."""
    bits = np.unpackbits(words, axis=-1, bitorder="little").reshape(*words.shape[:-1], 8, 4)
    return np.packbits(bits.swapaxes(-1, -2).reshape(*words.shape[:-1], 32), axis=-1, bitorder="little")
