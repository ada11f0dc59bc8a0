"""`rfft` in a CUDA lane: by the generated kernel, and through pyvkfft."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np
import pytest
from compiling import compile_text
from cuda_rig import EVERYTHING, REAL_GPU, emulated, needs_emulator
from tiny_whisper import WHISPER, check_logits, chirps
from transforms import LENGTHS, PLACES, assert_spectrum, check_lengths, check_places, lengths_program, signals

import lanec
from lanec.lanes.backends.cuda import self_test
from lanec.lanes.backends.cuda.driver import open_device
from lanec.lanes.backends.cuda.streams import Stream

TEXT = lengths_program(LENGTHS) + PLACES
FEW = (2, 105, 400, 34)  # PoCL compiles a kernel for each


def install(monkeypatch, plan):
    """Makes `plan` pyvkfft.cuda's VkFFTApp."""
    monkeypatch.setitem(sys.modules, "pyvkfft", SimpleNamespace(__spec__=ModuleSpec("pyvkfft", None)))
    monkeypatch.setitem(sys.modules, "pyvkfft.cuda", plan and SimpleNamespace(VkFFTApp=plan))


def through(transform, calls):
    """A VkFFTApp that takes the emulator's memory to the host and back, in the order of the stream that it is given."""

    def plan(shape, dtype, stream, **options):
        run, queue = transform(shape, dtype, **options), Stream(open_device(), stream)

        def fft(points):
            calls.append(shape)
            lines = queue.receive(points.gpudata, 8 * shape[0] * shape[1]).result().view(points.dtype)
            queue.send(points.gpudata, run(lines.reshape(points.shape)))

        return SimpleNamespace(fft=fft)

    return plan


def check_one_line_spoils_no_other(lane):
    x = signals(3, max(FEW))
    x[1] = np.nan
    both = lane.sequence().call("spectra", x)[FEW.index(400)]
    assert_spectrum(both[::2, 0], both[::2, 1], x[::2])


def test_the_generated_kernel(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyvkfft", None)
    with emulated(seed=1):
        lane = compile_text(tmp_path, TEXT, target="cuda")
        assert not lane.backend.notices
        check_lengths(lane, LENGTHS, signals(3, max(LENGTHS)))
        check_places(lane)


@needs_emulator
def test_the_kernels_around_a_library(tmp_path, monkeypatch):
    calls = []
    install(monkeypatch, through(lambda *_, **__: lambda lines: np.fft.fft(lines).astype(np.complex64), calls))
    with emulated(seed=2), np.errstate(all="ignore"):
        lane = compile_text(tmp_path, TEXT, target="cuda")
        calls.clear()  # the self-test's
        for _ in range(2):  # a second call would otherwise be a graph
            check_lengths(lane, LENGTHS, signals(3, max(LENGTHS)))
        assert sorted({points for _, points in calls}) == [3, 17, 101, 105, 143, 200, 4096]
        assert len(calls) == 14
        check_places(lane)
        assert len(calls) == 15
        timers = [lane.backend.time_launches(step) for step in lane.steps]  # as for `lanec profile`
        check_places(lane)
        assert len(calls) == 16 and any(seconds.all() for seconds in timers)


@needs_emulator
def test_pyvkfft_on_opencl(tmp_path, monkeypatch):
    vkfft = pytest.importorskip("pyvkfft.opencl", reason="pyvkfft with OpenCL is not installed", exc_type=ImportError)
    cl, arrays = map(importlib.import_module, ("pyopencl", "pyopencl.array"))
    try:
        queue = cl.CommandQueue(cl.create_some_context(interactive=False))
    except cl.Error:
        pytest.skip("there is no OpenCL device; PoCL gives one")

    def transform(shape, dtype, **options):
        plan = vkfft.VkFFTApp(shape, dtype, queue, **options)
        return lambda lines: plan.fft(arrays.to_device(queue, lines)).get()

    calls = []
    install(monkeypatch, through(transform, calls))
    monkeypatch.setattr(self_test, "find_fault", lambda *_: "")  # PoCL would compile a kernel for each of its sizes
    with emulated(seed=3):
        lane = compile_text(tmp_path, lengths_program(FEW), target="cuda")
        check_lengths(lane, FEW, signals(3, max(FEW)))
        check_one_line_spoils_no_other(lane)
    assert len(calls) == 6


@pytest.mark.skipif(not REAL_GPU, reason="pyvkfft's CUDA back end needs a real GPU")
def test_pyvkfft_on_cuda(tmp_path):
    pytest.importorskip("pyvkfft.cuda", reason="the `fft` extra is not installed", exc_type=(ImportError, OSError))
    lane = compile_text(tmp_path, TEXT, target="cuda")
    assert not lane.backend.notices
    for rows in (3, 3, 200):
        check_lengths(lane, LENGTHS, signals(rows, max(LENGTHS)))
    check_places(lane)
    check_one_line_spoils_no_other(compile_text(tmp_path, lengths_program(FEW), target="cuda"))


@needs_emulator
def test_a_library_that_does_not_work_is_reported(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("VkFFT error 3002")

    with emulated():
        install(monkeypatch, None)
        lane = compile_text(tmp_path, TEXT, target="cuda")
        assert "pyvkfft cannot use CUDA" in lane.backend.notices[0]
        check_lengths(lane, LENGTHS, signals(1, max(LENGTHS)))
        install(monkeypatch, refuse)
        with pytest.raises(lanec.Error, match="pyvkfft failed: VkFFT error 3002"):
            compile_text(tmp_path, TEXT, target="cuda").sequence().call("spectra", signals(1, max(LENGTHS)))


@pytest.mark.skipif(not (REAL_GPU or EVERYTHING), reason="slow on the emulator: LANEC_TEST_ALL=1 runs it")
@pytest.mark.filterwarnings("ignore:.*pyvkfft cannot use CUDA")
def test_whisper_matches_transformers():
    with emulated():
        lane = lanec.compile(weights=WHISPER, target="cuda", cache="f32", precision="full")
        check_logits(lane, tolerance=2e-3)  # tensor cores multiply pairs of halves
        options = {"language": "en", "timestamps": False}
        reference = lanec.compile(weights=WHISPER, target="numpy", cache="f32")
        assert len({x.transcribe(chirps(1.3, 2), **options).result().text for x in (lane, reference)}) == 1
