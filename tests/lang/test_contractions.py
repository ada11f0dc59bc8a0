"""`einsum` against NumPy's, convolution and pooling against PyTorch's, and the kernels that they reach."""

import os
import random

import numpy as np
import pytest
from compiling import compile_text
from lifting import interpreted, lift_text
from plans import job_for, lifted

from lanec.ir.kernels.kernel import Matmul
from lanec.ir.pipeline import Program, program_after

EVERYTHING = os.environ.get("LANEC_TEST_ALL") == "1"
TRIALS = 3000 if EVERYTHING else 100


def result_of(folder, expression, arrays, rows=None):
    """`rows` names the arrays that a row count leads."""
    shapes = {name: ["T", *x.shape[1:]] if name in (rows or ()) else x.shape for name, x in arrays.items()}
    params = ", ".join(f"{name}[{', '.join(map(str, shape))}]: f32" for name, shape in shapes.items())
    graphs = lift_text(folder, f"step run({params}) {{ return {expression} }}").graphs
    return interpreted(graphs, {})("run", list(arrays.values()))[0]


def test_einsum_is_numpys(tmp_path):
    for seed in range(TRIALS):
        draw, values = random.Random(seed), np.random.default_rng(seed)
        sizes, spare = {label: draw.choice((1, 2, 3, 4)) for label in "abCDt"}, [3, 2]
        terms, arrays, over_rows = [], {}, draw.random() < 0.3
        for number in range(draw.randint(1, 4)):
            labels = draw.choices("abCD", k=draw.randint(0, 3))
            own = {label: 1 if draw.random() < 0.1 else sizes[label] for label in labels}
            shape = [own[label] for label in labels]
            if over_rows and draw.random() < 0.6:
                labels, shape = ["t", *labels], [sizes["t"], *shape]
            elif not over_rows and draw.random() < 0.3:
                at = draw.randint(0, len(labels))
                labels[at:at], shape[at:at] = ["..."], [draw.choice((1, n)) for n in spare[draw.randint(0, 2) :]]
            terms.append("".join(labels))
            arrays[f"x{number}"] = values.standard_normal(shape).astype(np.float32)
        text = ",".join(terms)
        if over_rows or draw.random() < 0.7:
            output = [label for label in sizes if label in text and draw.random() < 0.5] + ["..."] * ("." in text)
            text += "->" + "".join(sorted(draw.sample(output, len(output)), key="t".__ne__))
        rows = [name for name, term in zip(arrays, terms, strict=True) if "t" in term]
        ours = result_of(tmp_path, f'einsum("{text}", {", ".join(arrays)})', arrays, rows)
        np.testing.assert_allclose(ours, np.einsum(text, *arrays.values()), 1e-4, 1e-4, err_msg=text, strict=True)


