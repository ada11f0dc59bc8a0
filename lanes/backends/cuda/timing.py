"""Times a step's kernels on the device, for `lanec profile`."""

from __future__ import annotations

import time
from itertools import chain, pairwise
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from lanec.ir.plan import StepPlan

from .driver import Device
from .graphs import Graph
from .streams import Stream
from .workspace import Ready


class StepTimer:
    """The kernels run one at a time, with an event between each two, so none overlaps another as it otherwise would."""

    def __init__(self, plan: StepPlan) -> None:
        launches = list(chain.from_iterable(plan.waves))
        self._seconds = np.zeros(len(launches))
        self._indices = {id(launch): index for index, launch in enumerate(launches)}
        self._chains: WeakKeyDictionary[Ready, _Chain] = WeakKeyDictionary()

    def restart(self) -> np.ndarray:
        """From now on, each of the plan's launches adds its seconds to its entry of this array."""
        self._seconds = np.zeros_like(self._seconds)
        return self._seconds

    def run(self, ready: Ready, stream: Stream) -> float:
        """Runs a batch and waits. Gives the seconds that took. The device must be current."""
        if ready not in self._chains:
            self._chains[ready] = _Chain(stream.device, ready)
        timed, began = self._chains[ready], time.perf_counter()
        timed.launch(stream)
        stream.synchronize()
        seconds = time.perf_counter() - began
        for source, (start, end) in zip(ready.sources, pairwise(timed.events), strict=True):
            self._seconds[self._indices[id(source)]] += (end - start) / 1e3
        return seconds


class _Chain:
    """It is a graph where it can be: most kernels take less time than the host needs to queue one."""

    def __init__(self, device: Device, ready: Ready) -> None:
        self._launches, self._transforms = list(chain.from_iterable(ready.waves)), ready.transforms
        self.events: list[Any] = [device.core.create_event({"timing_enabled": True}) for _ in (*self._launches, None)]
        nodes = [self.events[0], *chain.from_iterable(zip(self._launches, self.events[1:], strict=True))]
        self._graph = None if self._transforms else Graph(device, [[node] for node in nodes])

    def launch(self, stream: Stream) -> None:
        if self._graph:
            self._graph.launch(stream)
            return
        stream.record(self.events[0])
        for number, launch in enumerate(self._launches):
            stream.launch(launch)
            if number in self._transforms:
                self._transforms[number]()
            stream.record(self.events[number + 1])
