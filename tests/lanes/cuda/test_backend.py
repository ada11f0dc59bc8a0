"""What the host does for a CUDA lane, through the real bindings."""

import gc
import os
import subprocess
import sys

import numpy as np
import pytest
from compiling import COUNTER, compile_text
from cuda_rig import REAL_GPU, emulated, needs_emulator, needs_nvrtc
from goldens import expected, golden_lane

import lanec
from lanec.codegen.cuda import toolchain
from lanec.lanes.backends.base import Segment
from lanec.lanes.backends.cuda import driver
from lanec.lanes.backends.cuda.driver import open_device
from lanec.lanes.backends.cuda.memory import Allocation
from lanec.lanes.backends.cuda.staging import MOST_IN_FLIGHT, UPLOAD_BYTES
from lanec.lanes.backends.cuda.streams import Stream

TOKENS, LOGITS = expected("llama")


def assert_logits(got, rows):
    np.testing.assert_allclose(got, LOGITS[rows], rtol=0, atol=1e-4)


@pytest.fixture
def gpu():
    with emulated() as counters:
        yield counters


@pytest.fixture
def lane(gpu):
    return golden_lane("llama", "cuda")


@needs_emulator
def test_a_step_is_one_graph_launch_and_one_wait(gpu, lane):
    sequence = lane.sequence()
    sequence.prefill(TOKENS[:20])
    gpu.launches = gpu.graph_launches = gpu.graph_kernels = gpu.early_kernels = gpu.waits = 0
    for at in range(20, 30):
        assert_logits(sequence.decode(TOKENS[at]), at)
    assert (gpu.launches, gpu.graph_launches, gpu.waits) == (0, 10, 10)
    assert gpu.graph_kernels / 2 < gpu.early_kernels < gpu.graph_kernels <= 10 * (2 * 5 + 5)  # two layers


def test_batches_of_a_bucket_share_a_graph(gpu, lane):
    starts = [0, 3, 18, 31, 32, 33, 7, 1]
    sequences = [lane.sequence() for _ in starts]
    for sequence, start in zip(sequences[1:], starts[1:], strict=True):
        sequence.prefill(TOKENS[:start])
    before = gpu and (gpu.graphs, gpu.graph_launches)
    for count in (8, 5, 7):
        rows = [sequence.pos for sequence in sequences[:count]]
        assert_logits(lane.decode(sequences[:count], TOKENS[rows]), rows)
    assert not gpu or (gpu.graphs - before[0], gpu.graph_launches - before[1]) == (1, 3)


@needs_emulator
def test_a_prefill_of_a_size_seen_before_is_a_graph(gpu, lane):
    for count, graphs in [(25, 0), (30, 1), (19, 2)]:
        assert_logits(lane.sequence().prefill(TOKENS[:count]), count - 1)
        assert gpu.graph_launches == graphs


def test_fork_rollback_and_files(lane, tmp_path):
    sequence = lane.sequence()
    sequence.prefill(TOKENS[:35])
    fork = sequence.fork()
    sequence.rollback(20)
    sequence.prefill(TOKENS[:18])  # other tokens, over a page that the two shared
    assert_logits(fork.decode(TOKENS[35]), 35)
    sequence.rollback(9)
    assert_logits(sequence.prefill(TOKENS[9:12]), 11)
    fork.save(tmp_path / "state")
    assert_logits(lane.restore(tmp_path / "state").decode(TOKENS[36]), 36)


def test_a_failed_check_leaves_the_sequence_as_it_was(lane):
    sequence = lane.sequence()
    with pytest.raises(lanec.Error, match="9999"):
        sequence.prefill([*TOKENS[:20], 9999])
    assert_logits(sequence.prefill(TOKENS[:3]), 2)


def abort_once_queued(lane, monkeypatch):
    def receive(*arguments):
        monkeypatch.undo()
        lane.abort()
        return lane.backend.stream.receive(*arguments)

    monkeypatch.setattr(lane.backend.stream, "receive", receive)


