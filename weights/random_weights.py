"""Weights that depend on nothing but their names, for tests and for timing a model without its checkpoint."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from math import sqrt
from typing import Any, cast

import numpy as np

from lanec.ir.formats import FORMATS, QUANTS
from lanec.ir.graph import Tensor

from .names import aliases
from .quantise import dequantise, quantise
from .source import INTEGERS, Source
from .text_files import bundled

DRAWN_BLOCKS, KEPT_BLOCKS = 4096, 64
VECTOR_SPREAD = 0.1
FORMAT_OF_DTYPE = {"bfloat16": "bf16", "bf16": "bf16", "float16": "f16", "f16": "f16"}


class Random(Source):
    """Uniform values: a matrix keeps its input's variance, a vector is near 1, and integers are 0 or 1."""

    def __init__(self, name: str, shape: tuple[int, ...], format: str) -> None:
        super().__init__(f"{name}: {format}{list(shape)}", shape, format)
        self.seed = int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:16], "little")

    def _read(self, start: int, stop: int) -> np.ndarray:
        # One raw draw a weight, so that any range can be made alone, and on any version of NumPy.
        generator = np.random.PCG64(self.seed).advance(start * self.entry_size)
        bits = generator.random_raw((stop - start) * self.entry_size).view(np.int32)[1::2]
        if self.format in INTEGERS:
            return (bits & 1).astype(INTEGERS[self.format]).view(np.uint8)
        values = bits.astype(np.float32) * np.float32(2.0**-31)
        if len(self.shape) < 2:
            return quantise(1 + VECTOR_SPREAD * values, self.format)
        return quantise(values * sqrt(3 / self.shape[-1]), self.format)


def random_rows(format: str, count: int, inputs: int) -> np.ndarray:
    """uint8[count, row bytes]. A format that lanec cannot make gets drawn blocks whose weights have a fitting size."""
    if format in QUANTS:
        return Random(format, (count, inputs), format).blocks()
    random, traits = np.random.default_rng(0), FORMATS[format]
    blocks = random.integers(256, size=(DRAWN_BLOCKS, traits.size), dtype=np.uint8)
    if traits.grouped and traits.grouped.codes == "uint4":
        blocks[:, traits.fields[0][0]] &= 15  # the zero point
    if traits.row_scale:
        blocks[:, -4:] = np.array([inputs**-0.5], np.float32).view(np.uint8)
    with np.errstate(all="ignore"):
        misfits = np.abs(np.log(np.square(dequantise(blocks, format)).mean(1) * inputs))
    return blocks[random.choice(misfits.argsort()[:KEPT_BLOCKS], (count, inputs // traits.block))].reshape(count, -1)


def random_sources(tensors: Sequence[Tensor], config: Mapping[str, Any]) -> dict[Tensor, Source]:
    by_name = {tensor.sources[0]: tensor for tensor in tensors}
    return {tensor: random_source(tensor, config, _name(tensor, by_name, config)) for tensor in tensors}


def _name(tensor: Tensor, by_name: Mapping[str, Tensor], config: Mapping[str, Any]) -> str:
    """A head and the embedding that it is tied to go by one name, as in a checkpoint that stores only one."""
    own, tied, rules = tensor.sources[0], config.get("tie_word_embeddings"), bundled("names.json")
    mutual = [name for name in tensor.sources if name in by_name and own in by_name[name].sources]
    if tied is not False and len(mutual) > 1:
        return min(mutual, key=lambda name: (name in rules["heads"], name))
    if tied is not True:
        return own
    if len(tensor.sources) == 1 and own in rules["heads"]:
        embeddings = (by_name[name] for each in rules["embeddings"] for name in aliases(each) if name in by_name)
        return next(embeddings, tensor).sources[-1]
    return tensor.sources[-1]


def random_source(tensor: Tensor, config: Mapping[str, Any], name: str = "") -> Source:
    dtype = str(config.get("dtype") or config.get("torch_dtype")).removeprefix("torch.")
    shape = cast(tuple[int, ...], tensor.shape)  # a declared tensor has no run-time row count
    format = tensor.dtype if tensor.dtype in INTEGERS else FORMAT_OF_DTYPE.get(dtype, "f32")
    return Random(name or tensor.sources[0], shape, format)
