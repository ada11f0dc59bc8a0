"""Recipes and packing: which format each matrix runs in, and where it lies."""

from pathlib import Path

import numpy as np
import pytest
from compiling import compile_text
from raw_blocks import assert_matmul, random_blocks, values_of, write_gguf

import lanec
from lanec.ir.formats import FORMATS, QUANTS
from lanec.weights import packing
from lanec.weights.quantise import quantise

pytestmark = pytest.mark.filterwarnings("ignore::lanec.Notice")

FIXTURES = Path(__file__).parents[1] / "weights" / "fixtures"
RANDOM = np.random.default_rng(0)
SHAPES = {"wide": (20, 256), "narrow": (20, 96), "odd": (20, 50), "table": (9, 256), "gain": (2, 256)}
ARRAYS = {name: RANDOM.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}
X = RANDOM.normal(size=256).astype(np.float32)
PROGRAM = (
    "".join(f"tensor {name}{list(shape)}\n" for name, shape in SHAPES.items())
    + """
step f(x[256]: f32, id) { return matvec(wide, x), matvec(narrow, x[:96]), matvec(odd, x[:50]), table[id], gain * x }
"""
)


def lane_of(folder, text, tensors, **options):
    return compile_text(folder, text, write_gguf(folder / "w.gguf", tensors), target="cpu", **options)


def formats_of(lane):
    return [matrix.format for matrix in lane.backend.build.matrices]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    tensors = {name: ("f32", array.view(np.uint8)) for name, array in ARRAYS.items()}
    return write_gguf(tmp_path_factory.mktemp("stored") / "w.gguf", tensors)


@pytest.mark.parametrize("quant", QUANTS)
def test_quant_converts_the_matrices_of_matmuls_once(quant, stored, tmp_path, monkeypatch):
    lane = compile_text(tmp_path, PROGRAM, stored, target="cpu", quant=quant)
    *products, row, scaled = lane.sequence().call("f", X, 4)
    narrow = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}.get(quant, quant)
    chosen = {"wide": quant, "narrow": narrow, "odd": "f32" if FORMATS[quant].quantised else quant}
    for got, (name, format) in zip(products, chosen.items(), strict=True):
        size = SHAPES[name][1]
        assert_matmul(got, X[:size], values_of(quantise(ARRAYS[name], format), format), format)
        notice = f"{quant} blocks do not divide rows of {size} weights, so those matrices are {format}"
        assert (notice in lane.backend.notices) == (format != quant)
    np.testing.assert_array_equal(row, ARRAYS["table"][4])
    np.testing.assert_array_equal(scaled, ARRAYS["gain"] * X)

    # Another context needs another plan, and the same weights.
    monkeypatch.setattr(packing, "panels_of", lambda *_: pytest.fail("the weights were packed again"))
    again = compile_text(tmp_path, PROGRAM, stored, target="cpu", quant=quant, context=77)
    np.testing.assert_array_equal(again.sequence().call("f", X, 4)[0], products[0])


VIEWS = {  # of w[64, 128]: the same in NumPy, and whether it keeps blocks of 32 whole
    "w[3:40:2]": (lambda w: w[3:40:2], True),
    "w[:, 32:96]": (lambda w: w[:, 32:96], True),
    "reshape(w, [128, 64])": (lambda w: w.reshape(128, 64), True),
    "reshape(transpose(reshape(w, [2, 32, 128]), 0, 1), [64, 128])": (
        lambda w: w.reshape(2, 32, 128).swapaxes(0, 1).reshape(64, 128),
        True,
    ),
    "w[:, 16:80]": (lambda w: w[:, 16:80], False),
    "w[:, :48]": (lambda w: w[:, :48], False),
    "w[:, ::2]": (lambda w: w[:, ::2], False),
    "transpose(w)": (lambda w: w.T, False),
}


@pytest.mark.parametrize("format", ["q4_0", "bf16"])
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_keeps_the_format_unless_it_cuts_blocks(view, format, tmp_path):
    (meaning, whole), blocks = VIEWS[view], random_blocks(format, 64, 128)
    matrix, kept = meaning(values_of(blocks, format)), whole or format == "bf16"
    text = f"tensor w[64, 128]\nstep f(x[{matrix.shape[1]}]: f32) {{ return matvec({view}, x) }}"
    lane, x = lane_of(tmp_path, text, {"w": (format, blocks)}), X[: matrix.shape[1]]
    assert formats_of(lane) == [format if kept else "f32"]
    assert any("cuts across the blocks" in notice for notice in lane.backend.notices) != kept
    assert_matmul(lane.sequence().call("f", x), x, matrix, formats_of(lane)[0])


@pytest.mark.parametrize("quant", [None, "q4_0"])
def test_a_tied_embedding_shares_the_packed_head_unless_that_is_converted(quant, tmp_path):
    text = "tensor w[64, 128]\nstep f(id) { return w[id], matvec(w, w[id]) }"
    blocks = random_blocks("q8_0", 64, 128)
    lane, table = lane_of(tmp_path, text, {"w": ("q8_0", blocks)}, quant=quant), values_of(blocks, "q8_0")
    assert sorted(place.format for place in set(lane.backend.build.matrices)) == [quant] * bool(quant) + ["q8_0"]
    row, logits = lane.sequence().call("f", 37)
    np.testing.assert_array_equal(row, table[37])
    assert_matmul(logits, row, values_of(quantise(table, quant), quant) if quant else table, quant or "q8_0")