def test_an_aborted_call_is_undone(lane, monkeypatch):
    sequence = lane.sequence()
    sequence.prefill(TOKENS[:5])
    abort_once_queued(lane, monkeypatch)
    with pytest.raises(lanec.Error, match="aborted"):
        sequence.prefill(TOKENS[:30])
    assert_logits(sequence.prefill(TOKENS[5:30]), 29)


@needs_emulator
def test_an_abort_overtakes_queued_kernels(gpu, tmp_path, monkeypatch):
    lane = compile_text(tmp_path, COUNTER, target="cuda")
    state = lane.backend.new_state()

    def run():
        lane.abortable(lambda: lane.backend.run("decode", [Segment(state, (np.int32([3]),), 0)]))

    abort_once_queued(lane, monkeypatch)
    with pytest.raises(lanec.Error, match="aborted"):
        run()
    assert not state.read("total").any()
    run()
    assert (state.read("total") == 3).all()


@needs_emulator
def test_running_out_of_memory_leaves_the_lane_usable(gpu, lane):
    sequence = lane.sequence()
    sequence.prefill(TOKENS[:3])
    plenty, gpu.memory = gpu.memory, gpu.allocated + 1000
    with pytest.raises(lanec.Error, match=r"no room for a batch of \d+ rows.*kB needed, .* free"):
        sequence.prefill(TOKENS[3:36])
    assert_logits(sequence.decode(TOKENS[3]), 3)
    gpu.memory = plenty
    assert_logits(sequence.prefill(TOKENS[4:36]), 35)


@needs_emulator
def test_weights_that_do_not_fit_are_named():
    with emulated():
        golden_lane("llama", "cuda")  # so that the self-test is behind it
    with emulated(memory=10_000), pytest.raises(lanec.Error, match=r"no room for the weights: .*kB needed"):
        golden_lane("llama", "cuda")


@needs_emulator
def test_a_dropped_lane_frees_its_memory(gpu):
    golden_lane("llama", "cuda").sequence().prefill(TOKENS)
    gc.collect()
    assert gpu.allocated == 0


@needs_emulator
def test_copies_do_not_wait(gpu):
    stream = Stream(open_device())
    memory, data = Allocation(stream, 1000, "a test"), np.arange(250, dtype=np.int32)
    stream.send(memory.address, data)
    data[:] = -1
    download = stream.receive(memory.address, 1000)
    assert not download.done() and gpu.waits == 0
    stream.synchronize()
    assert download.done() and download.result().view(np.int32).tolist() == list(range(250))


