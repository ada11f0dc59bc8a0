"""Tensor-core matmuls: every format, size of batch and split, against the gguf package; and the launches they get."""

from unittest import mock

import numpy as np
import pytest
from compiling import as_list, compile_text
from cuda_rig import EVERYTHING, SANITIZED, emulated, needs_emulator, needs_nvrtc, run_sanitized
from raw_blocks import random_blocks, values_of, write_gguf

from bench.gpu_shapes import SHAPES
from lanec.codegen.arguments import launches_in
from lanec.codegen.cuda import tiled
from lanec.codegen.cuda.kernels import shared_limit
from lanec.codegen.cuda.matmul import Matmul
from lanec.codegen.cuda.tiled import Tiled
from lanec.ir.formats import FORMATS, PRECISIONS
from lanec.lanes.backends.cuda.builder import CudaBuilder
from lanec.lanes.loading import load_model
from lanec.tools.explain import compile_model

SMALL_BLOCKS = [name for name, format in FORMATS.items() if format.block <= 32 and not format.grouped]
# Each step's matrices: their shape and formats. Most inputs end within a stage, and most outputs within a tile.
STEPS = {
    "blocks": ((37, 352), SMALL_BLOCKS),
    "k_blocks": ((37, 768), ["q4_k", "q5_k", "q6_k"]),
    "wide": ((261, 256), ["q4_k"]),
    "whole": ((128, 256), ["bf16"]),
    "odd": ((131, 275), ["f16"]),
    "routed": ((5, 21, 256), ["q4_k", "q8_0"]),
    "many": ((300, 3, 40), ["bf16"]),  # more experts than the threads that group them
}
if SANITIZED and not EVERYTHING:  # there, each format takes seconds to build
    STEPS |= {"blocks": (STEPS["blocks"][0], ["q8_0", "q5_1"]), "k_blocks": (STEPS["k_blocks"][0], ["q6_k"])}
HALF = {"f16": 2**-12, "bf16": 2**-9}  # of the sum of the terms' sizes


class Matmuls:
    def __init__(self, folder, steps, **options):
        self.blocks = {(step, x): random_blocks(x, *steps[step][0]) for step in steps for x in steps[step][1]}
        self.steps, text = steps, ""
        for step, (shape, formats) in steps.items():
            text += "".join(f"tensor {step}_{format}{list(shape)}\n" for format in formats)
            matmul = "matvec({}[ids], x)" if len(shape) == 3 else "x @ transpose({})"
            results = ", ".join(matmul.format(f"{step}_{format}") for format in formats)
            text += f"step {step}(x[T, {shape[-1]}]: f32, ids[T]) {{ return {results} }}\n"
        tensors = {"_".join(name): (name[1], blocks) for name, blocks in self.blocks.items()}
        self.lane = compile_text(folder, text, write_gguf(folder / "all.gguf", tensors), target="cuda", **options)

    def check(self, step, rows, tolerance=None):
        (*stack, _, inputs), formats = self.steps[step]
        random = np.random.default_rng(rows)
        x = random.normal(size=(rows, inputs)).astype(np.float32) * 10 ** random.uniform(-9, 9, (rows, 1)).astype("f")
        ids = np.int32(random.integers(0, stack[0] if stack else 1, rows) * (random.random(rows) < 0.4))  # most take 0
        results = as_list(self.lane.sequence().call(step, x, ids))
        tolerance = tolerance or HALF["bf16" if formats == ["bf16"] else "f16"]
        for got, format in zip(results, formats, strict=True):
            weights = values_of(self.blocks[step, format], format).astype(np.float64)[ids if stack else ...]
            error = np.abs(got - (weights @ x[..., None])[..., 0])
            bound = tolerance * (np.abs(weights) @ np.abs(x[..., None]))[..., 0] + 1e-37
            assert (error <= bound).all(), f"{format}: {np.nanmax(error / bound):.3g} times the bound"
        return results


@pytest.fixture(scope="module")
def matmuls(tmp_path_factory):
    with emulated(seed=2, multiprocessors=1):
        with mock.patch.object(tiled, "FEW_TASKS", 0):  # the other tests have short tiles
            built = Matmuls(tmp_path_factory.mktemp("tensor_cores"), STEPS, precision="half")
        yield built


@pytest.mark.parametrize("rows", [4, 16, 27, 50, 99])
@pytest.mark.parametrize("step", STEPS)
def test_each_size_of_batch(matmuls, step, rows):
    matmuls.check(step, rows)


def test_several_batches_and_a_last_that_is_nearly_empty(matmuls):
    matmuls.check("whole", 257)


