"""Float32 values to and from the bytes of each weight format."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from lanec.base.errors import Error
from lanec.ir.formats import FORMATS, QUANTS, Format
from lanec.ir.scalars import bf16_bits

from .decoders import DECODERS, by_package, floats_of
from .scale_search import ENCODERS

MAX_QUANTISED = 65504  # blocks keep their scales in f16
PIECE = 1 << 17  # weights handled at once: temporaries stay in the processor's cache


def quantise(values: np.ndarray, format: str) -> np.ndarray:
    """f32[..., k] to uint8[..., row bytes]."""
    traits = _traits(format)
    values = np.ascontiguousarray(values, np.float32)
    width = values.shape[-1]
    if width % traits.block:
        message = f"{format} needs rows that are a multiple of {traits.block} long, not {width}"
        raise Error(message, "choose a format with smaller blocks")
    if format == "f32":
        return values.view(np.uint8)
    encode = partial(_encode_blocks if traits.quantised else _encode_floats, format=format)
    blocks = _in_pieces(encode, values.reshape(-1, traits.block), traits.size, np.uint8)
    return blocks.reshape(*values.shape[:-1], traits.nbytes(width))


def dequantise(blocks: np.ndarray, format: str) -> np.ndarray:
    """uint8[..., row bytes] to f32[..., k]."""
    traits = _traits(format)
    blocks = np.ascontiguousarray(blocks)
    return decode_blocks(blocks, traits) if traits.quantised else floats_of(blocks, format)


def decode_blocks(blocks: np.ndarray, traits: Format) -> np.ndarray:
    """`dequantise` for a block format, or any other block type that the gguf package knows."""
    decode = DECODERS.get(traits.name, partial(by_package, name=traits.name))
    with np.errstate(all="ignore"):  # a damaged scale gives inf or NaN, as it does in a kernel
        values = _in_pieces(decode, blocks.reshape(-1, traits.size), traits.block, np.float32)
    return values.reshape(*blocks.shape[:-1], blocks.shape[-1] // traits.size * traits.block)


def _in_pieces(convert: Callable[[np.ndarray], np.ndarray], blocks: np.ndarray, width: int, dtype: type) -> np.ndarray:
    """Converts [n, any] to [n, width], with bounded temporaries."""
    result: np.ndarray = np.empty((len(blocks), width), dtype)
    step = max(1, PIECE // max(blocks.shape[1], width))
    for start in range(0, len(blocks), step):
        result[start : start + step] = convert(blocks[start : start + step]).reshape(-1, width)
    return result


def _traits(format: str) -> Format:
    if format not in FORMATS:
        raise Error(f"there is no weight format `{format}`", f"the formats are {', '.join(FORMATS)}")
    return FORMATS[format]


def _encode_floats(values: np.ndarray, format: str) -> np.ndarray:
    if format == "bf16":
        return bf16_bits(values).view(np.uint8)
    try:
        with np.errstate(over="raise"):
            return values.astype(np.float16).view(np.uint8)
    except FloatingPointError:
        raise _out_of_range(values, format) from None


def _encode_blocks(values: np.ndarray, format: str) -> np.ndarray:
    if not np.abs(values).max() <= MAX_QUANTISED:
        raise _out_of_range(values, format)
    if format in ENCODERS:
        return ENCODERS[format](values)
    if format not in QUANTS:
        raise Error(f"{format} weights can be read, but not made", "choose another `quant`")
    import gguf

    with np.errstate(all="ignore"):  # the inverse of a tiny scale overflows, but that scale is stored as 0
        return gguf.quantize(values.reshape(1, -1), gguf.GGMLQuantizationType[format.upper()])


def _out_of_range(values: np.ndarray, format: str) -> Error:
    return Error(f"{format} cannot hold a weight of size {np.abs(values).max():g}", "use bf16 or f32")
