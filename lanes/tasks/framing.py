"""Cuts a recording into the windows that a speech program encodes, and keeps only one in memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np


class Framing(NamedTuple):
    rate: int  # samples a second
    hop: int  # samples from one frame to the next
    size: int  # samples in a frame
    window: int  # frames

    def seconds(self, frames: int) -> float:
        return frames * self.hop / self.rate

    def rows(self, frames: int) -> int:
        """The hops that some consecutive frames cover."""
        return frames + (self.size - 1) // self.hop


class Window(NamedTuple):
    hops: np.ndarray  # [rows, hop]; the first frame is centred on the window's first sample
    frames: int  # the rest are padding


class WindowReader:
    """Frames are centred, so the recording is mirrored at both ends. Silence first fills it up to one window."""

    def __init__(self, blocks: Iterable[np.ndarray], framing: Framing) -> None:
        self.samples = 0  # of the recording, that have been read
        self._framing, self._blocks = framing, self._extended(iter(blocks))
        self._held, self._start = np.zeros(0, np.float32), 0

    def window(self, first: int) -> Window:
        """The window that starts at this frame. The reader only moves forward, by at most a window."""
        _, hop, size, window = self._framing
        length = self._framing.rows(window) * hop
        self._held = _joined(self._held[first * hop - self._start :], self._blocks, length + size)
        self._start = first * hop
        hops = np.pad(self._held[:length], (0, max(0, length - len(self._held)))).reshape(-1, hop)
        return Window(hops, min(window, max(window, self.samples // hop) - first))

    def _extended(self, blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        half, least = self._framing.size // 2, self._framing.window * self._framing.hop
        head = _joined(np.zeros(0, np.float32), blocks, least)
        self.samples = len(head)
        last = np.pad(head, (0, max(0, least - len(head))))
        del head
        yield from (last[half:0:-1], last)
        for block in blocks:
            self.samples += len(block)
            last = np.concatenate([last[-half - 1 :], block])
            yield block
        yield last[-2 : -half - 2 : -1]


def _joined(start: np.ndarray, blocks: Iterator[np.ndarray], least: int) -> np.ndarray:
    """`start`, and then whole blocks until there are `least` samples or no more blocks."""
    parts, count = [start], len(start)
    while count < least and (block := next(blocks, None)) is not None:
        parts.append(block)
        count += len(block)
    return np.concatenate(parts)