@pytest.mark.skipif(not EVERYTHING, reason="set LANEC_TEST_ALL=1")
@pytest.mark.filterwarnings("ignore:Using padding")
def test_convolution_and_pooling_are_pytorchs(tmp_path):
    torch = pytest.importorskip("torch")
    for seed in range(TRIALS):
        draw, values = random.Random(seed), np.random.default_rng(seed)
        rank, groups, each = draw.choice((1, 2)), draw.choice((1, 2, 3)), draw.choice((1, 2))
        name = draw.choice(("conv", "conv", "max_pool", "avg_pool"))
        size, stride, dilation = ([draw.randint(1, most) for _ in range(rank)] for most in (4, 3, 2))
        shape = [*[2] * draw.randint(0, 1), *(draw.randint(7, 12) for _ in size), groups * each]
        arrays, options = {"x": shape}, {"stride": stride, "padding": [draw.randint(0, n // 2) for n in size]}
        if name == "conv":
            outputs = groups * draw.randint(1, 3)
            arrays |= {"weight": [outputs, each, *size], "bias": [outputs]}
            options |= {"groups": groups, **draw.choice(({}, {}, {"stride": 1, "padding": "same"}))}
        else:
            options |= {"ceil_mode": draw.random() < 0.5}
        options |= {"count_include_pad": draw.random() < 0.5} if name == "avg_pool" else {"dilation": dilation}
        arrays = {key: values.standard_normal(shape).astype(np.float32) for key, shape in arrays.items()}
        sizes = [size] * (name != "conv")
        words = [*arrays, *map(str, sizes), *(f"{key} = {value!r}".lower() for key, value in options.items())]
        ours = result_of(tmp_path, text := f"{name}{rank}d({', '.join(words)})", arrays, ["x"] * (seed % 2))
        x, *weights = map(torch.from_numpy, arrays.values())
        theirs = getattr(torch.nn.functional, f"{name}{rank}d")(x.movedim(-1, -1 - rank), *weights, *sizes, **options)
        np.testing.assert_allclose(ours, theirs.movedim(-1 - rank, -1), 1e-4, 1e-5, err_msg=text, strict=True)


def kernels_of(folder, text):
    return program_after("memory", Program(lifted(folder, text)), job_for()).steps["run"].kernels


@pytest.mark.parametrize(
    ("weight", "x", "expression"),
    [
        ("48, 32", "T, 32", '"ti,oi->to", x, w'),
        ("32, 48", "T, 32", '"io,...i", w, x'),
        ("4, 12, 32", "T, 32", '"ti,hdi->thd", x, w'),
        ("48, 4, 32", "4, 32", '"hd,ohd", x, w'),
        ("4, 48, 32", "T, 4, 32", '"thi,hoi->tho", x, w'),
        ("8, 48, 32", "T, 32", '"ti,teoi->teo", x, w[top_k(x[:, :8], 2)[1]]'),
        ("8, 48, 32", "2, 32", '"ei,eoi,e->o", x, w[top_k(x[0, :8], 2)[1]], x[:, 0]'),
    ],
)
def test_einsum_reaches_the_matmul_kernels(weight, x, expression, tmp_path):
    kernels = kernels_of(tmp_path, f"tensor w[{weight}]\nstep run(x[{x}]: f32) {{ return einsum({expression}) }}")
    assert sum(isinstance(kernel, Matmul) for kernel in kernels) == 1


@pytest.mark.parametrize(
    ("weight", "x", "expression", "matmuls"),
    [
        ("32, 32, 9", "T, 32", "conv1d(x, w, padding = 4)", 1),
        ("32, 8, 9", "T, 32", "conv1d(tanh(x), w, groups = 4)", 1),
        ("32, 1, 9", "T, 32", "conv1d(x, w, padding = [8, 0], groups = 32)", 0),
        ("32, 16, 3, 3", "2, 5, 4, 20, 32", "conv2d(reshape(transpose(x, 0, 3), [2, 20, 20, 32]), w, groups = 2)", 1),
        ("32, 1, 5, 5", "T, 20, 20, 32", "max_pool2d(conv2d(x, w, padding = 2, groups = 32), 3, 1)", 0),
    ],
)
def test_no_patch_is_stored(weight, x, expression, matmuls, tmp_path):
    kernels = kernels_of(tmp_path, f"tensor w[{weight}]\nstep run(x[{x}]: f32) {{ return {expression} }}")
    size = np.prod([int(size) for size in x.split(",") if size != "T"])
    assert max(x.row_size for kernel in kernels for x in kernel.writes) < 2 * size
    assert sum(isinstance(kernel, Matmul) for kernel in kernels) == matmuls


def test_a_large_pooling_is_not_tied_to_the_tiles_of_its_padding(tmp_path):
    def kernels(side):
        return len(kernels_of(tmp_path, f"step run(x[{side}, {side}, 64]: f32) {{ return max_pool2d(x, 3, 2, 1) }}"))

    assert (kernels(112), kernels(4)) == (2, 1)


def test_a_program_may_keep_these_names_for_its_own(tmp_path):
    text = "fn conv1d(x) { return x + 1 }\neinsum = 2\nstep run(i64) { return conv1d(i64) * einsum }"
    assert compile_text(tmp_path, text, target="numpy").sequence().call("run", 3) == 8
