"""A build is trusted on a device once it has passed the self-test there. The verdict is kept in the build cache."""

from __future__ import annotations

from importlib.util import find_spec

from lanec.base import cache as build_cache
from lanec.base.keys import digest, own_digest
from lanec.base.progress import progress
from lanec.codegen.cuda.toolchain import BadBuild, Cubin

from ...model.model import Model
from ..build import Build
from .builder import CudaBuilder
from .driver import KERNEL_FAULTS, OUT_OF_MEMORY, Device, DriverError, Module, driver_identity

WAY_OUT = "this is a fault in lanec, NVRTC or the driver; the `cpu` target does without them"


def tested_module(model: Model, build: Build, builder: CudaBuilder, cubin: Cubin, device: Device) -> Module:
    """The kernels, loaded. Raises `BadBuild` if they do not load, or have failed the self-test now or before.

    The weights play no part, so checkpoints of the same shapes and formats share a verdict.
    """
    key = digest(cubin.data, own_digest(), device.identity, driver_identity(), bool(find_spec("pyvkfft")))
    try:
        module = Module(device, cubin)
        path = build_cache.entry(
            f"lanec-verdict-{key}.txt", lambda path: path.write_bytes(_fault(model, build, builder, module).encode())
        )
    except DriverError as error:
        if error.status == OUT_OF_MEMORY:
            raise
        raise BadBuild(f"the kernels cannot run on {device.name}: {error.diagnostic.message}", WAY_OUT) from None
    if fault := path.read_bytes().decode():
        message = f"the kernels failed their self-test on {device.name}: {fault}"
        raise BadBuild(message, f"{WAY_OUT}. To test them again, delete {path}")
    return module


def _fault(model: Model, build: Build, builder: CudaBuilder, module: Module) -> str:
    """The self-test's fault, or an empty string. Any other trouble is raised, since it may be temporary."""
    from lanec.ir.pipeline import compile_steps

    from .self_test import find_fault

    with progress("Testing the kernels on this GPU"):
        compiled = builder.compiled or compile_steps(model.graphs, model.cache_format, model.job(), model.captured)
        try:
            return find_fault(model, build, compiled, module)
        except DriverError as error:
            if error.status not in KERNEL_FAULTS:
                raise
            return error.diagnostic.message
