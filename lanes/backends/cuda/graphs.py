"""CUDA graphs: all of a step's kernels in one launch."""

from __future__ import annotations

from itertools import pairwise, product
from typing import Any

from .driver import Device, KernelLaunch, bindings
from .streams import Stream


class Graph:
    """Each kernel runs after all of the wave before it.

    From sm_90 on, a wave of one kernel may start while the one kernel before it still runs.
    Every kernel must then call `lc_await_previous()` before it touches memory that another writes or reads.
    """

    def __init__(self, device: Device, waves: list[list[KernelLaunch]]) -> None:
        self._device = device
        self._waves = [wave for wave in waves if wave]  # kept, so that their modules stay loaded
        graph = device.call("cuGraphCreate", 0)
        try:
            nodes = [[self._add_node(graph, launch) for launch in wave] for wave in self._waves]
            for before, after in pairwise(nodes):
                early = device.capability >= 90 and len(before) == len(after) == 1
                for source, target in product(before, after):
                    device.call("cuGraphAddDependencies", graph, [source], [target], [_edge(early)], 1)
            self._handle = device.call("cuGraphInstantiate", graph, 0)
            device.release_with(self, "cuGraphExecDestroy", self._handle)  # a launch in flight still ends
        finally:
            device.call("cuGraphDestroy", graph)

    def _add_node(self, graph: Any, launch: KernelLaunch) -> Any:
        node = bindings().CUDA_KERNEL_NODE_PARAMS()
        node.func = launch.kernel.handle
        node.gridDimX, node.gridDimY, node.gridDimZ = launch.grid
        node.blockDimX, node.blockDimY, node.blockDimZ = launch.block, 1, 1
        node.sharedMemBytes = launch.shared
        node.kernelParams = launch.arguments  # the driver copies them
        return self._device.call("cuGraphAddKernelNode", graph, None, 0, node)

    def launch(self, stream: Stream) -> None:
        self._device.call("cuGraphLaunch", self._handle, stream.handle)


def _edge(early: bool) -> Any:
    """All zeros mean that the target waits for the source's end."""
    driver = bindings()
    edge = driver.CUgraphEdgeData()
    if early:
        edge.from_port = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        edge.type = int(driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
    return edge
