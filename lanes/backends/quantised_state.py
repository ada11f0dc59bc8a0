"""Shows the two tensors of a `q8_0` cache as the one that the program declared."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from lanec.ir.formats import CACHE_BLOCK, PartNames, check_f16_range


def declared_names(stored: Iterable[str], quantised: PartNames) -> list[str]:
    caches = {part: name for name, parts in quantised.items() for part in parts}
    return list(dict.fromkeys(caches.get(name, name) for name in stored))


def read_maybe_quantised(name: str, quantised: PartNames, read: Callable[[str], np.ndarray]) -> np.ndarray:
    if name not in quantised:
        return read(name)
    levels, scales = map(read, quantised[name])
    return levels.astype(np.float32) * np.repeat(scales, levels.shape[-1] // scales.shape[-1], axis=-1)


def write_maybe_quantised(
    name: str, values: np.ndarray, quantised: PartNames, write: Callable[[str, np.ndarray], None]
) -> None:
    """A block's largest level is 127, so values that were read from such a cache get their levels and scales back."""
    if name not in quantised:
        return write(name, values)
    width = CACHE_BLOCK if values.shape[-1] % CACHE_BLOCK == 0 else values.shape[-1]
    blocks = values.reshape(*values.shape[:-1], values.shape[-1] // width, width)
    scales = np.abs(blocks).max(axis=-1, keepdims=True) / np.float32(127)
    check_f16_range(scales)
    with np.errstate(all="ignore"):
        write(quantised[name][0], np.nan_to_num(np.round(blocks / scales)).astype(np.int32).reshape(values.shape))
        return write(quantised[name][1], scales[..., 0].astype(np.float16).astype(np.float32))
