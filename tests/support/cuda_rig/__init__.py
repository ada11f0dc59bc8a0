"""A GPU for tests: a stand-in driver that the real bindings load, and an emulator that runs CUDA C on the CPU.

    with emulated(arch="sm_80", seed=1) as gpu:
        ...                  # the product's own host code and kernels
        assert gpu.graph_launches == 1

It shows neither speed nor the ordering of memory between blocks. Blocks run one after another, so one that spins
for another hangs. A kernel's fault comes back as the Error of the next wait.
With LANEC_TEST_GPU=1, `emulated` gives the real device, and None in place of the counters.
With LANEC_TEST_ALL=1, the tests take every golden, and build every program for every architecture.
"""

import contextlib
import ctypes
import importlib.util
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest import mock

import numpy as np
import pytest

from lanec.codegen.cuda import toolchain
from lanec.codegen.cuda.kernels import STATIC_KB, shared_limit
from lanec.lanes.backends.cuda import driver
from lanec.lanes.backends.cuda.driver import Device, KernelLaunch, open_device
from lanec.lanes.backends.cuda.driver import Module as LoadedModule
from lanec.lanes.backends.cuda.memory import Allocation
from lanec.lanes.backends.cuda.streams import Stream

from .building import GPU_FIELDS, SANITIZED, driver_library, kernel_library, run_compiler

REAL_GPU = os.environ.get("LANEC_TEST_GPU") == "1"
EVERYTHING = os.environ.get("LANEC_TEST_ALL") == "1"
HAS_EXTRA = bool(importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.core"))
MOST_GPUS = 4

needs_emulator = pytest.mark.skipif(REAL_GPU, reason="this needs the emulator, not a real GPU")
needs_nvrtc = pytest.mark.skipif(not HAS_EXTRA, reason="the `cuda` extra is not installed")


class Gpu(ctypes.Structure):
    """The device's settings and counters, live: a test may lower `memory`, or set a counter to 0."""

    _fields_ = tuple((name, ctypes.c_long) for name in GPU_FIELDS)


@cache
def stand_in():
    """Once it is loaded, the bindings find it by its name, libcuda.so.1."""
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        pytest.skip("this process has loaded NVIDIA's driver; set LANEC_TEST_GPU=1, or run these tests alone")
    library = ctypes.CDLL(str(driver_library()), ctypes.RTLD_GLOBAL)
    library.rig_add_gpu.restype, library.rig_new_machine.restype = ctypes.POINTER(Gpu), ctypes.c_void_p
    empty = library.rig_new_machine()
    for _ in range(MOST_GPUS):
        library.rig_add_gpu(ctypes.byref(Gpu(driver_version=driver.OLDEST_DRIVER)))
    toolchain.core().Device.get_all_devices()  # it counts them once for this thread, and refuses a later ordinal
    library.rig_restore_machine(ctypes.c_void_p(empty))
    return library


def build_for_emulator(source, headers, arch):
    path, usage = kernel_library(source, headers, int(arch.partition("_")[2])), {}
    name_of = ctypes.CDLL(str(path)).rig_kernel_name
    name_of.restype = ctypes.c_char_p
    while name := name_of(len(usage)):
        usage[name.decode()] = toolchain.Usage(0, 0, 0, 0)
    return toolchain.Cubin(b"rig:" + bytes(path) + b"\0", path, usage)


def _opened_afresh(ordinal):
    """cuda.core remembers the devices for each thread, so only a new thread sees a new machine."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(Device, ordinal).result()


@contextlib.contextmanager
def emulated(arch="sm_90", seed=0, memory=4 << 30, multiprocessors=4, driver_version=13000, count=1):
    """Gives the process a new GPU for this block; or a list of them, if `count` is more than 1."""
    if REAL_GPU:
        open_device()
        yield None
        return
    if not HAS_EXTRA:
        pytest.skip("the `cuda` extra is not installed")
    capability = int(arch.removeprefix("sm_"))
    settings = Gpu(
        capability, multiprocessors, shared_limit(capability) + (STATIC_KB << 10), memory, seed, driver_version
    )
    before = stand_in().rig_new_machine()
    gpus = [stand_in().rig_add_gpu(ctypes.byref(settings)).contents for _ in range(count)]
    try:
        with (
            mock.patch.object(toolchain, "_build_once", build_for_emulator),
            mock.patch.multiple(driver, _devices={}, Device=_opened_afresh),
        ):
            yield gpus if count > 1 else gpus[0]
    finally:
        stand_in().rig_restore_machine(ctypes.c_void_p(before))


def run_kernel(source, name, values):
    """Runs one block of 64 threads on some floats, whose address is the kernel's argument, and gives them back."""
    device, values = open_device(), np.float32(values)
    memory = Allocation(stream := Stream(device), values.nbytes, "a test")
    kernel = LoadedModule(device, toolchain.build(source, device.arch)).kernel(name)
    stream.send(memory.address, values)
    stream.launch(KernelLaunch(kernel, (1, 1, 1), 64, 0, memory.address.to_bytes(8, "little")))
    return stream.receive(memory.address, values.nbytes).result().view(np.float32)


def run_sanitized(*pytest_arguments, check=True):
    """Runs tests, such as f"{__file__}::test_x", in a process whose kernels have AddressSanitizer and UBSan."""
    if REAL_GPU or SANITIZED:
        pytest.skip("the sanitizers run on the emulator, from a plain process")
    runtimes = [run_compiler(f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")]
    if not all(map(os.path.isabs, runtimes)):
        pytest.skip("g++ has no AddressSanitizer here")
    environment = {
        **os.environ,
        "LANEC_TEST_SANITIZED": "1",
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:allocator_may_return_null=1",
    }
    command = [sys.executable, "-m", "pytest", "-qx", "--capture=sys", "-p", "no:cacheprovider", *pytest_arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if check:
        assert done.returncode == 0 and " passed" in done.stdout, done.stderr[:5000] + done.stdout[-5000:]
    return done
