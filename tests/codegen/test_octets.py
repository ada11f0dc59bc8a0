"""The formats that are packed as octets, on the CPU. `LANEC_TEST_ALL=1` also puts them through test_matmuls.py."""

import os

import gguf
import numpy as np
import pytest
from compiling import compile_text
from machines import MACHINES, ON_HOST, use_machine
from raw_blocks import OCTETS, assert_matmul, kind, random_blocks, values_of, write_gguf

from lanec.codegen import rows
from lanec.codegen.cpu import panels
from lanec.ir.formats import FORMATS

EXPERTS, OUTPUTS, INPUTS = 3, 37, 1280
ROWS = EXPERTS * OUTPUTS
PROGRAM = f"""
tensor w[{EXPERTS}, {OUTPUTS}, {INPUTS}]
step run(x[T, {INPUTS}]: f32, ids[T]) {{ return matvec(w[ids], x), reshape(w, [{ROWS}, {INPUTS}])[ids * 41] }}
"""
QUICK = ("q3_k", "scaled_nvfp4")
CASES = [pytest.param(name, ON_HOST[0], marks=() if name in QUICK else pytest.mark.slow) for name in OCTETS]
OTHERS = [("q2_k", "avx512"), ("iq2_xs", "avx512vnni"), ("iq2_xs", "neondot")]
if os.environ.get("LANEC_TEST_ALL"):
    OTHERS = [(name, machine) for machine in MACHINES if machine != "tsan" for name in OCTETS]
CASES += [pytest.param(*case, marks=pytest.mark.slow) for case in OTHERS if case[1] != ON_HOST[0]]


@pytest.mark.parametrize(("format", "machine"), CASES)
def test_matmuls_and_lookups(format, machine, tmp_path, monkeypatch):
    use_machine(machine, monkeypatch)
    blocks = random_blocks(format, EXPERTS, OUTPUTS, INPUTS)
    values, weights = values_of(blocks, format), write_gguf(tmp_path / "w.gguf", {"w": (format, blocks)})
    lane = compile_text(tmp_path, PROGRAM, weights, target="cpu", threads=1)
    assert {matrix.format for matrix in lane.backend.build.matrices} == {format}
    assert len(lane.backend.notices) == (machine == "plain")  # which says that it is slow
    x, ids = np.float32(np.random.default_rng(0).normal(size=(29, INPUTS))), np.arange(29, dtype=np.int32) // 2 % 3
    x[:2] = [[1], [-1]]  # against the extreme levels of the first rows
    whole, found = lane.sequence().call("run", x, ids)
    assert_matmul(whole, x, values[ids], format, machine)
    np.testing.assert_array_equal(found, values.reshape(-1, INPUTS)[ids * 41])
    for count in (1, 2, 5):
        np.testing.assert_array_equal(lane.sequence().call("run", x[:count], ids[:count])[0], whole[:count])


@pytest.mark.parametrize("format", OCTETS)
def test_a_packed_row_is_as_large_as_in_the_file(format):
    stored, inputs = format.removeprefix("scaled_"), 4096
    block, size = (64, 18) if format == "q2_0" else gguf.GGML_QUANT_SIZES[kind(stored)]
    blocks = random_blocks(format, 16, inputs)
    for layout, scale_bytes in ((panels, 4), (rows, 16)):
        expected = 16 * (inputs // block * size + scale_bytes * (format != stored))
        assert layout.to_panels(blocks, FORMATS[format]).nbytes == expected


@pytest.mark.parametrize(
    ("format", "first"), [("q1_0", [-2, -2, 2, -2, -2, 2, 2, 2, -2]), ("q2_0", [-2, 0, 2, 4, -2, -2, -2, -2, -2])]
)
def test_the_types_that_the_gguf_package_cannot_decode(format, first):
    """The values are those of ggml's `dequantize_row_q1_0` and `dequantize_row_q2_0`."""
    block = np.uint8([0x00, 0x40, 0b11100100, *[0] * 15])
    assert values_of(block, format)[:9].tolist() == first
