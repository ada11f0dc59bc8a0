"""The matmuls that stream their weights past one row or two: 8-bit inputs, tails, and tiles that blocks share."""

import gguf
import numpy as np
import pytest
from compiling import compile_text
from cuda_rig import EVERYTHING, emulated, needs_emulator, run_sanitized
from raw_blocks import FLOATS, TESTED, kind, random_blocks, rounded_inputs, values_of, write_gguf

import lanec
from lanec.codegen.cuda.matmul import Matmul
from lanec.ir.formats import FORMATS
from lanec.lanes.backends.cuda import reference, self_test

QUANTISED = [name for name in TESTED if name not in FLOATS]
SMALL_BLOCKS = [name for name in QUANTISED if FORMATS[name].block == 32]
MATRICES = {  # outputs, inputs and formats
    "tall": (1101, 32, ["q4_0"]),  # several rounds, and rows too short for their lanes
    "odd": (13, 37 * 32, SMALL_BLOCKS),  # the last 128 inputs are not whole
    "long": (7, 35 * 256, QUANTISED),  # whole steps and a tail; the inputs are quantised in two turns
    "mixed": (21, 5 * 256, ["bf16", "q4_k", "f32", "q6_k"]),  # one kernel holds the inputs both ways
    "floats": (9, 2 * 2048 + 45, FLOATS),
}
BLOCKS = {f"{name}_{x}": (x, random_blocks(x, *shape)) for name, (*shape, some) in MATRICES.items() for x in some}
VALUES = {name: values_of(blocks, format).astype(np.float64) for name, (format, blocks) in BLOCKS.items()}
TOLERANCE = 3e-7  # of the sum of the terms' sizes


def lane_with(folder, tensors, steps, **options):
    shapes = {name: list(values_of(blocks, format).shape) for name, (format, blocks) in tensors.items()}
    text = "".join(f"tensor {name}{shape}\n" for name, shape in shapes.items()) + steps
    return compile_text(folder, text, write_gguf(folder / "w.gguf", tensors), target="cuda", **options)


def matmuls_of(lane):
    return [x.kernel for x in lane.backend.build.generated.entries.values() if isinstance(x.kernel, Matmul)]