@pytest.mark.parametrize(("step", "most"), [("blocks", 3), ("k_blocks", 6), ("odd", 3), ("routed", 2)])
def test_every_split_is_right_and_repeats_its_bits(matmuls, step, most, monkeypatch):
    """The emulator shuffles the thread blocks anew for each launch."""
    for splits in range(1, most + 1):
        asked = []
        monkeypatch.setattr(Tiled, "_splits", lambda *_, n=splits, asked=asked: asked.append(n) or n)
        monkeypatch.setattr(matmuls.lane.backend._workspace, "_frames", {})
        np.testing.assert_array_equal(matmuls.check(step, 5), matmuls.check(step, 5))
        assert asked


@needs_emulator
@pytest.mark.parametrize(("precision", "tolerance"), [("auto", None), ("full", 2**-19)])
def test_turing_copies_without_a_pipeline(precision, tolerance, tmp_path):
    steps = {"blocks": ((37, 160), ["q8_0", "q5_0", "mxfp4", "bf16"]), "k_blocks": ((9, 256), ["q4_k", "q6_k"])}
    with emulated("sm_75"):
        matmuls = Matmuls(tmp_path, steps, precision=precision)
        for step in steps:
            matmuls.check(step, 70, tolerance)


def test_a_long_sum_does_not_drift(tmp_path, monkeypatch):
    """Its terms are positive, so every truncation lowers it: in one fragment, by some 1e-4."""
    monkeypatch.setattr(Tiled, "_splits", lambda *_: 1)
    w, x = (np.random.default_rng(rows).uniform(0.5, 1, (rows, 14336)).astype(np.float32) for rows in (8, 4))
    text = "tensor w[8, 14336]\nstep run(x[T, 14336]: f32) { return x @ transpose(w) }"
    with emulated("sm_80"):
        got = compile_text(tmp_path, text, {"w": w}, target="cuda").sequence().call("run", x)
    np.testing.assert_allclose(got, x.astype(np.float64) @ w.T, rtol=2e-6)


def test_epilogues_that_reduce_within_a_few_lanes(tmp_path):
    w, x = (np.random.default_rng(rows).normal(size=(rows, 32)).astype(np.float32) for rows in (1200, 7))
    text = """tensor w[1200, 32]
    step run(x[32]: f32) {
      y = reshape(w @ x, [300, 4])
      return softmax(y), argmax(y)
    }"""
    with emulated():
        lane = compile_text(tmp_path, text, {"w": w}, target="cuda")
        assert "lc_lanes<8>" in lane.backend.build.generated.source
        results = lane.call("run", [(row,) for row in x])
    for (weights, best), y in zip(results, (x.astype(np.float64) @ w.T).reshape(7, 300, 4), strict=True):
        np.testing.assert_allclose(weights, np.exp(y) / np.exp(y).sum(1, keepdims=True), rtol=2e-5)
        np.testing.assert_array_equal(best, y.argmax(1))


@needs_nvrtc
def test_they_are_clean_under_the_sanitizers():
    run_sanitized(__file__, "-k", "every_split or (each_size and (27 or 99))")


def llama_matmuls(shape, format, arch, **options):
    config = SHAPES[shape] | {"num_hidden_layers": 1}
    model = load_model(weights="random", config=config, quant=format, target="cuda", **options)
    compiled = compile_model(model, model.job())
    program, _ = CudaBuilder(arch).generate(compiled, [format] * len(compiled.matrices))
    kernels = (program.entry(launch).kernel for launch in launches_in(compiled.plan.steps.values()))
    return [kernel for kernel in kernels if isinstance(kernel, Matmul)]


@pytest.mark.parametrize("format", ["bf16", "q4_k"])
@pytest.mark.parametrize("shape", ["1b", "8b"])
def test_a_llama_fills_an_h100_and_a_smaller_batch_never_gets_more_work(shape, format):
    for matmul in llama_matmuls(shape, format, "sm_90"):
        work = []
        for rows in (4, 8, 16, 32, 64, 128, 512):
            _, (multiply,), _ = matmul.launches(rows, 132, True)
            assert multiply.grid[0] >= 132
            batches = -(-rows // multiply.batch)  # each reads all of the weights
            work.append((batches, batches * multiply.batch, multiply.areas.sums * (rows <= 64) or np.inf))
        assert all(list(amounts) == sorted(amounts) for amounts in zip(*work, strict=True))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("arch", [75, 89])
def test_every_format_fits_the_smaller_shared_memories(arch, precision, tmp_path):
    (tmp_path / "p.step").write_text("tensor w[256, 256]\nstep run(x[256]: f32) { return w @ x }")
    model = load_model(tmp_path / "p.step", weights="random", target="cuda", precision=precision)
    compiled = compile_model(model, model.job())
    for format in FORMATS:
        (entry,) = CudaBuilder(f"sm_{arch}").generate(compiled, [format])[0].entries.values()
        assert all(0 < function.shared <= shared_limit(arch) for function in entry.kernel.tiled.multiplies)
