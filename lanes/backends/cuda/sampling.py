"""The host's side of `sampling.cuh`."""

from __future__ import annotations

import numpy as np

from lanec.codegen.abi import ROW_COUNTS, SAMPLER, SAMPLER_LAUNCH, SAMPLER_THREADS
from lanec.ir.graph import fixed_sizes
from lanec.ir.plan import StepPlan

from ..layout import Layout
from ..optional import DeviceSampling
from .driver import Kernel, KernelLaunch
from .memory import StreamMemory


class DeviceSampler:
    def __init__(self, memory: StreamMemory, kernel: Kernel, plan: StepPlan) -> None:
        self._memory, self._kernel = memory, kernel
        (self._vocabulary,) = fixed_sizes(plan.signature.results[0].shape)
        self._state = memory.zeros(SAMPLER.size, "the sampler")
        self._seen = memory.zeros(self._vocabulary, "the sampler")

    def launch(self, layout: Layout, base: int) -> KernelLaunch:
        token, _, logits = layout.io[:3]
        params = SAMPLER_LAUNCH.pack(
            sampler=self._state.address,
            logits=base + logits,
            seen=self._seen.address,
            token=base + token,
            rows=[base + offset for offset in layout.tables[:ROW_COUNTS]],
        )
        return KernelLaunch(self._kernel, (1, 1, 1), SAMPLER_THREADS, 0, params)

    def start(self, sampling: DeviceSampling) -> None:
        size = min(sampling.size or self._vocabulary, self._vocabulary)
        settings = SAMPLER.pack(
            seed=sampling.seed,
            inverse_temperature=sampling.temperature and 1 / sampling.temperature,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            penalty=sampling.repetition_penalty,
            top_k=min(sampling.top_k, size),
            size=size,
        )
        self._memory.write(self._state, np.frombuffer(settings, np.uint8))
        if sampling.repetition_penalty != 1:
            flags, seen = np.zeros(self._vocabulary, np.uint8), np.asarray(sampling.penalised, np.int64)
            flags[seen[seen < size]] = 1
            self._memory.write(self._seen, flags)

    def chosen(self, count: int) -> list[int]:
        return self._memory.read(self._state.part(SAMPLER.offsets["tokens"], 4 * count)).view(np.int32).tolist()
