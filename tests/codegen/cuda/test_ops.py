"""Generated CUDA kernels against the interpreter, on the emulator or on a real GPU."""

import re

import numpy as np
import pytest
from agreement import TOLERANCES, assert_agree, assert_rows_agree, lane_for, outcomes
from cases import CASES, CONTEXT
from compiling import as_list, compile_text
from cuda_rig import EVERYTHING, emulated
from random_programs import random_decode, random_steps

from lanec.codegen.cuda import kernels, tiled


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case, tmp_path):
    with emulated(seed=len(case.text)):
        lane = compile_text(tmp_path, case.text, case.weights, context=CONTEXT, cache="f32", target="cuda")
        sequence = lane.sequence()
        case.check(lambda step, args: as_list(sequence.call(step, *args)))


def test_folds_along_a_strided_axis(tmp_path):
    shapes = [(70, 32), (33, 40), (40, 300)]
    params = ", ".join(f"x{n}{list(shape)}: f32" for n, shape in enumerate(shapes))
    text = f"step run({params}) {{ return sum(x0, axis = 0), max(x1, axis = 0), sum(x2, axis = 0) }}"
    xs = [np.random.default_rng(0).normal(-5, 1, shape).astype(np.float32) for shape in shapes]
    with emulated():
        lane = compile_text(tmp_path, text, target="cuda")
        assert lane.backend.build.generated.source.count("lc_reduce_across") == 3
        for got, x, fold in zip(lane.sequence().call("run", *xs), xs, (np.sum, np.max, np.sum), strict=True):
            np.testing.assert_allclose(got, fold(x.astype(np.float64), axis=0), rtol=1e-6)


def checked_softmax_of_matmul(folder, outputs):
    random = np.random.default_rng(0)
    w, x = (random.normal(size=(rows, 8)).astype(np.float32) for rows in (outputs, 18))
    text = f"tensor w[{outputs}, 8]\nstep run(x[T, 8]: f32) {{ return softmax(x @ transpose(w)) }}"
    lane = compile_text(folder, text, {"w": w}, target="cuda")
    weights = np.exp(x.astype(np.float64) @ w.T)
    np.testing.assert_allclose(lane.sequence().call("run", x), weights / weights.sum(1, keepdims=True), rtol=2e-5)
    return lane


def test_tiles_that_outgrow_a_warp(tmp_path):
    with emulated("sm_75"):
        source = checked_softmax_of_matmul(tmp_path, 4000).backend.build.generated.source
    assert "using Threads = lc_thread_block" in source


def test_tiles_that_outgrow_shared_memory(tmp_path, monkeypatch):
    """Devices differ in how much they have, so here none has enough."""
    monkeypatch.setattr(kernels, "SHARED_KB", dict.fromkeys(range(75, 130), 46 + kernels.STATIC_KB))
    with emulated():
        source = checked_softmax_of_matmul(tmp_path, 4090).backend.build.generated.source
    assert re.search(r"streamed_matmul1_t {[^}]*ON_CHIP = 0", source)
    assert re.search(r"finish_outputs_t {[^}]*ON_CHIP = 0", source)


@pytest.mark.parametrize("seed", range(6 if EVERYTHING else 2))
def test_random_steps(seed, tmp_path):
    program = random_steps(seed, large=seed % 2 == 1)
    with emulated(seed=seed):
        results = outcomes(lane_for(tmp_path, program, target="cuda"), program)
    assert_agree(results, outcomes(lane_for(tmp_path, program, target="numpy"), program), TOLERANCES["f32"])


@pytest.mark.parametrize("seed", range(18 if EVERYTHING else 3))
def test_random_decode(seed, tmp_path):
    program, cache = random_decode(seed), list(TOLERANCES)[seed % 3]
    with emulated(seed=seed):
        lane = lane_for(tmp_path, program, cache, target="cuda")
        results = outcomes(lane, program)
        assert_agree(results, outcomes(lane_for(tmp_path, program, cache, target="numpy"), program), TOLERANCES[cache])
        assert_rows_agree(lane, program, results, TOLERANCES[cache])


@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolution_prepares_its_patches_a_slab_at_a_time(groups, tmp_path, monkeypatch):
    monkeypatch.setattr(tiled, "MOST_PREPARED", 1 << 16)
    text = f"tensor w[4, {8 // groups}, 3]\nstep run(x[T, 8]: f32) {{ return conv1d(x, w, groups = {groups}) }}"
    x = np.random.default_rng(0).normal(size=(280 // groups, 8))
    expected = compile_text(tmp_path, text, target="numpy").sequence().call("run", x)
    with emulated():
        lane = compile_text(tmp_path, text, target="cuda")
        np.testing.assert_allclose(lane.sequence().call("run", x), expected, rtol=0, atol=1e-5)
    (entry,) = lane.backend.build.generated.entries.values()
    assert max(phase[0].areas.data for phase in entry.kernel.launches(10_000, 132, False)) < 2 << 16
