"""The formats of AWQ, GPTQ and FP8 checkpoints, in each kernel that reads a matrix."""

import numpy as np
import pytest
from coded_arrays import GROUPED, SOME, compressed_module
from compiling import compile_text
from cuda_rig import EVERYTHING, emulated, needs_emulator, needs_nvrtc
from raw_blocks import rounded_inputs

from lanec.codegen.rows import to_panels
from lanec.ir.formats import FORMATS
from lanec.lanes.backends.cuda import ranges
from lanec.lanes.loading import load_model
from lanec.tools.explain import explain
from lanec.weights.checkpoint import open_checkpoint
from lanec.weights.quantisation_config import quantisation_of
from lanec.weights.quantised_modules import Dequantised, find_modules

PROGRAM = """
tensor w[3, 37, {0}]
step run(x[T, {0}]: f32, ids[T]) {{ return matvec(w[ids], x), reshape(w, [111, {0}])[37 * ids + 5] }}
"""


@needs_emulator
@pytest.mark.parametrize("precision", ["auto", "full"] if EVERYTHING else ["auto"])
@pytest.mark.parametrize("format", GROUPED if EVERYTHING else [SOME[0], SOME[2], SOME[4]])
def test_matmuls_and_lookups(format, precision, tmp_path):
    inputs, random = 1024 + FORMATS[format].block, np.random.default_rng(0)
    config, tensors, values = compressed_module(format, 3, 37, inputs)
    with emulated():
        lane = compile_text(
            tmp_path, PROGRAM.format(inputs), tensors, config=config, target="cuda", precision=precision
        )
        assert {matrix.format for matrix in lane.backend.build.matrices} == {format} and not lane.backend.notices
        for count, tolerance in ((2, 3e-7), (19, 2**-12 if precision == "auto" else 2**-17)):
            x, ids = np.float32(random.normal(size=(count, inputs))), np.arange(count, dtype=np.int32) % 3
            got, rows = lane.sequence().call("run", x, ids)
            rounded = (count, precision) == (2, "auto") and FORMATS[format].rounds_inputs
            column = np.float64(rounded_inputs(x) if rounded else x)[..., None]
            error = np.abs(got[..., None] - values[ids] @ column)
            assert (error <= tolerance * (np.abs(values[ids]) @ np.abs(column))).all()
            np.testing.assert_array_equal(rows, values[ids, 5])


@needs_nvrtc
@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "sm_120"] if EVERYTHING else ["sm_90"])
@pytest.mark.parametrize("format", SOME if EVERYTHING else [SOME[0]])
def test_the_real_compiler_builds_them_without_spills(format, arch, tmp_path):
    config, tensors, _ = compressed_module(format, 256, 4096)
    (tmp_path / "p.step").write_text("tensor w[256, 4096]\nstep run(x[T, 4096]: f32) { return matvec(w, x) }")
    kernels = explain(load_model(tmp_path / "p.step", weights=tensors, config=config, target="cuda"), arch=arch)
    assert [x for x in kernels["code"]["kernels"] if x["spills"] or not x["registers"]] == []


@pytest.mark.parametrize("format", [name for name in SOME if not name.endswith("_f16")])
def test_scales_that_f16_cannot_hold_keep_away_from_tensor_cores(format):
    config, tensors, values = compressed_module(format, 8, 256)

    def bound(factor):
        stored = open_checkpoint(
            tensors | {"w_scale": tensors["w_scale"] * tensors["w_scale"].dtype.type(factor)}
        ).tensors
        blocks = Dequantised(stored, find_modules(stored), quantisation_of(config))["w"].blocks()
        return ranges._largest_in(to_panels(blocks, FORMATS[format]), FORMATS[format], 256)

    assert 1 <= bound(1) / np.abs(values).max() < 2
    assert bound(2**-8 if format.startswith(("uint", "int")) else 2**-16) < ranges.SMALLEST
