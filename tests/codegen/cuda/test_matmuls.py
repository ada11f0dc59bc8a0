"""Products and row lookups in every format, streamed and on tensor cores, against the gguf package."""

import re

import numpy as np
import pytest
from compiling import compile_text
from cuda_rig import emulated, needs_emulator
from raw_blocks import FLOATS, IN_GGUF, TESTED, random_blocks, values_of, write_gguf

from lanec.codegen.rows import to_panels
from lanec.ir.formats import FORMATS
from lanec.lanes.backends.cuda import ranges
from lanec.weights.quantise import quantise

OUTPUTS, INPUTS, EXPERTS, ODD, LONG = 141, 512, 5, 45, 9 * 256
ROUTED, NARROW = ("bf16", "q4_k"), ("f16", "bf16", "q8_0", "q6_k")
SHAPES = {"w": (OUTPUTS, INPUTS), "experts": (EXPERTS, 21, INPUTS), "odd": (19, ODD), "long": (9, LONG)}
KINDS = {"w": TESTED, "experts": ROUTED, "odd": FLOATS, "long": ("bf16", "q4_0")}
BLOCKS = {(role, format): random_blocks(format, *SHAPES[role]) for role in SHAPES for format in KINDS[role]}
VALUES = {name: values_of(blocks, name[1]) for name, blocks in BLOCKS.items()}

# Of the sum of the terms' sizes. Tensor cores take 16-bit operands, or with f32 caches a sum of them.
STREAMED, SPLIT, HALF = 3e-7, 2**-17, {"f16": 2**-12, "bf16": 2**-9}
A_CACHE = """
tensor keys[context, 1, 8]
step decode(token, pos) {
  keys[pos] := keys[0] * 0 + token
  return attention(keys[0] * 0 + 1, keys, keys, pos)
}
"""


def lane_with(folder, steps, **options):
    names = [name for name in BLOCKS if "_".join(name) in steps]
    weights = write_gguf(folder / "all.gguf", {"_".join(name): (name[1], BLOCKS[name]) for name in names})
    tensors = "".join(f"tensor {role}_{format}{list(SHAPES[role])}\n" for role, format in names)
    lane = compile_text(folder, tensors + steps, weights, target="cuda", **options)
    assert {matrix.format for matrix in lane.backend.build.matrices} == {format for _, format in names}
    return lane


def matmul_step(name, role, formats):
    results = ", ".join(f"x @ transpose({role}_{format})" for format in formats)
    return f"step {name}(x[T, {SHAPES[role][-1]}]: f32) {{ return {results}, x[:, 0] }}\n"


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    steps = "".join(matmul_step(role, role, KINDS[role]) for role in ("w", "odd", "long"))
    steps += f"step rows(ids[T]) {{ return {', '.join(f'w_{format}[ids]' for format in TESTED)} }}\n"
    routed = ", ".join(f"matvec(experts_{format}[ids], x)" for format in ROUTED)
    steps += f"step routed(x[T, {INPUTS}]: f32, ids[T]) {{ return {routed} }}\n"
    with emulated(seed=1):
        yield lane_with(tmp_path_factory.mktemp("matmuls"), steps, precision="full").sequence().call


def inputs(rows, size=INPUTS):
    return np.random.default_rng([rows, size]).normal(size=(rows, size)).astype(np.float32)


def check(results, x, role, tolerance, formats=None, chosen=...):
    for got, format in zip(results, formats or KINDS[role], strict=False):
        weights, column = VALUES[role, format][chosen].astype(np.float64), x.astype(np.float64)[..., None]
        error, bound = np.abs(got - (weights @ column)[..., 0]), tolerance * (np.abs(weights) @ np.abs(column))[..., 0]
        assert (error <= bound + 1e-37).all(), f"{format}: {np.nanmax(error / bound):.3g} times the bound"


