"""Packs bf16 matrices in 12 bits a weight, without loss, as `codegen/cpu/native/twelve_bits.h` describes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from lanec.base.errors import Error
from lanec.codegen.cpu.panels import PANEL, TWELVE_BITS
from lanec.codegen.cpu.toolchain import NATIVE, Toolchain, choose_instruction_set
from lanec.ir.formats import Format

from ...model.model import Model
from .native import interface, load

HEADER_BYTES = 64  # of a panel
MOST_INPUTS = 1 << 19  # an escape has 24 bits for its place in a panel
WEIGHTS_PER_ESCAPE = 512  # with fewer, patching would take the time that reading less saves
FREE_ESCAPES = 2  # more for each panel, so that chance does not decide for a small matrix


class TwelveBits:
    """A `Shrinker`."""

    name = TWELVE_BITS.name

    @classmethod
    def unless_off(cls, model: Model) -> TwelveBits | None:
        """Plain C has no byte shuffle, and would decode several times as slowly."""
        return None if "twelve_bits" in model.options.without or choose_instruction_set().name == "plain" else cls()

    def takes(self, format: Format, inputs: int) -> bool:
        return format.name == "bf16" and inputs % TWELVE_BITS.block == 0 and TWELVE_BITS.block < inputs <= MOST_INPUTS

    def panel_bytes(self, inputs: int) -> int:
        return HEADER_BYTES + PANEL * TWELVE_BITS.nbytes(inputs)

    def builds(self) -> Sequence[Callable[[], Path]]:
        toolchain = Toolchain.for_host()
        return toolchain.twelve_packer, partial(toolchain.format, self.name)

    def load(self) -> None:
        self._library = load(Toolchain.for_host().twelve_packer())
        self._ffi = _interface()

    def survey(self, rows: np.ndarray) -> tuple[int, int]:
        count, inputs, found = len(rows), rows.shape[1] // 2, self._ffi.new("int64_t[2]")
        self._library.lc_survey(self._bytes(rows), count, inputs, found)
        return count * inputs // WEIGHTS_PER_ESCAPE + -(-count // PANEL) * FREE_ESCAPES - found[0], found[1]

    def to_panels(self, rows: np.ndarray, spill: int, distance: int) -> tuple[np.ndarray, np.ndarray]:
        count, inputs = len(rows), rows.shape[1] // 2
        out = np.zeros((-(-count // PANEL), self.panel_bytes(inputs)), np.uint8), np.zeros(spill, np.uint8)
        if not self._library.lc_pack(self._bytes(rows), count, inputs, *map(self._bytes, out), spill, distance):
            raise Error("the weights changed while they were being packed", "load them again once they are written")
        return out

    def _bytes(self, array: np.ndarray) -> Any:
        return self._ffi.from_buffer("uint8_t[]", array)


@cache
def _interface() -> Any:
    interface().cdef((NATIVE / "twelve_packer.h").read_text())
    return interface()
