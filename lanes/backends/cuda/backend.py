"""The `cuda` target: builds the kernels, tests them on the device, and uploads the weights."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lanec.base.progress import progress
from lanec.codegen.cuda import toolchain

from ...model.model import Model
from ..build import build_or_load, contents
from .builder import CudaBuilder
from .driver import open_device
from .memory import StreamMemory
from .ranges import within_range
from .runner import PlanRunner
from .streams import Stream
from .verdict import tested_module

if TYPE_CHECKING:
    from lanec.ir.pipeline import Compiled

DEFAULT_ARCH = "sm_90"


class CudaBackend(PlanRunner):
    def __init__(self, model: Model) -> None:
        device = open_device(model.options.device or 0)
        builder = CudaBuilder(toolchain.choose_arch(device.arch))
        build = build_or_load(model, builder)
        with progress("Building kernels"):
            cubin = toolchain.build(build.generated.source, builder.arch)
        module = tested_module(model, build, builder, cubin, device)  # the first use of the device, which may be broken
        memory = StreamMemory(device, Stream(device, model.options.stream))
        with progress("Uploading weights"):
            self._weights = memory.holding(contents(build.weights), "the weights")
        matrices = [self._weights.address + matrix.offset for matrix in build.matrices]
        constants = memory.holding(contents(build.constants), "the constants")
        super().__init__(model, within_range(build), module, memory, matrices, constants)

    @classmethod
    def describe(cls) -> str:
        device = open_device()
        return f"{device.name} ({device.arch}), with kernels built for {toolchain.choose_arch(device.arch)}"

    @classmethod
    def emit(cls, compiled: Compiled, formats: Sequence[str], folder: Path | None, arch: str | None) -> dict[str, Any]:
        return CudaBuilder(toolchain.choose_arch(arch or DEFAULT_ARCH)).emit(compiled, formats, folder)
