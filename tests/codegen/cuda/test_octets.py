"""The formats that are packed as octets, in each kernel that reads a matrix."""

import numpy as np
import pytest
from compiling import compile_text
from cuda_rig import EVERYTHING, emulated, needs_emulator
from raw_blocks import OCTETS, random_blocks, rounded_inputs, values_of, write_gguf

from lanec.ir.formats import FORMATS

pytestmark = needs_emulator

# Between them, these have every trait.
SOME = ["q3_k", "q2_k", "iq3_xxs", "iq1_s", "scaled_nvfp4"]
PROGRAM = """
tensor w{shape}
step run(x[T, {shape[2]}]: f32, ids[T]) {{ return matvec(w[ids], x), reshape(w, [111, {shape[2]}])[37 * ids + 5] }}
"""


@pytest.mark.parametrize("precision", ["auto", "full"] if EVERYTHING else ["auto"])
@pytest.mark.parametrize("format", OCTETS if EVERYTHING else SOME)
def test_matmuls_and_lookups(format, precision, tmp_path):
    shape = [3, 37, 7 * FORMATS[format].block]
    blocks, random = random_blocks(format, *shape), np.random.default_rng(0)
    values, weights = values_of(blocks, format), write_gguf(tmp_path / "w.gguf", {"w": (format, blocks)})
    with emulated():
        lane = compile_text(tmp_path, PROGRAM.format(shape=shape), weights, target="cuda", precision=precision)
        assert {matrix.format for matrix in lane.backend.build.matrices} == {format} and not lane.backend.notices
        for count, tolerance in ((2, 3e-7), (19, 2**-12 if precision == "auto" else 2**-17)):
            x, ids = np.float32(random.normal(size=(count, shape[2]))), np.arange(count, dtype=np.int32) % 3
            got, rows = lane.sequence().call("run", x, ids)
            column = np.float64(rounded_inputs(x) if (count, precision) == (2, "auto") else x)[..., None]
            error = np.abs(got[..., None] - values[ids] @ column)
            assert (error <= tolerance * (np.abs(values[ids]) @ np.abs(column))).all()
            np.testing.assert_allclose(rows, values[ids, 5], 0, 2e-7 * np.abs(values).max())
