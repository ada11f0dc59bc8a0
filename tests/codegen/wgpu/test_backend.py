"""Sequences on the wgpu target, the adapter's limits, and what users are told."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from agreement import TOLERANCES
from compiling import compile_text
from goldens import FOLDER, check_golden, expected, golden_lane

import lanec
from lanec.cli import main
from lanec.lanes.backends.wgpu import device as adapters
from lanec.lanes.state.sequence import feed
from lanec.tools.doctor import examine

HYBRID = "jamba"  # attention, a scan and routed experts
TOKENS, LOGITS = expected(HYBRID)
COUNTER = """
tensor total[4]
step decode(token, pos) {
  total := total * 0.5 + f32(arange(4) + token)
  return outer(total, f32(arange(250)))
}
"""


def assert_logits(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", [HYBRID, "llama"])
def test_golden(name, device):
    """Here, since the tests below run the same pipelines, and building them takes most of the time."""
    check_golden(name, "wgpu")


def test_forks_rollbacks_batches_and_restored_sequences(device, tmp_path):
    lane = golden_lane(HYBRID, "wgpu")
    first = lane.sequence()
    first.prefill(TOKENS[:34])
    second, third = first.fork(), first.fork()
    second.prefill([1, 2, 3])
    second.rollback(35)
    second.rollback(20)
    third.save(tmp_path / "saved")
    batch = [first, second, lane.restore(tmp_path / "saved"), lane.sequence()]
    assert_logits(lane.decode(batch, TOKENS[[34, 20, 34, 0]]), LOGITS[[34, 20, 34, 0]])
    with pytest.raises(lanec.Error, match="1000000"):
        lane.decode([first, third], [TOKENS[35], 1_000_000])
    assert_logits(lane.decode([first, third], TOKENS[[35, 34]]), LOGITS[[35, 34]])
    assert_logits(golden_lane(HYBRID, "numpy").restore(tmp_path / "saved").decode(TOKENS[34]), LOGITS[34])


@pytest.mark.parametrize("cache", ["f16", "q8_0"])
def test_narrow_caches_roll_back_by_truncation(cache, device):
    tokens, results = expected("llama")[0], []
    for target in ("wgpu", "numpy"):
        sequence = golden_lane("llama", target, cache=cache).sequence()
        sequence.prefill([*tokens[:33], 1, 2, 3])
        sequence.rollback(33)
        results.append(sequence.prefill(tokens[33:], all_logits=True))
    np.testing.assert_allclose(*results, rtol=0, atol=TOLERANCES[cache] * np.abs(results[1]).max())


def test_an_aborted_call_leaves_its_sequence_as_it_was(device, monkeypatch):
    lane, submit = golden_lane(HYBRID, "wgpu"), device.submit
    sequence = lane.sequence()
    with monkeypatch.context() as patch, pytest.raises(lanec.Error, match="aborted"):
        patch.setattr(device, "submit", lambda *work: (submit(*work), lane.abort()))
        sequence.prefill(TOKENS)
    assert_logits(sequence.prefill(TOKENS[:3]), LOGITS[2])


def test_a_batch_that_outgrows_a_binding_is_split(device, tmp_path):
    device.limits = device.limits._replace(binding_bytes=32 << 10)
    ours, theirs = (compile_text(tmp_path, COUNTER, target=target) for target in ("wgpu", "numpy"))
    tokens = np.arange(41)
    for run in (
        lambda lane: lane.sequence().prefill(tokens, all_logits=True),
        lambda lane: lane.sequence().prefill(np.tile(tokens, 12)),
        lambda lane: lane.decode([lane.sequence() for _ in tokens], tokens),
    ):
        np.testing.assert_allclose(run(ours), run(theirs), rtol=1e-6)


REFUSED = {
    "a row of `w` is larger": "tensor w[2, 9000]\nstep f(x: f32) { return w @ (ones([9000]) * x) }",
    "`w` would take 32 bindings": "tensor w[256, 1024]\nstep f(x: f32) { return w @ (ones([1024]) * x) }",
    "the largest is `w`": "tensor w[9000]\nstep f(x: f32) { return sum(w * x) }",
    "state would take": "tensor w[9000]\nstep f(x: f32) { w := w + x\n return w[0] }",
    "this call of `f` needs": "step f(x: f32) { return f32(arange(100))[:, none] * (f32(arange(100)) + x) }",
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_fit_is_refused_by_name(message, device, tmp_path):
    device.limits = device.limits._replace(binding_bytes=32 << 10, bindings=16)
    with pytest.raises(lanec.Error, match=message):
        compile_text(tmp_path, REFUSED[message], target="wgpu").sequence().call("f", 1.0)


def test_a_long_loop_is_right_or_refused(device, tmp_path):
    """Mesa's limit is on all of a thread's loops together, so two short ones can pass it too."""
    text = "step f(x[T]) { return cumsum(cumsum(x) % 2)[-1] }"
    sequence = compile_text(tmp_path, text, target="wgpu").sequence()
    for count in (70_000, 40_000):
        try:
            assert sequence.call("f", np.ones(count, np.int32)) == count // 2
        except lanec.Error as error:
            assert "llvmpipe" in str(error) and "65,535 iterations" in str(error)
    assert sequence.call("f", np.ones(20_000, np.int32)) == 10_000


def test_long_scans_and_wide_grids_take_several_dispatches(device, tmp_path):
    text = """
    tensor total[400]
    step decode(token, pos) {
      total := cumsum(total) * 0.001 + token
      return total
    }
    step rows(x[T]) { return x + 1 }
    """
    tokens = np.arange(300) % 7  # 120,000 iterations for one thread
    ours, theirs = (compile_text(tmp_path, text, target=target).sequence() for target in ("wgpu", "numpy"))
    np.testing.assert_allclose(ours.prefill(tokens), theirs.prefill(tokens), rtol=1e-5)
    np.testing.assert_array_equal(ours.call("rows", np.arange(70_000)), np.arange(70_000) + 1)


def test_a_loop_over_time_takes_sequences_of_unequal_lengths(device, tmp_path):
    text = """
    tensor w[8, 8]
    tensor h[8]
    step decode(token, pos) {
      h := tanh(w @ h + token * 0.1)
      return h
    }
    """
    weights = {"w": np.random.default_rng(0).normal(0, 0.3, (8, 8)).astype(np.float32)}
    ours, theirs = (compile_text(tmp_path, text, weights, target=target) for target in ("wgpu", "numpy"))
    assert ours.backend.plan.steps["decode"].loops
    tokens = [[1, 2], [3, 4, 5, 6, 7], [8]]
    assert_logits(*(feed([lane.sequence() for _ in tokens], tokens, [2, 3, 1]) for lane in (ours, theirs)))


def test_traces_run(device):
    x = np.linspace(-3, 3, 210, dtype=np.float16).reshape(3, 70)
    result = lanec.jit(lambda x: np.tanh(x) * 2 + x, target="wgpu")(x)
    np.testing.assert_allclose(result, np.tanh(x) * 2 + x, rtol=2e-3)


def test_a_software_adapter_says_so_and_is_never_automatic(device, tmp_path):
    device.software = True
    (tmp_path / "p.step").write_text("step f(x) { return x + 1 }")
    with pytest.warns(lanec.Notice, match="is a software adapter"):
        lanec.compile(tmp_path / "p.step", weights="random", target="wgpu")
    assert lanec.compile(tmp_path / "p.step", weights="random").model.target.name != "wgpu"
    report = examine("wgpu")
    assert report["ok"] and "a software adapter" in report["targets"]["wgpu"]["detail"]


def package_with(*adapters):
    infos = [SimpleNamespace(info={"adapter_type": kind, "backend_type": interface}) for kind, interface in adapters]
    return SimpleNamespace(gpu=SimpleNamespace(enumerate_adapters_sync=lambda: infos))


@pytest.fixture
def afresh(monkeypatch):
    monkeypatch.setattr(adapters, "_open", adapters._open.__wrapped__)


@pytest.mark.parametrize(
    ("package", "cure"), [(None, "lanec[wgpu]"), (package_with(("DiscreteGPU", "OpenGL")), "mesa-vulkan-drivers")]
)
def test_what_is_missing_is_named_with_its_cure(package, cure, afresh, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "wgpu", package)
    with pytest.raises(lanec.Error) as failure:
        compile_text(tmp_path, "step f(x) { return x }", target="wgpu")
    assert cure in failure.value.diagnostic.hint


def test_a_gpu_is_preferred_to_a_software_adapter(afresh, monkeypatch):
    package = package_with(("CPU", "Vulkan"), ("IntegratedGPU", "Vulkan"), ("DiscreteGPU", "Metal"))
    monkeypatch.setitem(sys.modules, "wgpu", package)
    monkeypatch.setattr(adapters, "Device", lambda adapter, _: adapter.info["adapter_type"])
    assert adapters.open_device() == "DiscreteGPU"


def test_explain_writes_whole_modules(device, tmp_path, capsys):
    command = ["explain", "--weights", FOLDER / "llama", "--target", "wgpu", "--emit", tmp_path, "--json"]
    assert main(list(map(str, command))) == 0
    files = json.loads(capsys.readouterr().out)["code"]["files"]
    assert {name.split("_")[1] for name in files} == {"stages.wgsl", "matmul.wgsl", "attention.wgsl"}
    for name in files:
        source = (tmp_path / name).read_text()
        assert device.pipeline(source, source.count("@group(1)"))