def test_experts_start_on_pages(tmp_path):
    text = (
        "tensor a[3, 32]\ntensor e[3, 40, 256]\nstep f(x[256]: f32, id) { return matvec(a, x[:32]), matvec(e[id], x) }"
    )
    blocks = random_blocks("q4_0", 3, 40, 256)
    lane = lane_of(tmp_path, text, {"a": ("f32", random_blocks("f32", 3, 32)), "e": ("q4_0", blocks)})
    (place,) = (matrix for matrix in lane.backend.build.matrices if matrix.format == "q4_0")
    assert (place.offset % 4096, place.stack_bytes) == (0, 8192)  # 48 rows of 144 bytes, rounded up
    assert_matmul(lane.sequence().call("f", X, 2)[1], X, values_of(blocks, "q4_0")[2], "q4_0")


def test_a_matrix_of_several_chunks(tmp_path):
    blocks = random_blocks("q8_0", 8300, 256)
    text = "tensor w[8300, 256]\nstep f(x[256]: f32) { return matvec(w, x) }"
    got = lane_of(tmp_path, text, {"w": ("q8_0", blocks)}).sequence().call("f", X)
    assert_matmul(got, X, values_of(blocks, "q8_0"), "q8_0")


def logits(weights, cuts=(), **options):
    sequence = lanec.compile(weights=FIXTURES / weights, context=64, **{"cache": "f32", **options}).sequence()
    return np.concatenate([sequence.prefill(x, all_logits=True) for x in np.split(np.arange(3, 290, 7), cuts)])


# No bundled program runs Gemma.
FILES = [path.name for path in FIXTURES.glob("*.gguf") if not path.match("gemma*") and not path.match("*-0000[23]-*")]


@pytest.mark.parametrize("file", sorted(FILES))
def test_a_gguf_file_gives_the_logits_of_its_checkpoint(file):
    expected = logits(file.partition("-")[0], target="numpy")
    error = np.linalg.norm(logits(file, target="cpu") - expected) / np.linalg.norm(expected)
    assert error < (0.05 if "q8_0" in file else 2e-5)


@pytest.mark.parametrize("cache", ["f32", "f16", "q8_0"])
def test_a_quantised_model_has_the_same_bits_in_any_chunks_and_threads(cache):
    options = {"target": "cpu", "cache": cache}
    whole = logits("granitemoe-q8_0.gguf", threads=1, **options)
    np.testing.assert_array_equal(logits("granitemoe-q8_0.gguf", [1, 2, 9], threads=3, chunk=5, **options), whole)


def test_an_nvfp4_scale_is_applied_once(tmp_path):
    blocks = random_blocks("scaled_nvfp4", 2, 8, 64)
    text = """tensor weight[2, 8, 64] from "w.weight"
tensor scale[2] from "w.scale"
step f(x[1024]: f32) { return matvec(weight[1], x[:64]) * scale[1], matvec(reshape(weight, [1, 1024]), x) }"""
    lane, x = lane_of(tmp_path, text, {"w.weight": ("scaled_nvfp4", blocks)}), np.tile(X, 4)
    assert sorted(formats_of(lane)) == ["q8_0", "scaled_nvfp4"]  # the long row has two scales
    (one, joined), values = lane.sequence().call("f", x), values_of(blocks, "scaled_nvfp4")
    assert_matmul(one, x[:64], values[1], "scaled_nvfp4")
    assert_matmul(joined, x, values_of(quantise(values.reshape(1, -1), "q8_0"), "q8_0"), "q8_0")


def test_small_formats_that_are_joined_or_cut_widen_only_to_q8_0(tmp_path):
    blocks = {"gate": ("iq3_s", random_blocks("iq3_s", 2, 8, 256)), "up": ("q2_k", random_blocks("q2_k", 2, 8, 256))}
    text = """tensor both[2, 16, 256] from "experts.gate_up_proj"
tensor up[2, 8, 256] from "experts.up_proj"
step f(x[256]: f32) { return matvec(both[1], x), matvec(up[0][:, 32:96], x[:64]) }"""
    lane = lane_of(tmp_path, text, {f"experts.{name}_proj": stored for name, stored in blocks.items()})
    assert formats_of(lane) == ["q8_0", "q8_0"]
    assert sum("are converted to q8_0" in notice for notice in lane.backend.notices) == 2
    gate, up = (values_of(quantise(values_of(data, format), "q8_0"), "q8_0") for format, data in blocks.values())
    joined, cut = lane.sequence().call("f", X)
    assert_matmul(joined, X, np.concatenate([gate[1], up[1]]), "q8_0")
    assert_matmul(cut, X[:64], up[0][:, 32:96], "q8_0")
