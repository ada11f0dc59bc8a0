"""Closing a lane frees what it holds at once, and leaves nothing that can crash."""

import gc
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from compiling import compile_text
from cuda_rig import emulated, needs_emulator
from goldens import golden_lane
from small_lanes import settles, tokens

import lanec
from lanec.lanes.backends.wgpu.device import open_device

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
CLOSED = "this lane is closed"

# A prompt of 2,000 tokens takes minutes.
SLOW = """
tensor w[1024, 1024]
tensor x[1024] = 1
step decode(token, pos) {
  y = x
  for i in range(100) { y = tanh(w @ y) }
  x := y
  return y
}
"""


@pytest.fixture(autouse=True)
def no_collector():
    """Nothing may wait for a collection."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(params=["cpu", "numpy", "cuda", "wgpu"])
def target(request, monkeypatch):
    if request.param == "cuda":
        with emulated():
            yield "cuda"
        return
    if request.param == "wgpu":
        try:
            monkeypatch.setattr(open_device(), "software", False)  # or it gives a notice
        except lanec.Error as error:
            pytest.skip(error.diagnostic.message)
    yield request.param


def started(lane):
    sequence = lane.sequence()
    return sequence, sequence.prefill(tokens(5))


def test_later_use_is_refused_and_results_stay(target, tmp_path):
    lane = golden_lane("llama", target)
    sequence, logits = started(lane)
    name = next(iter(sequence.state))
    results = logits, sequence.state[name]
    copies = [x.copy() for x in results]
    sequence.save(tmp_path / "saved")
    lane.close()
    lane.close()
    uses = [
        lane.sequence,
        lane.synchronize,
        lambda: lane.prefetch(1),
        lambda: lane.restore(tmp_path / "saved"),
        lambda: lane.decode([sequence], [1]),
        lambda: list(lane.generate([1], 2)),
        sequence.fork,
        lambda: sequence.decode(1),
        lambda: sequence.prefill([1, 2]),
        lambda: sequence.call("decode", 1, 0),
        lambda: sequence.rollback(1),
        lambda: sequence.reserve(1),
        lambda: sequence.state[name],
        lambda: sequence.save(tmp_path / "other"),
    ]
    for use in uses:
        with pytest.raises(lanec.Error, match=CLOSED):
            use()
    sequence.close()
    lane.abort()
    assert lane.closed and lane.usage() == (0, 0) and lane.budget.used == 0 and target in repr(lane)
    for result, copy in zip(results, copies, strict=True):
        np.testing.assert_array_equal(result, copy)


@on_linux
def test_threads_and_mappings_go():
    def held():
        maps = Path("/proc/self/maps").read_text()
        return len(os.listdir("/proc/self/task")), maps.count("lanec-weights-"), maps.count("lanec-constants-")

    golden_lane("llama", "cpu").close()  # libraries that start threads of their own have done so
    threads, weights, constants = before = held()
    lane = golden_lane("llama", "cpu", threads=3)
    sequence, _ = started(lane)
    with pytest.raises(lanec.Error) as failure:  # its traceback holds the back end
        sequence.decode(9999)
    assert held() == (threads + 2, weights + 1, constants + 1)
    lane.close()
    assert settles(lambda: held()[:2] == before[:2])
    del failure
    assert held() == before


@needs_emulator
def test_cuda_keeps_only_the_results():
    with emulated() as gpu:
        before = gpu.allocated
        lane = golden_lane("llama", "cuda", device_results=True)
        _sequence, logits = started(lane)
        expected = np.asarray(logits)
        assert gpu.allocated > before + lane.backend.weight_bytes
        lane.close()
        assert gpu.allocated - before < logits.nbytes + 1024
        np.testing.assert_array_equal(np.asarray(logits), expected)
        del logits
        assert gpu.allocated == before


@pytest.mark.parametrize("target", ["wgpu"], indirect=True)
def test_wgpu_keeps_no_buffer(target):
    def buffers():
        return pytest.importorskip("wgpu").diagnostics.object_counts.get_dict()["Buffer"]["count"]

    before = buffers()
    lane = golden_lane("llama", target)
    _sequence, _ = started(lane)
    assert buffers() > before
    lane.close()
    assert buffers() == before


def test_closing_stops_another_threads_calls(target):
    lane, running = golden_lane("llama", target), threading.Event()
    sequence, expected = started(lane)

    def work():
        while True:
            sequence.rollback(4)
            np.testing.assert_allclose(sequence.decode(tokens(5)[4]), expected, atol=0.01)
            running.set()

    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(work)
        assert running.wait(60)
        lane.close()
        with pytest.raises(lanec.Error, match=CLOSED):
            worker.result()


@pytest.mark.parametrize("by_signal", [False, True])
def test_closing_interrupts_a_long_forward_pass(tmp_path, by_signal):
    lane = compile_text(tmp_path, SLOW, target="cpu", threads=2, context=2000, chunk=2000)
    sequence = lane.sequence()
    old = signal.signal(signal.SIGUSR1, lambda *_: lane.close())
    timer = threading.Timer(0.2, (lambda: os.kill(os.getpid(), signal.SIGUSR1)) if by_signal else lane.close)
    timer.start()
    try:
        with pytest.raises(lanec.Error, match=CLOSED):
            sequence.prefill([0] * 2000)
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, old)
    assert lane.budget.used == 0
