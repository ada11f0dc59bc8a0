"""The adapter, its buffers and its pipelines. Only this file imports the `wgpu` package."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from lanec.base.errors import Error
from lanec.base.extras import imported
from lanec.codegen.abi import BINDINGS
from lanec.codegen.wgpu.program import Limits
from lanec.weights.packing import bytes_of

from ..budget import OutOfMemory

INTERFACES = ("Vulkan", "Metal")
KINDS = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")  # the best first
MOST_BINDING_BYTES = 2**31 - 256  # kernels hold addresses in an `i32`
LAUNCH_BYTES = 256  # from one `Launch` to the next: no adapter needs a coarser alignment
UPLOAD_BYTES = 32 << 20  # staged at a time
KEPT_PIPELINES = 256

_device_lock = threading.Lock()


class Dispatch(NamedTuple):
    pipeline: Any
    matrices: Any  # a bind group, if it has any
    launch: int  # which `Launch`
    workgroups: int


def open_device() -> Device:
    """The device that all lanes share."""
    with _device_lock:
        return _open()


@cache
def _open() -> Device:
    wgpu = imported("wgpu", "wgpu", "the `wgpu` target")
    with _quietly():
        adapters = [x for x in wgpu.gpu.enumerate_adapters_sync() if x.info["backend_type"] in INTERFACES]
    if not adapters:
        hint = "install a Vulkan driver (`mesa-vulkan-drivers` and `libvulkan1` on Debian), or use `--target cpu`"
        raise Error("wgpu finds no Vulkan or Metal adapter", hint)
    ranks = {kind: rank for rank, kind in enumerate(KINDS)}
    return Device(min(adapters, key=lambda x: ranks.get(x.info["adapter_type"], ranks["Unknown"])), wgpu)


@contextmanager
def _quietly() -> Iterator[None]:
    """Mesa looks for a Wayland display, and prints errors if there is no folder to look in."""
    unset = "XDG_RUNTIME_DIR" not in os.environ
    os.environ.setdefault("XDG_RUNTIME_DIR", os.devnull)
    try:
        yield
    finally:
        if unset:
            del os.environ["XDG_RUNTIME_DIR"]


def whole_words(size: int) -> int:
    return size + -size % 4


class Device:
    def __init__(self, adapter: Any, wgpu: Any) -> None:
        self.name = f"{adapter.info['device']} through {adapter.info['backend_type']}"
        self.software = adapter.info["adapter_type"] == "CPU"
        self._wgpu, self._process = wgpu, os.getpid()
        self._handle = adapter.request_device_sync()  # with the adapter's own limits, and no optional feature
        limits = self._handle.limits
        self.limits = Limits(
            min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], MOST_BINDING_BYTES) // 256 * 256,
            limits["max-compute-workgroup-storage-size"],
            limits["max-storage-buffers-per-shader-stage"],
        )
        self._common = self._layout(BINDINGS.values())
        self._of_matrices = cache(lambda count: self._layout(["read-only-storage"] * count))
        self.pipeline = lru_cache(KEPT_PIPELINES)(self._pipeline)

    @property
    def _device(self) -> Any:
        if os.getpid() != self._process:
            raise Error("a GPU cannot be used in a child of `os.fork`", "start the process with `spawn`")
        return self._handle

    def _layout(self, kinds: Iterable[str]) -> Any:
        buffers = ({"type": kind, "has_dynamic_offset": kind == "uniform"} for kind in kinds)
        entries = [{"binding": at, "visibility": "COMPUTE", "buffer": buffer} for at, buffer in enumerate(buffers)]
        return self._device.create_bind_group_layout(entries=entries)

    def _pipeline(self, source: str, pieces: int) -> Any:
        layouts = [self._common, self._of_matrices(pieces)] if pieces else [self._common]
        try:
            return self._device.create_compute_pipeline(
                layout=self._device.create_pipeline_layout(bind_group_layouts=layouts),
                compute={"module": self._device.create_shader_module(code=source), "entry_point": "main"},
            )
        except self._wgpu.GPUError as error:
            hint = "use another target; `lanec explain --target wgpu --emit DIR` writes the kernels"
            raise Error(f"{self.name} refuses a kernel: {error.message.strip()}", hint) from None

    def buffer(self, size: int, purpose: str, usage: str = "STORAGE") -> Any:
        """A buffer of zeros."""
        try:
            return self._device.create_buffer(size=max(16, whole_words(size)), usage=f"{usage}|COPY_SRC|COPY_DST")
        except self._wgpu.GPUError:
            message = f"{self.name} has no {size / 2**20:,.0f} MiB for {purpose}"
            raise OutOfMemory(message, "use `quant`, or lower `chunk` or `context`") from None

    def holding(self, data: np.ndarray, purpose: str) -> Any:
        buffer = self.buffer(data.nbytes, purpose)
        self.write(buffer, 0, data)
        self.read(buffer, 0, 4)  # the staged copy is freed once the device has taken it
        return buffer

    def write(self, buffer: Any, offset: int, data: np.ndarray) -> None:
        """The last word is filled up with zeros."""
        data = bytes_of(data)
        for start in range(0, len(data), UPLOAD_BYTES):
            part = data[start : start + UPLOAD_BYTES]
            padded = np.pad(part, (0, -len(part) % 4)) if len(part) % 4 else part
            self._device.queue.write_buffer(buffer, offset + start, padded)

    def read(self, buffer: Any, offset: int, size: int) -> np.ndarray:
        """Waits for all work that is queued."""
        if not size:
            return np.empty(0, np.uint8)
        return np.frombuffer(self._device.queue.read_buffer(buffer, offset, whole_words(size)), np.uint8)[:size]

    def copy(self, to: Any, to_offset: int, source: Any, offset: int, size: int) -> None:
        encoder, size = self._device.create_command_encoder(), whole_words(size)
        if to is source:  # WebGPU copies only between two buffers
            source = self.buffer(size, "a copy of state")
            encoder.copy_buffer_to_buffer(to, offset, source, 0, size)
            offset = 0
        encoder.copy_buffer_to_buffer(source, offset, to, to_offset, size)
        self._device.queue.submit([encoder.finish()])

    def clear(self, buffer: Any, offset: int, size: int) -> None:
        encoder = self._device.create_command_encoder()
        encoder.clear_buffer(buffer, offset, whole_words(size))
        self._device.queue.submit([encoder.finish()])

    def bind_matrices(self, pieces: Sequence[Any]) -> Any:
        return self._bind(self._of_matrices(len(pieces)), [(x, x.size) for x in pieces]) if pieces else None

    def bind_common(self, **buffers: Any) -> Any:
        """The buffers that every kernel has, by their names."""
        sizes = {name: buffer.size for name, buffer in buffers.items()} | {"launch": LAUNCH_BYTES}
        return self._bind(self._common, [(buffers[name], sizes[name]) for name in BINDINGS])

    def _bind(self, layout: Any, buffers: Sequence[tuple[Any, int]]) -> Any:
        resources = ({"buffer": buffer, "offset": 0, "size": size} for buffer, size in buffers)
        entries = [{"binding": at, "resource": resource} for at, resource in enumerate(resources)]
        return self._device.create_bind_group(layout=layout, entries=entries)

    def submit(self, common: Any, dispatches: Iterable[Dispatch]) -> None:
        encoder = self._device.create_command_encoder()
        work = encoder.begin_compute_pass()
        for pipeline, matrices, launch, workgroups in dispatches:
            work.set_pipeline(pipeline)
            work.set_bind_group(0, common, [launch * LAUNCH_BYTES])
            if matrices is not None:
                work.set_bind_group(1, matrices)
            work.dispatch_workgroups(workgroups)
        work.end()
        self._device.queue.submit([encoder.finish()])
