"""Quantisers for the formats whose scales are searched for: q4_k, q5_k, q6_k and iq4_nl.

Each tries several scales for a group of weights, rounds to the nearest levels, refits the scale by least squares, and
keeps the best fit. Groups are the columns of an array [weights in a group, groups], so that every sum is vectorised.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

NEGLIGIBLE = 1e-15  # a scale below this counts as 0; f16 could not hold it anyway

IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)
# The nearest level's code, for each half unit from -128 to 128. The midpoints between levels fall on half units.
IQ4_CODES = np.searchsorted((IQ4_LEVELS[1:] + IQ4_LEVELS[:-1]) / 2, np.arange(-128, 128, 0.5) + 0.25).astype(np.uint8)
IQ4_NEAREST = IQ4_LEVELS[IQ4_CODES]

# The levels that a group's largest weight is tried at.
IQ4_PEAKS = (-139, -133, -127, -121, -115, 107, 113, 119, 125)
Q6_PEAKS = (-32.6, -32.3, -32, -31.7, -31.4, -31.1, -30.8, -30.5, -30.2, -29.8, -29.4, -29)
# How many steps more than there are a group's range is tried across.
EXTRA_STEPS = (-0.8, -0.4, 0, 0.4, 0.8)
# With each, what is added to the codes: the range is held at its bottom, or at its top.
TRIALS = [(extra, shift) for extra in EXTRA_STEPS for shift in dict.fromkeys((0, -extra))]


def _encode_iq4_nl(blocks: np.ndarray) -> np.ndarray:
    """[n, 32] to: an f16 scale, then 16 bytes that hold weights i and i + 16."""
    groups = _groups(blocks, 32)
    scale = _fit_scale(groups, IQ4_PEAKS, lambda scaled: IQ4_NEAREST.take(_half_units(scaled))).astype(np.float16)
    codes = IQ4_CODES.take(_half_units(groups * _inverse(scale))).T
    return _record(scale, _pack(codes.reshape(-1, 1, 2, 16), bits=4))


def _encode_q6_k(blocks: np.ndarray) -> np.ndarray:
    """[n, 256] to: the low 4 bits, the high 2 bits, an int8 scale for each 16 weights, and their f16 unit."""
    groups = _groups(blocks, 16)
    nearest = partial(_rounded, low=-32, high=31)
    scales = _fit_scale(groups, Q6_PEAKS, nearest).reshape(-1, 16)
    unit = (_peak(scales.T) / -128).astype(np.float16)[:, None]
    counts = _rounded(scales * _inverse(unit), -128, 127)
    codes = (nearest(groups * _inverse(counts * unit).ravel()) + 32).astype(np.uint8).T.reshape(-1, 256)
    low = _pack(codes.reshape(-1, 2, 2, 64) & 15, bits=4)
    high = _pack(codes.reshape(-1, 2, 4, 32) >> 4, bits=2)
    return _record(low, high, counts.astype(np.int8), unit)


def _encode_with_offsets(blocks: np.ndarray, bits: int) -> np.ndarray:
    """q4_k and q5_k. [n, 256] to: two f16 units, a 6-bit scale and offset for each 32 weights, and the codes."""
    groups, top = _groups(blocks, 32), 2**bits - 1
    scales, offsets, code_means = _fit_scale_and_offset(groups, top)
    scale_unit, scale_counts = _six_bits(scales)
    rounding = (scale_counts * scale_unit.astype(np.float32)).ravel() - scales  # which the offset makes up for
    offset_unit, offset_counts = _six_bits(np.maximum(offsets + rounding * code_means, 0))
    shifted = groups + (offset_counts * offset_unit.astype(np.float32)).ravel()
    inverse = _inverse(scale_counts * scale_unit.astype(np.float32)).ravel()
    codes = _rounded(shifted * inverse, 0, top).astype(np.uint8).T.reshape(-1, 256)

    # The first four counts of each kind have a byte each, whose spare bits hold the top of one of the last four.
    sixes = [counts[:, :4] | (counts[:, 4:] >> 4 << 6) for counts in (scale_counts, offset_counts)]
    nibbles = (scale_counts[:, 4:] & 15) | (offset_counts[:, 4:] << 4)
    fifth_bits = [_pack(codes.reshape(-1, 1, 8, 32) >> 4, bits=1)] if bits == 5 else []
    low = _pack(codes.reshape(-1, 4, 2, 32) & 15, bits=4)
    return _record(scale_unit, offset_unit, *sixes, nibbles, *fifth_bits, low)


def _fit_scale(groups: np.ndarray, peaks: Iterable[float], nearest: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """The scale of each group, for `weight = scale * level`."""
    importance = _importance(groups)
    normalised = groups * _inverse(_peak(groups))
    best_scale, best_gain = np.zeros((2, groups.shape[1]), np.float32)
    for peak in peaks:
        levels = nearest(normalised * np.float32(peak))
        weighted = importance * levels
        correlation = _dot(weighted, groups)
        scale = correlation * _inverse(_dot(weighted, levels))
        gain = scale * correlation  # by which the squared error falls
        best_scale = np.where(gain > best_gain, scale, best_scale)
        best_gain = np.maximum(gain, best_gain)
    return best_scale


def _fit_scale_and_offset(groups: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For `weight = scale * code - offset`, with codes from 0 to `top`, and neither number negative.

    The third result is the weighted mean of the codes.
    """
    importance = _importance(groups)
    mean = _dot(importance, groups)
    centred = importance * (groups - mean)
    low = np.minimum(groups.min(axis=0), 0)
    normalised = (groups - low) * _inverse(groups.max(axis=0) - low)

    # Three sums of a trial's codes give its fit and its error, so nothing else passes over the weights.
    code_mean, code_square, covariance = np.empty((3, len(TRIALS), groups.shape[1]), np.float32)
    codes, weighted = np.empty((2, *groups.shape), np.float32)
    for trial, (extra, shift) in enumerate(TRIALS):
        np.multiply(normalised, np.float32(top + extra), out=codes)
        if shift:
            codes += np.float32(shift)
        np.rint(codes, out=codes)
        if extra >= 0.5:
            codes.clip(0, top, out=codes)
        np.multiply(importance, codes, out=weighted).sum(axis=0, out=code_mean[trial])
        code_square[trial], covariance[trial] = _dot(weighted, codes), _dot(centred, codes)

    variance = code_square - code_mean**2
    variance *= variance > 1e-4  # what is left of equal codes is rounding
    scale = covariance * _inverse(variance)
    free = (scale * code_mean >= mean) & (scale >= 0)
    scale = np.where(free, scale, np.maximum((covariance + code_mean * mean) * _inverse(code_square), 0))
    offset = np.maximum(scale * code_mean - mean, 0)
    error = scale * (scale * variance - 2 * covariance) + (scale * code_mean - offset - mean) ** 2  # less a constant
    best = error.argmin(axis=0), np.arange(groups.shape[1])
    return scale[best], offset[best], code_mean[best]


