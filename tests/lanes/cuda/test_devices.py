"""A machine with several GPUs."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from compiling import COUNTER, compile_text
from cuda_rig import Device, emulated, needs_emulator
from safetensors.numpy import save_file

import lanec
from lanec.cli import main
from lanec.lanes.backends.cuda import driver
from lanec.lanes.backends.cuda.driver import call, open_device
from lanec.lanes.backends.cuda.streams import Stream

pytestmark = needs_emulator

X = np.arange(16, dtype=np.float32).reshape(2, 8)


@pytest.fixture
def gpus():
    with emulated(count=2) as counters:
        yield counters


def test_a_lane_touches_only_its_device(gpus, tmp_path):
    lane = compile_text(tmp_path, COUNTER, target="auto", device=1, device_results=True)
    result = lane.sequence().decode(4)
    assert (lane.target, result.__dlpack_device__(), result.numpy().tolist()) == ("cuda", (2, 1), [4] * 8)
    assert gpus[1].graph_launches and (gpus[0].reserved, gpus[0].pinned, list(driver._devices)) == (0, 0, [1])


def test_two_lanes_take_turns_and_share_a_build(gpus, tmp_path):
    (tmp_path / "p.step").write_text("tensor w[1]" + COUNTER.replace("total + pos", "total * w[0] + pos"))
    save_file({"w": np.float32([1])}, tmp_path / "model.safetensors")
    lanes = [lanec.compile(tmp_path / "p.step", weights=tmp_path, target="cuda", device=n) for n in (0, 1)]
    assert lanes[1].backend.build.reused
    first, second = (lane.sequence() for lane in lanes)
    gpus[0].graph_launches = gpus[1].graph_launches = 0
    assert [x.decode(token)[0] for x, token in [(first, 4), (second, 8), (first, 2), (second, 0)]] == [4, 8, 5, 5]
    assert [gpu.graph_launches for gpu in gpus] == [2, 2]
    lanes[0].close()
    assert gpus[0].allocated == 0 and second.decode(1)[0] == 5


@pytest.mark.parametrize("has_device", [False, True])
def test_the_callers_current_device_stays(gpus, tmp_path, has_device):
    def work():
        if has_device:
            call("cuCtxSetCurrent", open_device(0).context)
        contexts = [call("cuCtxGetCurrent")]
        lane = compile_text(tmp_path, COUNTER, target="cuda", device=1, device_results=True)
        result = lane.sequence().call("double", X)
        for action in (result.numpy, result.__dlpack__, lambda: lane.sequence().call("double", result), lane.close):
            contexts.append(call("cuCtxGetCurrent"))
            action()
        return {int(x) for x in (*contexts, call("cuCtxGetCurrent"))}

    with mock.patch.object(driver, "Device", Device), ThreadPoolExecutor(1) as thread:  # it opens them on its own
        (context,) = thread.submit(work).result()
    assert bool(context) == has_device


def test_streams_and_arrays_of_another_device_are_refused(gpus, tmp_path):
    stream = Stream(open_device(1))
    with pytest.raises(lanec.Error, match=r"(?s)stream is on CUDA device 1.*`device=1`"):
        compile_text(tmp_path, COUNTER, target="cuda", stream=stream.handle)
    lane = compile_text(tmp_path, COUNTER, target="cuda", device=1, stream=stream.handle, device_results=True)
    with pytest.raises(lanec.Error, match="array is on CUDA device 1, not 0"):
        compile_text(tmp_path, COUNTER, target="cuda").sequence().call("double", lane.sequence().call("double", X))


def test_the_default_stream_is_that_of_the_lanes_device(gpus, tmp_path):
    lane = compile_text(tmp_path, COUNTER, target="cuda", device=1, stream=0, device_results=True)
    np.testing.assert_array_equal(lane.sequence().call("double", lane.sequence().call("double", X)), 4 * X)
    lane.close()
    assert (gpus[0].reserved, gpus[1].allocated) == (0, 0)


@pytest.mark.parametrize(
    ("target", "device", "words"),
    [
        ("cuda", 2, r"(?s)no CUDA device 2.*0 \(Emulated GPU\), 1 \("),
        ("auto", 2, "no CUDA device 2"),
        *(("cuda", bad, "`device` cannot be") for bad in (-1, True, "cuda:1")),
        *((other, 0, f"the `{other}` target has none") for other in ("cpu", "numpy", "wgpu")),
    ],
)
def test_a_bad_device_is_refused(gpus, tmp_path, target, device, words):
    with pytest.raises(lanec.Error, match=words):
        compile_text(tmp_path, COUNTER, target=target, device=device)


def test_a_traced_function_runs_on_the_device_that_it_names(gpus):
    for device in (1, 0):
        result = lanec.jit(np.negative, target="cuda", device=device, device_results=True)(X)
        assert result.__dlpack_device__() == (2, device) and np.array_equal(result.numpy(), -X)


def test_the_command_line_chooses_a_device(gpus, tmp_path):
    (tmp_path / "p.step").write_text(COUNTER)
    command = ["bench", str(tmp_path / "p.step"), "--weights", "random", "--prefill", "0", "--decode", "2"]
    assert main([*command, "--device", "1"]) == 0
    assert gpus[1].graph_launches and not gpus[0].graph_launches
