"""How a target computes `rfft`: the passes of a Stockham FFT, and one table of all the factors that they need.

A signal of even length is read as half as many complex points. If their number has a large prime factor, Bluestein's
method turns their transform into a convolution with a chirp, at a size that has only small ones.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np

LONGEST = 1 << 24
RADICES = (4, 2, 3, 5, 7, 11, 13)  # the even ones first: they soon make the stride a whole vector


class Pass(NamedTuple):
    """`groups * stride` butterflies. The butterflies of a group have the same twiddles."""

    radix: int
    groups: int
    stride: int
    factors: int  # where its roots of unity start in the table; twiddles [radix - 1, groups] follow them


class Transform(NamedTuple):
    """The FFT of one length, and the layout of its table.

    Each part of the table has its real parts, then its imaginary ones. The first has one factor for each bin.
    """

    length: int
    points: int
    size: int  # of the FFT: more than `points` in Bluestein's method
    passes: tuple[Pass, ...]
    chirp: int  # where it starts in the table; the chirp's spectrum follows it

    @property
    def bins(self) -> int:
        return self.length // 2 + 1

    def table(self) -> np.ndarray:
        return np.concatenate([np.array([x.real, x.imag], np.float32) for x in self._factors()], axis=None)

    def _factors(self) -> Iterator[np.ndarray]:
        yield _roots(np.arange(self.bins), self.length)
        for radix, groups, _, _ in self.passes:
            yield _roots(np.arange(radix), radix)
            yield _roots(np.outer(np.arange(1, radix), np.arange(groups)), radix * groups)
        if self.size > self.points:
            chirp = _roots(np.arange(self.points, dtype=np.int64) ** 2 % (2 * self.points), 2 * self.points)
            around = np.concatenate([chirp, np.zeros(self.size - 2 * self.points + 1), chirp[:0:-1]])
            yield chirp
            yield np.fft.fft(around.conj()).conj() / self.size


@lru_cache(maxsize=256)
def transform_of(length: int) -> Transform:
    points = length if length % 2 else length // 2
    size = points if _radices(points) is not None else _fast_size(2 * points - 1)
    passes, stride, at = [], 1, 2 * (length // 2 + 1)
    for radix in _radices(size) or ():
        groups = size // (stride * radix)
        passes.append(Pass(radix, groups, stride, at))
        stride, at = stride * radix, at + 2 * (radix + (radix - 1) * groups)
    return Transform(length, points, size, tuple(passes), at)


def _radices(size: int) -> list[int] | None:
    """The factors of `size` among `RADICES`; none if it has a larger prime factor."""
    found = []
    for radix in RADICES:
        while size % radix == 0:
            found.append(radix)
            size //= radix
    return found if size == 1 else None


def _fast_size(least: int) -> int:
    return min(next(odd << twos for twos in count() if odd << twos >= least) for odd in (1, 3, 5, 9, 15))


def _roots(powers: np.ndarray, whole: int) -> np.ndarray:
    """Roots of unity. Those on an axis are exact, so that the first and the last bin are real."""
    roots = np.exp(-2j * np.pi / whole * powers)
    return np.where(4 * powers % whole == 0, roots.round(), roots)
