"""The pinned buffers that copies to and from a device go through.

Freeing one would wait for the whole device, so they are kept, and the device's streams share them.
"""

from __future__ import annotations

import ctypes
import time
from collections import defaultdict, deque
from functools import cache
from typing import Any

import numpy as np

from lanec.base.errors import Error
from lanec.base.units import size_text
from lanec.codegen.cuda.toolchain import core

from .driver import Device

SMALLEST, UPLOAD_BYTES, LARGEST_COPY = 4 << 10, 4 << 20, 64 << 20
MOST_IN_FLIGHT = 16 << 20  # bytes, in the buffers of one size
SPIN_SECONDS, LONGEST_NAP = 0.01, 0.001


def wait(event: Any) -> None:
    """Polls, because the driver's own waits hold back Ctrl-C. A nap adds about 1% to a long wait."""
    start = time.perf_counter()
    while not event.is_done:
        if (waited := time.perf_counter() - start) > SPIN_SECONDS:
            time.sleep(min(waited / 100, LONGEST_NAP))


class Stage:
    """Whoever queues a copy records `copied` behind it."""

    def __init__(self, device: Device, size: int, spares: deque[Stage]) -> None:
        try:
            self._buffer = core().LegacyPinnedMemoryResource().allocate(size)
        except MemoryError:
            raise Error(f"cannot pin {size_text(size)} of the host's memory", "free some memory") from None
        self.address = int(self._buffer.handle)
        self.array = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self.address))
        self.copied = device.core.create_event()
        self._spares = spares

    def give_back(self) -> None:
        self._spares.append(self)


class Staging:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._spares: defaultdict[int, deque[Stage]] = defaultdict(deque)  # by size, the least recently used first
        with device:
            self.one = self.take(4)
        self.one.array.view(np.int32)[0] = 1

    def take(self, nbytes: int) -> Stage:
        """A buffer that no copy is using. The device must be current."""
        size = max(SMALLEST, 1 << (nbytes - 1).bit_length())
        spares = self._spares[size]
        try:
            stage = spares.popleft()
        except IndexError:
            return Stage(self._device, size, spares)
        try:
            if (len(spares) + 1) * size >= MOST_IN_FLIGHT:
                wait(stage.copied)
            if stage.copied.is_done:
                return stage
        except BaseException:
            stage.give_back()
            raise
        stage.give_back()
        return Stage(self._device, size, spares)


staging_of = cache(Staging)
