"""Device memory is freed in stream order, and arrays pass to and from other libraries."""

import ctypes
import gc

import ml_dtypes
import numpy as np
import pytest
from compiling import COUNTER, compile_text
from cuda_rig import emulated, needs_emulator

import lanec
from lanec.codegen.cuda.toolchain import core
from lanec.lanes.backends.cuda import streams
from lanec.lanes.backends.cuda.arrays import copy_of
from lanec.lanes.backends.cuda.driver import open_device
from lanec.lanes.backends.cuda.memory import Allocation
from lanec.lanes.backends.cuda.streams import Stream

X = np.arange(4000, dtype=np.float32).reshape(-1, 8)


@pytest.fixture
def gpu():
    with emulated() as counters:
        yield counters


@pytest.fixture
def lane(gpu, tmp_path):
    return compile_text(tmp_path, COUNTER, target="cuda", device_results=True)


def view_of(array, stream):
    return core().utils.StridedMemoryView.from_dlpack(array, stream.handle)


@needs_emulator
def test_closing_sequences_and_freeing_arrays_wait_for_nothing(gpu, lane):
    sequences = [lane.sequence() for _ in range(3)]
    results = [x.decode(1) for x in sequences] + [sequences[0].call("double", X)]
    other = Stream(open_device())
    views = [view_of(results[0], other), results[1].__cuda_array_interface__]
    busy = Allocation(other, 8, "a test")
    other.clear(busy.address, 8)
    unfinished = other.record()
    gc.collect()
    allocated, gpu.waits, gpu.device_waits = gpu.allocated, 0, 0
    for sequence in sequences:
        sequence.close()
    assert gpu.allocated < allocated
    del results, views
    assert gpu.allocated < allocated - X.nbytes
    assert (gpu.waits, gpu.device_waits) == (0, 0)
    for count in (600, 1200):  # the working memory grows
        assert lane.sequence().call("double", np.ones((count, 8), np.float32)).numpy().sum() == 16 * count
    assert gpu.device_waits == 0 and not unfinished.is_done


@needs_emulator
def test_a_closed_lane_gives_its_memory_to_the_system_and_its_last_result_waits_for_nothing(gpu, lane):
    result = lane.sequence().call("double", X)
    lane.close()
    assert gpu.reserved == gpu.allocated == X.nbytes and gpu.device_waits  # its kernels were unloaded
    np.testing.assert_array_equal(result, 2 * X)
    gpu.device_waits = 0
    del result
    gc.collect()
    assert (gpu.allocated, gpu.device_waits) == (0, 0)


@pytest.mark.parametrize("protocol", ["dlpack", "cuda_array_interface"])
def test_a_result_lasts_until_another_librarys_stream_has_read_it(lane, protocol):
    """That stream is not the one that the library named."""
    named, reading = Stream(open_device()), Stream(open_device())
    result = lane.sequence().call("double", X)[1:, ...]
    lane.synchronize()
    address = view_of(result, named).ptr if protocol == "dlpack" else result.__cuda_array_interface__["data"][0]
    download = reading.receive(address, result.nbytes)
    del result
    lane.sequence().call("double", -X)
    np.testing.assert_array_equal(download.result().view(np.float32), 2 * X[1:].ravel())


def test_a_consumers_stream_runs_behind_the_lanes(lane):
    result = lane.sequence().call("double", X)
    lane.backend.stream.clear(result.address, result.nbytes)
    theirs = Stream(open_device())
    assert not theirs.read(view_of(result, theirs).ptr, result.nbytes).any()


def test_empty_and_scalar_arrays_are_shared(lane):
    result, theirs = lane.sequence().call("double", X), Stream(open_device())
    for array in (result[500:, ...], result[3, ...][2, ...]):
        copy = copy_of(array, theirs)
        assert copy.shape == array.shape and np.array_equal(copy.numpy(), array.numpy())


class Foreign:
    """Another library's array over some of `X`. It may give its start as an offset in bytes, as DLPack allows."""

    def __init__(self, shape, strides=None, dtype=np.float32, offset=0):
        self._memory = Allocation(stream := Stream(open_device()), X.nbytes, "a test")
        stream.send(self._memory.address, X)
        stream.synchronize()
        buffer, self._offset = core().Buffer.from_handle(self._memory.address, X.nbytes), offset
        self._view = core().utils.StridedMemoryView.from_buffer(buffer, shape, strides, dtype=np.dtype(dtype))
        self.__dlpack_device__ = self._view.__dlpack_device__

    def __dlpack__(self, stream=None):
        capsule = self._view.__dlpack__()
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_uint64.from_address(tensor + 40).value = self._offset  # DLTensor's `byte_offset`
        return capsule


def test_an_argument_may_start_at_an_offset(lane):
    np.testing.assert_array_equal(lane.sequence().call("double", Foreign((3, 8), offset=64)), 2 * X[2:5])


@pytest.mark.parametrize(
    ("array", "words"),
    [({"strides": (16, 1)}, "not contiguous"), ({"dtype": ml_dtypes.bfloat16}, "bfloat16|bf16")],
)
def test_an_argument_that_cannot_be_copied_as_it_is_is_refused(lane, array, words):
    with pytest.raises(lanec.Error, match=words):
        lane.sequence().call("double", Foreign((3, 8), **array))


def test_a_large_read_pins_little(gpu, monkeypatch):
    monkeypatch.setattr(streams, "LARGEST_COPY", 4096)
    memory = Allocation(stream := Stream(open_device()), X.nbytes, "a test")
    stream.send(memory.address, X)
    pinned = gpu and gpu.pinned
    np.testing.assert_array_equal(stream.read(memory.address, X.nbytes).view(np.float32), X.ravel())
    assert not gpu or gpu.pinned - pinned == 4096


def test_a_dropped_download_does_not_land_in_another_streams_upload(gpu):
    first, second = Stream(open_device()), Stream(open_device())
    zeros, target = Allocation(first, X.nbytes, "a test"), Allocation(second, X.nbytes, "a test")
    first.clear(zeros.address, X.nbytes)
    first.receive(zeros.address, X.nbytes)
    second.send(target.address, X)
    first.synchronize()
    np.testing.assert_array_equal(second.read(target.address, X.nbytes).view(np.float32), X.ravel())
