"""CUDA graphs: all of a step's kernels in one launch."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from itertools import pairwise, product
from typing import Any

from .driver import Device, KernelLaunch, bindings, call
from .streams import Stream


class Graph:
    """Each kernel runs after all of the wave before it. A wave may also be an event of `cuda.core`, to record.

    From sm_90 on, a wave of one kernel may start while the one kernel before it still runs.
    Every kernel must then call `lc_await_previous()` before it touches memory that another writes or reads.
    """

    def __init__(self, device: Device, waves: Sequence[Sequence[KernelLaunch | Any]]) -> None:
        self._device = device
        self._waves = [wave for wave in waves if wave]  # kept, so that their modules stay loaded
        alone = [len(wave) == 1 and isinstance(wave[0], KernelLaunch) for wave in self._waves]
        with device:
            graph = importlib.import_module("cuda.core.graph").GraphDefinition()
            nodes = [[_add_node(graph, x) for x in wave] for wave in self._waves]
            for (before, after), both, wave in zip(pairwise(nodes), pairwise(alone), self._waves, strict=False):
                edge = _edge(early=device.capability >= 90 and all(both) and wave[0].overlaps_next)
                for source, target in product(before, after):  # `cuda.core`'s edges cannot be programmatic
                    call("cuGraphAddDependencies", graph.handle, [source], [target], [edge], 1)
            self._graph = graph.instantiate()

    def launch(self, stream: Stream) -> None:
        with self._device:
            self._graph.launch(stream.core)


def _add_node(graph: Any, launch: KernelLaunch | Any) -> Any:
    if not isinstance(launch, KernelLaunch):
        return graph.record(launch).handle
    node = bindings().CUDA_KERNEL_NODE_PARAMS()
    node.func = launch.kernel.handle
    node.gridDimX, node.gridDimY, node.gridDimZ = launch.grid
    node.blockDimX, node.blockDimY, node.blockDimZ = launch.block, 1, 1
    node.sharedMemBytes = launch.shared
    node.kernelParams = launch.arguments  # the driver copies them
    return call("cuGraphAddKernelNode", graph.handle, None, 0, node)


def _edge(early: bool) -> Any:
    """All zeros mean that the target waits for the source's end."""
    driver = bindings()
    edge = driver.CUgraphEdgeData()
    if early:
        edge.from_port = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        edge.type = int(driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
    return edge
