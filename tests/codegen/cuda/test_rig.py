"""The emulator catches the faults that it is there to catch."""

from pathlib import Path

import numpy as np
import pytest
from compiling import compile_text
from cuda_rig import EVERYTHING, emulated, needs_emulator, needs_nvrtc, run_kernel, run_sanitized

import lanec
from lanec.codegen.cuda import toolchain
from lanec.lanes.backends.cuda import self_test

pytestmark = [needs_emulator, needs_nvrtc]
HERE = Path(__file__).parent

SOURCE = """#include "ptx.cuh"
struct job { float *x; };
template <bool WAIT> __device__ void copy(float *x) {
    __shared__ __align__(16) float tile[256];
    lc_copy_async(tile + 4 * threadIdx.x, x + 4 * threadIdx.x);
    lc_copy_commit();
    if (WAIT) lc_copy_wait<0>();
    x[4 * threadIdx.x] = tile[4 * threadIdx.x] + 1;
}
extern "C" __global__ void waits(job j) { copy<true>(j.x); }
extern "C" __global__ void hasty(job j) { copy<false>(j.x); }
extern "C" __global__ void misaligned(job j) { j.x[0] = ((float4 *)(j.x + 1))->y; }
extern "C" __global__ void divergent(job j) { if (threadIdx.x % 2) __syncthreads(); }
extern "C" __global__ void lonely(job j) { if (threadIdx.x) j.x[0] = __shfl_xor_sync(~0u, 1, 1); }
// Every element is x[0] + x[1] * 1 + x[2] * 1.
extern "C" __global__ void multiplies(job j) {
    const uint32_t terms = threadIdx.x % 4 ? 0 : lc_pack_bf16(j.x[1], j.x[2]), ones = lc_pack_bf16(1, 1);
    float c[4] = {j.x[0], j.x[0], j.x[0], j.x[0]};
    lc_mma_bf16(c, {terms, terms, 0, 0}, {ones, ones});
    j.x[3 + threadIdx.x] = c[threadIdx.x % 4];
}
"""


def test_a_copy_lands_only_when_it_is_awaited():
    with emulated():
        assert (run_kernel(SOURCE, "waits", np.ones(256))[::4] == 2).all()
        assert np.isnan(run_kernel(SOURCE, "hasty", np.ones(256))[::4]).all()


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_tensor_cores_truncate(arch):
    last = 2.0**-23  # of 1
    cases = [
        ((1, 0.75 * last, 0), 1),  # rounding would go up
        ((-1, -0.75 * last, 0), -1),  # toward zero
        ((1, last / 2, last / 2), 1 + last),  # the terms are summed before the result is cut
        ((1, -1, last / 8), 0),  # but each is first cut to the largest one's last bits
        ((0, 0, 2.0**-100), 2.0**-100),
        ((1, np.inf, 0), np.inf),
        ((np.nan, 1, 0), np.nan),
    ]
    with emulated(arch):
        for terms, total in cases:
            np.testing.assert_array_equal(run_kernel(SOURCE, "multiplies", [*terms, *[0] * 64])[3:], total)


@pytest.mark.parametrize(
    ("name", "words"),
    [("misaligned", "misaligned address"), ("divergent", "divergent barrier"), ("lonely", "deadlock")],
)
def test_a_fault_is_named(name, words):
    with emulated(), pytest.raises(lanec.Error, match=f"{name}.*{words}"):
        run_kernel(SOURCE, name, np.ones(256))


@pytest.mark.parametrize("barriers", [True, False])
def test_generated_code_goes_wrong_without_its_barriers(barriers, tmp_path, monkeypatch):
    def planted(source, arch, build=toolchain.build):
        assert "threads.sync();" in source
        return build(source if barriers else source.replace("threads.sync();", ""), arch)

    monkeypatch.setattr(toolchain, "build", planted)
    monkeypatch.setattr(self_test, "find_fault", lambda *_: "")  # it would refuse the lane
    x = np.random.default_rng(0).normal(size=500).astype(np.float32)
    with emulated():
        lane = compile_text(tmp_path, "step run(x[500]: f32) { return softmax(x) }", target="cuda")
        assert np.allclose(lane.sequence().call("run", x), np.exp(x) / np.exp(x).sum()) == barriers


def test_the_sanitizer_catches_a_planted_overflow():
    done = run_sanitized(HERE / "planted_overflow.py", check=False)
    assert done.returncode and "heap-buffer-overflow" in done.stderr


def test_kernels_are_clean_under_the_sanitizers():
    attention, matmuls = (f"{HERE}/test_{name}.py" for name in ("attention", "matmuls"))
    llama = f"{HERE}/test_models.py::test_a_checkpoint_matches_transformers[llama]"
    if EVERYTHING:
        run_sanitized(attention, matmuls, llama, HERE / "test_ops.py")
    else:
        run_sanitized(attention, matmuls, "-k", "(grouped or q8_0) and not kv_splits")