def inputs(rows, size):
    """Each 32 have a size of their own, so that a scale from the wrong group shows."""
    random = np.random.default_rng([rows, size])
    sizes = random.uniform(0.2, 2, (rows, size // 32 + 1)).repeat(32, 1)[:, :size]
    return np.float32(random.normal(size=(rows, size)) * sizes)


def assert_close(got, x, weights, tolerance=TOLERANCE, note=""):
    column = x.astype(np.float64)[..., None]
    error, bound = np.abs(got - (weights @ column)[..., 0]), tolerance * (np.abs(weights) @ np.abs(column))[..., 0]
    assert (error <= bound + 1e-37).all(), f"{note}: {np.nanmax(error / bound):.3g} times the bound"


@pytest.fixture(scope="module")
def multiply(tmp_path_factory):
    """Gives each format's result, with its weights."""
    steps = ""
    for name, (_, size, formats) in MATRICES.items():
        results = ", ".join(f"x @ transpose({name}_{format})" for format in formats)
        steps += f"step {name}(x[T, {size}]: f32) {{ return {results}, x[:, 0] }}\n"
    with emulated(seed=2, multiprocessors=3):
        call = lane_with(tmp_path_factory.mktemp("few_rows"), BLOCKS, steps).sequence().call
        yield lambda name, x: [
            (format, got, VALUES[f"{name}_{format}"])
            for format, got in zip(MATRICES[name][2], call(name, x), strict=False)
        ]


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("name", MATRICES)
def test_quantised_matrices_take_8_bit_inputs_and_others_take_floats(multiply, name, rows):
    x = inputs(rows, MATRICES[name][1])
    for format, got, weights in multiply(name, x):
        assert_close(got, x if format in FLOATS else rounded_inputs(x), weights, note=format)


def test_the_inputs_are_llama_cpps_but_for_its_16_bit_scales(multiply):
    x = inputs(1, MATRICES["long"][1])
    levels = gguf.quantize(x, kind("q8_0")).reshape(-1, 34)[:, 2:].view(np.int8)
    scales = np.abs(x).reshape(-1, 32).max(1, keepdims=True) / np.float32(127)
    for format, got, weights in multiply("long", x):
        assert_close(got, (levels * scales).reshape(x.shape), weights, note=format)
        assert_close(got, gguf.dequantize(gguf.quantize(x, kind("q8_0")), kind("q8_0")), weights, 2**-11, format)


@pytest.mark.parametrize("value", [0, 1e-38, 1e-30, 1, -1, 1e30])
def test_equal_inputs_of_any_size_overflow_nothing(multiply, value):
    x = np.full((1, MATRICES["long"][1]), value, np.float32)
    for format, got, weights in multiply("long", x):
        assert_close(got, rounded_inputs(x), weights, note=format)


@pytest.mark.parametrize(("value", "place"), [(np.nan, 0), (np.nan, 8500), (np.inf, 31), (-np.inf, -1)])
def test_an_input_that_is_not_finite_reaches_all_of_its_row_and_no_other(multiply, value, place):
    x = inputs(2, MATRICES["long"][1])
    x[place % 2, place] = value
    for format, got, weights in multiply("long", x):
        assert np.isnan(got[place % 2]).all(), format
        assert_close(got[1 - place % 2], rounded_inputs(x[1 - place % 2]), weights, note=format)


@pytest.mark.parametrize("precision", ["half", "full"])
def test_other_precisions_keep_float_inputs(precision, tmp_path):
    steps, x = "step run(x[T, 1280]: f32) { return x @ transpose(mixed_q4_k) }", inputs(2, 1280)
    with emulated():
        lane = lane_with(tmp_path, {"mixed_q4_k": BLOCKS["mixed_q4_k"]}, steps, precision=precision)
        assert_close(lane.sequence().call("run", x), x, VALUES["mixed_q4_k"])


def softmax(x):
    return (weights := np.exp(x - x.max(-1, keepdims=True))) / weights.sum(-1, keepdims=True)


SHARED = {"a": (5 * 24, 2048), "b": (5 * 24, 2048), "c": (2 * 24, 2048), "wide": (1000, 64)}
SHARED_STEPS = """
step heads(x[T, 2048]: f32) {
  gated = reshape(x @ transpose(a), [T, 5, 24]) * tanh(reshape(x @ transpose(b), [T, 5, 24]))
  return softmax(gated), softmax(reshape(x @ transpose(c), [T, 2, 24]))
}
step whole(x[T, 64]: f32) { return softmax(x @ transpose(wide)) }
"""


@needs_emulator
def test_blocks_that_share_a_tile_give_the_same_bits_on_any_device(tmp_path):
    """An epilogue needs a whole head, on a warp, or all of the outputs, on a thread block."""
    tensors = {name: ("bf16", random_blocks("bf16", *shape, seed=ord(name[0]))) for name, shape in SHARED.items()}
    a, b, c, wide = (values_of(blocks, "bf16").astype(np.float64).T for _, blocks in tensors.values())
    x, first = inputs(2, 2048) / 64, None
    expected = [softmax((x @ a * np.tanh(x @ b)).reshape(2, 5, 24)), softmax((x @ c).reshape(2, 2, 24))]
    for processors in (1, 4, 29):
        with emulated(seed=processors, multiprocessors=processors):
            lane = lane_with(tmp_path, tensors, SHARED_STEPS)
            assert {f"BY_WARPS = {n}" in lane.backend.build.generated.source for n in (0, 1)} == {True}
            for matmul in matmuls_of(lane):
                [[launch]] = matmul.launches(1, processors, True)
                assert launch.grid[0] == processors and launch.areas.data
            call = lane.sequence().call
            got = [y for rows in (2, 1, 2) for y in (*call("heads", x[:rows]), call("whole", x[:rows, :64]))]
        for ours, theirs in zip(got, [*expected, softmax(x[:, :64] @ wide)] * 3, strict=True):
            np.testing.assert_allclose(ours, theirs[: len(ours)], rtol=2e-5)
        first = first or got
        assert all(np.array_equal(*pair) for pair in zip(got, first, strict=True))


@needs_emulator
def test_routed_experts_are_divided_among_all_blocks(tmp_path):
    """Runs of tasks cross from one expert to the next, and end inside tiles."""
    blocks = random_blocks("q4_k", 6, 3 * 32, 2048)
    steps = """step run(x[3, 2048]: f32, ids[3]) {
      y = reshape(matvec(e[ids], x), [3, 3, 32])
      return y - max(y)[..., none]
    }"""
    x, ids = inputs(3, 2048), np.int32([4, 0, 4])
    with emulated(multiprocessors=7):
        lane = lane_with(tmp_path, {"e": ("q4_k", blocks)}, steps)
        [[launch]] = matmuls_of(lane)[0].launches(1, 7, True)
        assert launch.grid[0] == 7 and launch.areas.data
        got = lane.sequence().call("run", x, ids)
    y = (values_of(blocks, "q4_k")[ids] @ rounded_inputs(x)[..., None]).reshape(3, 3, 32)
    np.testing.assert_allclose(got, y - y.max(-1, keepdims=True), rtol=0, atol=1e-6 * np.abs(y).max())


@needs_emulator
@pytest.mark.parametrize("modelled", [True, False])
def test_the_self_test_rounds_the_inputs_as_the_kernel_does(modelled, tmp_path, monkeypatch):
    monkeypatch.setattr(self_test, "MOST_JITTERED", 0)
    tensors, steps = {"w": BLOCKS["mixed_q4_k"]}, "step run(x[1280]: f32) { return w @ x }"
    with emulated(seed=7000 + modelled):
        if modelled:
            assert lane_with(tmp_path, tensors, steps).target == "cuda"
            return
        monkeypatch.setattr(reference, "_as_levels", lambda vectors: vectors)
        with pytest.raises(lanec.Error, match=r"self-test.*matmul"):
            lane_with(tmp_path, tensors, steps)


def test_these_kernels_are_clean_under_the_sanitizers():
    run_sanitized(__file__, "-k", "8_bit_inputs or share_a_tile or routed" if EVERYTHING else "routed")