def _importance(groups: np.ndarray) -> np.ndarray:
    """Sums to 1 in each group. Large weights count for more, since clipping them costs a model most."""
    sizes = np.abs(groups)
    sizes += sizes.mean(axis=0)
    return sizes * _inverse(sizes.sum(axis=0))


def _six_bits(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An f16 unit [n, 1] for each eight numbers, and their counts [n, 8] of it."""
    numbers = numbers.reshape(-1, 8)
    unit = (numbers.max(axis=1, keepdims=True) / 63).astype(np.float16)
    return unit, _rounded(numbers * _inverse(unit), 0, 63).astype(np.uint8)


def _groups(blocks: np.ndarray, size: int) -> np.ndarray:
    return np.ascontiguousarray(blocks.reshape(-1, size).T)


def _peak(groups: np.ndarray) -> np.ndarray:
    """The weight of largest size in each group, with its sign."""
    high, low = groups.max(axis=0), groups.min(axis=0)
    return np.where(high > -low, high, low)


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", a, b)


def _inverse(numbers: np.ndarray) -> np.ndarray:
    numbers = numbers.astype(np.float32, copy=False)
    return np.divide(1, numbers, out=np.zeros_like(numbers), where=np.abs(numbers) > NEGLIGIBLE)


def _rounded(scaled: np.ndarray, low: int, high: int) -> np.ndarray:
    return np.clip(np.rint(scaled), low, high)


def _half_units(scaled: np.ndarray) -> np.ndarray:
    return np.clip(scaled * 2 + 256, 0, 511).astype(np.int32)


def _pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """[n, runs, 8 / bits, width] to [n, runs, width]: a byte takes one code of each row, from its low bits up."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.bitwise_or.reduce(codes << shifts, axis=2)


def _record(*fields: np.ndarray) -> np.ndarray:
    """The bytes of fields [n, ...], side by side."""
    return np.hstack([np.ascontiguousarray(field.reshape(len(field), -1)).view(np.uint8) for field in fields])


ENCODERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "q4_k": partial(_encode_with_offsets, bits=4),
    "q5_k": partial(_encode_with_offsets, bits=5),
    "q6_k": _encode_q6_k,
    "iq4_nl": _encode_iq4_nl,
}
