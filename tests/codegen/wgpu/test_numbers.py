"""Weight formats against the gguf package, and scalar functions against the interpreter."""

import numpy as np
import pytest
from compiling import compile_text
from raw_blocks import random_blocks, values_of, write_gguf

from lanec.ir.target import find_target
from lanec.weights.quantise import quantise

pytestmark = pytest.mark.usefixtures("device")
RANDOM = np.random.default_rng(0)
PROGRAM = """
tensor w{shape}
tensor stack[3, {shape[0]}, {shape[1]}]
step f(x[T, {shape[1]}]: f32, ids[T]) {{ return matvec(w, x), matvec(stack[ids % 3], x), w[ids] }}
"""


def check_format(folder, format, rows, inputs, widen=np.asarray):
    blocks = {"w": random_blocks(format, rows, inputs), "stack": random_blocks(format, 3, rows, inputs, seed=1)}
    weights = write_gguf(folder / "w.gguf", {name: (format, x) for name, x in blocks.items()})
    lane = compile_text(folder, PROGRAM.format(shape=[rows, inputs]), weights, target="wgpu")
    w, stack = (widen(values_of(x, format)).astype(np.float64) for x in blocks.values())
    x, ids = RANDOM.normal(size=(7, inputs)).astype(np.float32), np.array([0, 1, 2, 3, 4, rows // 2, rows - 1])
    plain, routed, looked_up = lane.sequence().call("f", x, ids)
    bound = 1e-6 * np.abs(x).sum(-1).max() * max(np.abs(w).max(), np.abs(stack).max())
    np.testing.assert_allclose(plain, x @ w.T, rtol=0, atol=bound)
    np.testing.assert_allclose(routed, np.einsum("tnk,tk->tn", stack[ids % 3], x), rtol=0, atol=bound)
    np.testing.assert_array_equal(looked_up, w[ids])
    return lane.backend


@pytest.mark.parametrize("format", sorted(find_target("wgpu").formats))
def test_a_format_is_read_as_it_is(format, tmp_path):
    backend = check_format(tmp_path, format, 37, 288 if format.startswith("q") else 75)
    assert {matrix.format for matrix in backend.build.matrices} == {format} and not backend.notices


def test_another_format_is_converted_with_a_notice(tmp_path):
    assert check_format(tmp_path, "q5_0", 37, 64).notices == [
        "this target cannot read q5_0 matrices, so they are converted to f32"
    ]


def test_a_small_type_is_widened_only_to_q8_0(tmp_path):
    backend = check_format(tmp_path, "iq2_xs", 37, 256, lambda values: values_of(quantise(values, "q8_0"), "q8_0"))
    assert backend.notices == ["this target cannot read iq2_xs matrices, so they are converted to q8_0"]


def test_matrices_are_split_among_bindings_and_large_tiles_leave_the_workgroup(device, tmp_path):
    device.limits = device.limits._replace(binding_bytes=64 << 10, workgroup_bytes=2048)
    program = check_format(tmp_path, "q8_0", 300, 288).build.generated
    assert {matrix.pieces for matrix in program.matrices} == {2, 5}
    assert any(entry.kernel.scratch for entry in program.entries.values())


def test_scalar_functions_at_their_edges(tmp_path):
    near = ["exp(x)", "log(x)", "log1p(x)", "tanh(x)", "erf(x)", "sqrt(x)", "x ** y", "sin(a)", "cos(a)"]
    exact = ["f16(x)", "bf16(x)", "i32(x)", "maximum(x, y)", "minimum(x, y)", "argmax(x)", "top_k(y, 5)[1]"]
    edges = [0.0, -0.0, 1, -1, 2, -3, np.inf, -np.inf, np.nan, 65519, 65520, 3e-8, 2**31, -(2**31), 88.5, 1e-20]
    spread = RANDOM.choice([-1, 1], 240) * 10 ** RANDOM.uniform(-8, 2, 240)
    x = np.concatenate([np.repeat(edges, len(edges)), spread]).astype(np.float32)
    y = np.concatenate([np.tile(edges, len(edges)), RANDOM.normal(size=240)]).astype(np.float32)
    angles = (RANDOM.choice([-1, 1], len(x)) * 2 ** RANDOM.uniform(-4, 127, len(x))).astype(np.float32)
    text = f"step f(x[{len(x)}]: f32, y[{len(x)}]: f32, a[{len(x)}]: f32) {{ return {', '.join(near + exact)} }}"
    ours, theirs = (
        compile_text(tmp_path, text, target=t).sequence().call("f", x, y, angles) for t in ("wgpu", "numpy")
    )
    for label, got, expected in zip(near + exact, ours, theirs, strict=True):
        absolute = 5e-6 if label in ("sin(a)", "cos(a)") else 5e-7 if label == "log(x)" else 1e-37
        tolerances = {"rtol": 2e-5, "atol": absolute} if label in near else {"rtol": 0}
        np.testing.assert_allclose(got, expected, **tolerances, err_msg=label)
