"""A matrix that a checkpoint stores as codes and scales, as a source with exactly those values."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np

from lanec.base.errors import Error
from lanec.ir.formats import FORMATS, GROUP_SIZES, grouped_name
from lanec.ir.scalars import bf16_bits

from .decoders import FP8
from .files import DOWNLOAD_AGAIN
from .nvfp4 import scaled_blocks
from .source import Source, numpy_type
from .views import Joined, Mapped, Rows, Stacked

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
SCALE_FORMATS = {"float16": "f16", "bfloat16": "bf16", "e8m0": "bf16", "float8_e4m3fn": "f16"}  # that hold each exactly
NIBBLES = ("uint4", "e2m1")
ByRows = Callable[[int, int], np.ndarray]  # for a range of rows, counted through a stack


class Parts(NamedTuple):
    """A weight is `(code - zero) * scale * factor`."""

    kind: str  # of the codes: uint4, uint8, e2m1, or the name of an 8-bit float type
    codes: ByRows  # uint8[rows, bytes], with an even column's nibble in the low half
    scale_type: str  # NumPy's name for it, or e8m0
    scales: ByRows  # f32[rows, groups]
    groups: np.ndarray  # each column's
    zeros: ByRows | None = None  # uint8[rows, groups]; without them, integer codes are centred
    factors: ByRows | None = None  # f32[rows]


class Coded(Source):
    """In a block format if one holds it, and else in f32. `key` says all that bears on how `stored` is read."""

    def __init__(self, key: str, shape: tuple[int, ...], parts: Parts, stored: list[Source]) -> None:
        super().__init__(key, shape, _format_for(parts), *stored)
        self.coded, self.inputs, self.notice = parts, stored, None
        if self.format == "f32":
            self.notice = f"some {parts.kind} matrices fit no block format, so they are converted to f32"

    def _read(self, start: int, stop: int) -> np.ndarray:
        rows, parts = (start * prod(self.shape[1:-1]), stop * prod(self.shape[1:-1])), self.coded
        codes, scales = parts.codes(*rows), parts.scales(*rows)
        zeros = (
            parts.zeros(*rows) if parts.zeros else np.full(scales.shape, 8 if parts.kind == "uint4" else 128, np.uint8)
        )
        if not np.isfinite(scales).all() or (parts.kind == "float8_e4m3fn" and (codes | 0x80).max() == 0xFF):
            raise Error(f"`{self.inputs[0].key}` has a weight or a scale that is not a number", DOWNLOAD_AGAIN)
        factors = parts.factors(*rows) if parts.factors else np.ones(len(codes), np.float32)
        if self.format == "f32":
            values = _levels(codes, parts.kind)[:, : self.shape[-1]]
            values = values - zeros[:, parts.groups] if parts.kind.startswith("uint") else values
            return np.ascontiguousarray(values * scales[:, parts.groups] * factors[:, None]).view(np.uint8)
        if self.format == "scaled_nvfp4":
            return scaled_blocks(_nvfp4(codes, scales[:, parts.groups[::16]]), factors)
        format = FORMATS[self.format]
        own = parts.groups[:: format.block]
        codes = _in_halves(codes, 32) if parts.kind in NIBBLES else codes
        if format.grouped is None:  # mxfp4, whose scale is an exponent
            fields = [(scales[:, own].view(np.uint32) >> 23).astype(np.uint8), codes]
        else:
            fields = [_float_bytes(scales[:, own], format.grouped.scales)] + [
                zeros[:, own]
            ] * format.grouped.zero_points
            fields.append(codes ^ 0x80 if format.grouped.codes == "int8" else codes)
        return np.concatenate([field.reshape(len(codes), len(own), -1) for field in fields], axis=-1)


def _format_for(parts: Parts) -> str:
    def shared(size: int) -> bool:
        return len(parts.groups) % size == 0 and not np.ptp(parts.groups.reshape(-1, size), axis=1).any()

    if parts.kind == "e2m1":
        if parts.scale_type == "e8m0" and not parts.factors and shared(32):
            return "mxfp4"
        fits = parts.scale_type == "float8_e4m3fn" and len(parts.groups) % 64 == 0 and shared(16)
        return "scaled_nvfp4" if fits else "f32"
    codes = {"uint4": "uint4", "uint8": "uint8" if parts.zeros else "int8", "float8_e4m3fn": "fp8"}.get(parts.kind)
    block = next(filter(shared, GROUP_SIZES), None)
    if codes is None or block is None or parts.factors:
        return "f32"
    return grouped_name(codes, block, SCALE_FORMATS.get(parts.scale_type, "f32"))


def nibbles_of(codes: np.ndarray) -> np.ndarray:
    return np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1)


def paired(nibbles: np.ndarray) -> np.ndarray:
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4


def _levels(codes: np.ndarray, kind: str) -> np.ndarray:
    if kind in NIBBLES:
        return E2M1[nibbles_of(codes)] if kind == "e2m1" else nibbles_of(codes).astype(np.float32)
    return FP8[codes] if kind == "float8_e4m3fn" else codes.view(numpy_type(kind)).astype(np.float32)


def _in_halves(codes: np.ndarray, run: int) -> np.ndarray:
    """From neighbouring nibbles in a byte to GGUF's order: of each `run`, the first half in the low nibbles."""
    words = np.ascontiguousarray(codes).view(f"u{run // 4}").reshape(-1, 2)
    first, second, low = words[:, 0], words[:, 1], words.dtype.type(int("0f" * (run // 4), 16))
    even, odd = first & low | (second & low) << 4, first >> 4 & low | second & ~low
    return (even.view(np.uint8) | odd.view(np.uint8).astype(np.uint16) << 8).view(np.uint8).reshape(codes.shape)


def _nvfp4(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """GGUF's scales have no sign, so the codes take it."""
    signed = np.ascontiguousarray((scales / 256).astype(np.float16)).view(np.uint16)
    codes = _in_halves(codes, 16).view(np.uint64) ^ (signed >> 15) * np.uint64(0x8888888888888888)
    fields = ((signed >> 7 & 0x7F).astype(np.uint8), codes.view(np.uint8))
    blocks = np.concatenate([field.reshape(len(codes), scales.shape[1] // 4, -1) for field in fields], axis=-1)
    return blocks.reshape(len(codes), -1)


def _float_bytes(values: np.ndarray, format: str) -> np.ndarray:
    narrowed = bf16_bits(values) if format == "bf16" else values.astype(np.float16 if format == "f16" else np.float32)
    return np.ascontiguousarray(narrowed).view(np.uint8)


def by_groups(source: Source) -> tuple[Source, np.ndarray] | None:
    """For a matrix or stack in act-order: the same with each group's columns together, and their numbers in it."""
    found = _by_groups(source) if source.format == "f32" else None
    return found if found and found[0].format != "f32" else None


def _by_groups(source: Source) -> tuple[Source, np.ndarray] | None:
    match source:
        case Coded(coded=parts) if parts.kind.startswith("uint") and len(source.shape) == 2:
            order = np.argsort(parts.groups, kind="stable")

            def codes(first: int, last: int) -> np.ndarray:
                stored = parts.codes(first, last)
                return paired(nibbles_of(stored).take(order, 1)) if parts.kind == "uint4" else stored.take(order, 1)

            moved = parts._replace(codes=codes, groups=parts.groups[order])
            return Coded(f"by groups({source.key})", source.shape, moved, source.inputs), order
        case Mapped(function=None):
            return _by_groups(source.base)
        case Rows() if found := _by_groups(source.base):
            return Rows(found[0], source.first, source.last), found[1]
        case Stacked() | Joined() if len(source.shape) == 3:
            each = [found for part in source.parts if (found := _by_groups(part))]
            if len(each) == len(source.parts):
                sources, orders = zip(*each, strict=True)
                if isinstance(source, Stacked):
                    return Stacked(sources), np.stack(orders)
                return (Joined(*sources), orders[0]) if np.array_equal(*orders) else None
    return None