def test_an_upload_larger_than_the_pinned_ring(gpu):
    data = np.arange((MOST_IN_FLIGHT + UPLOAD_BYTES) // 4 + 3, dtype=np.int32)
    memory = Allocation(stream := Stream(open_device()), data.nbytes, "a test")
    stream.send(memory.address, data)
    assert not gpu or gpu.pinned < MOST_IN_FLIGHT + UPLOAD_BYTES
    assert np.array_equal(stream.receive(memory.address, data.nbytes).result().view(np.int32), data)


@needs_emulator
def test_work_goes_to_the_callers_stream(gpu, tmp_path):
    theirs = Stream(open_device())
    lane = compile_text(tmp_path, COUNTER, target="cuda", stream=theirs.handle)
    lane.sequence().reserve(1)  # queues the clearing of its state
    event = theirs.record()
    assert not event.is_done
    lane.synchronize()
    assert event.is_done
    assert lane.sequence().decode(4).tolist() == [4] * 8
    with pytest.raises(lanec.Error, match="not a CUDA stream"):
        compile_text(tmp_path, COUNTER, target="cuda", stream="main")


def test_arrays_pass_between_lanes_by_dlpack(gpu, tmp_path):
    first, second = (compile_text(tmp_path, COUNTER, target="cuda", device_results=on) for on in (True, False))
    x = np.arange(4000, dtype=np.float32).reshape(-1, 8)
    doubled = first.sequence().call("double", x)
    assert doubled.__dlpack_device__() == (2, 0) and doubled.shape == x.shape
    sent = gpu and gpu.bytes_received
    again = first.sequence().call("double", doubled)
    assert not gpu or gpu.bytes_received - sent < 100
    np.testing.assert_array_equal(second.sequence().call("double", again), 8 * x)
    np.testing.assert_array_equal(doubled, 2 * x)


@pytest.mark.skipif(not REAL_GPU, reason="this needs a real GPU")
def test_arrays_and_a_stream_are_shared_with_torch(tmp_path):
    torch = pytest.importorskip("torch")
    lane = compile_text(tmp_path, COUNTER, target="cuda", stream=torch.cuda.Stream(), device_results=True)
    x = torch.arange(4000, dtype=torch.float32, device="cuda").view(-1, 8)
    assert torch.equal(torch.from_dlpack(lane.sequence().call("double", x)), 2 * x)


def test_generating_with_results_on_the_device(lane):
    other = golden_lane("llama", "cuda", device_results=True, chunk=20)
    assert_logits(other.sequence().prefill(TOKENS, all_logits=True).numpy(), slice(None))
    runs = [x.generate(TOKENS[:5].tolist(), 6, ignore_end=True) for x in (lane, other)]
    assert [list(run) for run in runs] == [[], []] and runs[0].tokens == runs[1].tokens


def test_auto_takes_the_gpu(gpu):
    assert golden_lane("llama", "auto").target == "cuda"


@needs_emulator
def test_a_gpu_newer_than_nvrtc_gets_ptx_and_a_notice(tmp_path):
    (tmp_path / "counter.step").write_text(COUNTER)
    with emulated("sm_990"), pytest.warns(lanec.Notice, match="sm_990.*newer than NVRTC"):
        lane = lanec.compile(tmp_path / "counter.step", weights="random", target="cuda")
        assert lane.sequence().decode(4).tolist() == [4] * 8


@needs_emulator
@pytest.mark.parametrize(
    ("device", "words"), [({"arch": "sm_70"}, "sm_75 or later"), ({"driver_version": 12040}, "CUDA 12.4")]
)
def test_an_old_device_or_driver_is_refused_and_auto_says_so(device, words, tmp_path):
    (tmp_path / "counter.step").write_text(COUNTER)
    with emulated(**device):
        with pytest.raises(lanec.Error, match=words):
            lanec.compile(tmp_path / "counter.step", weights="random", target="cuda")
        with pytest.warns(lanec.Notice, match=f"running on the CPU.*{words}"):
            assert lanec.compile(tmp_path / "counter.step", weights="random").target == "cpu"


@needs_emulator
def test_without_cuda_core_auto_takes_the_cpu_and_says_why(gpu, tmp_path, monkeypatch):
    """As beside torch, which brings only cuda-bindings and NVRTC."""
    (tmp_path / "counter.step").write_text(COUNTER)
    monkeypatch.setitem(sys.modules, "cuda.core", None)
    toolchain.core.cache_clear()
    driver.bindings.cache_clear()
    with pytest.warns(lanec.Notice, match=r"(?s)running on the CPU.*needs cuda\.core.*lanec\[cuda\]"):
        assert lanec.compile(tmp_path / "counter.step", weights="random").target == "cpu"


@needs_nvrtc
def test_no_device_gives_the_cure(tmp_path):
    (tmp_path / "counter.step").write_text(COUNTER)
    command = [sys.executable, "-m", "lanec", "run", tmp_path / "counter.step", "--weights", "random", "--tokens", "1"]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([*command, "--target", "cuda"], env=hidden, capture_output=True, text=True)
    assert done.returncode and "`cpu` target" in done.stderr and "Traceback" not in done.stderr


def test_a_forked_child_is_told_to_spawn(lane, monkeypatch):
    sequence = lane.sequence()
    with monkeypatch.context() as patch, pytest.raises(lanec.Error, match="spawn"):
        patch.setattr(lane.backend.device, "_process", -1)
        sequence.decode(1)
    assert_logits(sequence.decode(TOKENS[0]), 0)
