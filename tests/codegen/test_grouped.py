"""The formats of AWQ, GPTQ and FP8 checkpoints, on the CPU."""

import numpy as np
import pytest
from coded_arrays import GROUPED, SOME, compressed_module
from compiling import compile_text
from goldens import EVERYTHING
from machines import MACHINES, ON_HOST, use_machine
from raw_blocks import assert_matmul

from lanec.ir.formats import FORMATS

PROGRAM = """
tensor w[3, 37, {0}]
step run(x[T, {0}]: f32, ids[T]) {{ return matvec(w[ids], x), reshape(w, [111, {0}])[ids * 41] }}
"""
CASES = [(name, ON_HOST[0]) for name in (GROUPED if EVERYTHING else SOME)]
CASES += [(name, machine) for name in SOME for machine in MACHINES if EVERYTHING and machine != ON_HOST[0]]


@pytest.mark.slow
@pytest.mark.parametrize(("format", "machine"), CASES)
def test_matmuls_and_lookups(format, machine, tmp_path, monkeypatch):
    use_machine(machine, monkeypatch)
    inputs = 1152 + FORMATS[format].block  # several K blocks
    config, tensors, values = compressed_module(format, 3, 37, inputs)
    lane = compile_text(tmp_path, PROGRAM.format(inputs), tensors, config=config, target="cpu", threads=1)
    assert {matrix.format for matrix in lane.backend.build.matrices} == {format}
    x, ids = np.float32(np.random.default_rng(0).normal(size=(29, inputs))), np.arange(29, dtype=np.int32) // 2 % 3
    x[:2] = [[1], [-1]]  # against the extreme codes of the first rows
    whole, found = lane.sequence().call("run", x, ids)
    rounds_as = {"uint4": "q4_1", "int8": "q8_0"}.get(FORMATS[format].grouped.codes, "f32")
    assert_matmul(whole, x, values[ids], rounds_as, machine)
    last_bit = 2e-7 * np.abs(values).max() * (format.startswith("uint4") and format.endswith("f32"))
    np.testing.assert_allclose(found, values.reshape(-1, inputs)[ids * 41], 0, last_bit)
    for count in (1, 2, 5):
        np.testing.assert_array_equal(lane.sequence().call("run", x[:count], ids[:count])[0], whole[:count])
