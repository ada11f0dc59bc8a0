"""Shows the two tensors of a `q8_0` cache as the one that the program declared."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable

import numpy as np

from lanec.ir.passes.caches import LEVELS, SCALES


def declared_names(stored: Iterable[str]) -> list[str]:
    return [name.removesuffix(LEVELS) for name in stored if not name.endswith(SCALES)]


def read_maybe_quantised(name: str, stored: Container[str], read: Callable[[str], np.ndarray]) -> np.ndarray:
    if name in stored:
        return read(name)
    levels, scales = read(name + LEVELS), read(name + SCALES)
    return levels.astype(np.float32) * np.repeat(scales, levels.shape[-1] // scales.shape[-1], axis=-1)
