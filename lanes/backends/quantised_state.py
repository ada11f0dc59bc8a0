"""Shows the two tensors of a `q8_0` cache as the one that the program declared."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable

import numpy as np

from lanec.ir.passes.caches import BLOCK, LEVELS, SCALES, check_f16_range


def declared_names(stored: Iterable[str]) -> list[str]:
    return [name.removesuffix(LEVELS) for name in stored if not name.endswith(SCALES)]


def read_maybe_quantised(name: str, stored: Container[str], read: Callable[[str], np.ndarray]) -> np.ndarray:
    if name in stored:
        return read(name)
    levels, scales = read(name + LEVELS), read(name + SCALES)
    return levels.astype(np.float32) * np.repeat(scales, levels.shape[-1] // scales.shape[-1], axis=-1)


def write_maybe_quantised(
    name: str, values: np.ndarray, stored: Container[str], write: Callable[[str, np.ndarray], None]
) -> None:
    """A block's largest level is 127, so values that were read from such a cache get their levels and scales back."""
    if name in stored:
        return write(name, values)
    width = BLOCK if values.shape[-1] % BLOCK == 0 else values.shape[-1]
    blocks = values.reshape(*values.shape[:-1], values.shape[-1] // width, width)
    scales = np.abs(blocks).max(axis=-1, keepdims=True) / np.float32(127)
    check_f16_range(scales)
    with np.errstate(all="ignore"):
        write(name + LEVELS, np.nan_to_num(np.round(blocks / scales)).astype(np.int32).reshape(values.shape))
        return write(name + SCALES, scales[..., 0].astype(np.float16).astype(np.float32))
