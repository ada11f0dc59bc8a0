"""The host's side of `sampling.cuh`."""

from __future__ import annotations

import struct

import numpy as np

from lanec.ir.graph import fixed_sizes
from lanec.ir.plan import StepPlan

from ..optional import DeviceSampling
from ..planned import COUNTS
from ..tables import Tables
from .driver import Kernel, KernelLaunch
from .memory import StreamMemory

BURST = 16  # steps that the device takes between two looks by the host
THREADS = 1024
SETTINGS = struct.Struct("Q4f4i")  # `lc_sampler`, up to its tokens


class DeviceSampler:
    def __init__(self, memory: StreamMemory, kernel: Kernel, plan: StepPlan) -> None:
        self._memory, self._kernel = memory, kernel
        (self._vocabulary,) = fixed_sizes(plan.signature.results[0].shape)
        self._state = memory.zeros(SETTINGS.size + 4 * BURST, "the sampler")
        self._seen = memory.zeros(self._vocabulary, "the sampler")

    def launch(self, tables: Tables, base: int) -> KernelLaunch:
        token, _, logits = tables.io[:3]
        rows = (base + offset for offset in tables.rows[:COUNTS])
        params = struct.pack("7Q", self._state.address, base + logits, self._seen.address, base + token, *rows)
        return KernelLaunch(self._kernel, (1, 1, 1), THREADS, 0, params)

    def start(self, sampling: DeviceSampling) -> None:
        size = min(sampling.size or self._vocabulary, self._vocabulary)
        numbers = (sampling.temperature and 1 / sampling.temperature, sampling.top_p, sampling.min_p)
        settings = SETTINGS.pack(
            sampling.seed, *numbers, sampling.repetition_penalty, min(sampling.top_k, size), size, 0, 0
        )
        self._memory.write(self._state, np.frombuffer(settings, np.uint8))
        if sampling.repetition_penalty != 1:
            flags, seen = np.zeros(self._vocabulary, np.uint8), np.asarray(sampling.penalised, np.int64)
            flags[seen[seen < size]] = 1
            self._memory.write(self._seen, flags)

    def chosen(self, count: int) -> list[int]:
        return self._memory.read(self._state.part(SETTINGS.size, 4 * count)).view(np.int32).tolist()
