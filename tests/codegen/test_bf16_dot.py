"""The instruction set that multiplies bf16 weights by bf16 inputs, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from compiling import compile_text
from machines import ON_HOST
from raw_blocks import assert_matmul, random_blocks, values_of, write_gguf


@pytest.mark.skipif("avx512bf16" not in ON_HOST, reason="this CPU has no dot product of bf16")
@pytest.mark.parametrize("size", [45, 34, 1280])
def test_the_dot_product_of_bf16_rounds_its_inputs_only_if_asked(size, tmp_path, monkeypatch):
    blocks, x = random_blocks("bf16", 37, size), np.random.default_rng(0).normal(size=(211, size)).astype(np.float32)
    weights, values = write_gguf(tmp_path / "w.gguf", {"w": ("bf16", blocks)}), values_of(blocks, "bf16")
    text = f"tensor w[37, {size}]\nstep f(x[T, {size}]: f32) {{ return x @ transpose(w) }}"
    for isa, seen in (("", x), ("avx512bf16", x.astype(ml_dtypes.bfloat16).astype(np.float32))):
        monkeypatch.setenv("LANEC_ISA", isa)
        call = compile_text(tmp_path, text, weights, target="cpu", threads=2).sequence().call
        whole = call("f", x)
        assert_matmul(whole, seen, values, "bf16")
        for count in (*range(1, 10), 17):
            assert call("f", x[:count]).tobytes() == whole[:count].tobytes()