@pytest.mark.parametrize(("rows", "tolerance"), [(1, STREAMED), (2, STREAMED), (6, STREAMED), (67, SPLIT)])
@pytest.mark.parametrize("role", ["w", "odd", "long"])
def test_matmuls(call, role, rows, tolerance):
    x = inputs(rows, SHAPES[role][-1])
    check(call(role, x), x, role, tolerance)


@pytest.mark.parametrize(("rows", "tolerance"), [(7, STREAMED), (21, SPLIT)])
def test_tiny_huge_and_broken_rows_keep_to_themselves(call, rows, tolerance):
    x = inputs(rows, ODD) * np.resize(np.float32([0, 1e-30, 1e-10, 7e4, 1e30, 1, np.nan]), rows)[:, None]
    results, clean = call("odd", x), ~np.isnan(x[:, 0])
    check([got[clean] for got in results], x[clean], "odd", tolerance)
    assert all(np.isnan(got[~clean]).all() for got in results)


def test_gathered_rows(call):
    ids = np.random.default_rng(0).permutation(OUTPUTS).astype(np.int32)[:40]
    for got, format in zip(call("rows", ids), TESTED, strict=True):
        values = VALUES["w", format][ids]
        np.testing.assert_allclose(got, values, 0, 2e-7 * np.abs(values).max(), err_msg=format)


@pytest.mark.parametrize(("rows", "tolerance"), [(1, STREAMED), (13, STREAMED), (90, SPLIT)])
def test_gathered_matrices(call, rows, tolerance):
    x, ids = inputs(rows), np.random.default_rng(0).choice(EXPERTS, rows, p=[0.1, 0, 0.85, 0.02, 0.03])
    check(call("routed", x, ids), x, "experts", tolerance, chosen=ids)


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_tensor_cores_take_single_halves_beside_narrow_weights(arch, tmp_path):
    steps = A_CACHE + "".join(matmul_step(f"by_{format}", "w", [format]) for format in NARROW)
    x = inputs(19) * 7e4
    with emulated(arch):
        lane = lane_with(tmp_path, steps, cache="f16")
        assert set(re.findall(r"PIECES = (\d)", lane.backend.build.generated.source)) == {"1"}
        for format in NARROW:
            tolerance = HALF["bf16" if format == "bf16" else "f16"]
            check(lane.sequence().call(f"by_{format}", x), x, "w", tolerance, [format])


@pytest.mark.parametrize("format", sorted(set(IN_GGUF) - {"f16"}))
def test_the_bound_on_a_matrix_holds_and_is_near(format):
    blocks = random_blocks(format, OUTPUTS, INPUTS)
    rows = to_panels(blocks, FORMATS[format])
    assert 1 <= ranges._largest_in(rows, FORMATS[format], INPUTS) / np.abs(values_of(blocks, format)).max() < 1000


@needs_emulator
@pytest.mark.parametrize(("format", "scale"), [("bf16", 1e6), ("bf16", 1e-8), ("q8_0", 1e5)])
def test_weights_that_f16_cannot_hold_do_without_it(format, scale, tmp_path):
    """Turing's tensor cores have no bf16."""
    text = "tensor w[8, 32]\nstep run(x[T, 32]: f32) { return x @ transpose(w) }"
    x = inputs(19, 32)
    for factor in (1, scale):
        blocks = quantise(inputs(8, 32) * np.float32(1 if format == "q8_0" else factor), format)
        if format == "q8_0":  # lanec's own quantiser refuses such weights
            blocks.view(np.float16)[:, 0] *= np.float32(factor)
        weights = write_gguf(tmp_path / f"{factor}.gguf", {"w": (format, blocks)})
        with emulated("sm_75"):
            lane = compile_text(tmp_path, text, weights, target="cuda", precision="full")
            got, expected = lane.sequence().call("run", x), x @ values_of(blocks, format).T
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-4 * factor)
        assert any("may not fit f16" in notice for notice in lane.backend.notices) == (factor != 1)
