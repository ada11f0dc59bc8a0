"""Quantised modules as checkpoints store them, with their values, for any of the grouped formats."""

import ml_dtypes
import numpy as np

from lanec.ir.formats import FORMATS

GROUPED = [name for name, format in FORMATS.items() if format.grouped]
# Between them, these have each kind of code, group size and scale.
SOME = ["uint4_g128_f16", "uint4_g32_f32", "int8_g64_bf16", "uint8_g32_f16", "fp8_g128_f32"]
TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}


def words(codes, bits):
    """Packs the last axis into int32, from the lowest bits up."""
    padded = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % (32 // bits))]).astype(np.uint32)
    shifted = padded.reshape(*codes.shape[:-1], -1, 32 // bits) << np.arange(0, 32, bits, dtype=np.uint32)
    return shifted.sum(-1, dtype=np.uint32).view(np.int32)


def compressed_module(format, *shape, name="w"):
    """The config, the tensors and the values, as compressed-tensors has them. The first rows have extreme codes."""
    random, block, traits = np.random.default_rng(0), FORMATS[format].block, FORMATS[format].grouped
    bits, grid = 4 if traits.codes == "uint4" else 8, (*shape[:-1], shape[-1] // block)
    codes = random.integers(2**bits, size=shape, dtype=np.uint8)
    codes[..., 0, :], codes[..., 1, :] = 0, 2**bits - 1
    zeros = random.integers(2**bits, size=grid) if traits.zero_points else np.full(grid, 128)
    scales = (random.uniform(0.005, 0.01, grid) * random.choice([-1, 1], grid)).astype(TYPES[traits.scales])
    if traits.codes == "fp8":
        codes = np.where(codes | 0x80 == 0xFF, codes - 1, codes).view(ml_dtypes.float8_e4m3fn)
        tensors, levels = {name: codes}, codes.astype(np.float32)
    else:
        tensors = {f"{name}_packed": words(codes, bits), f"{name}_shape": np.array(shape)}
        levels = np.float32(codes - zeros.repeat(block, -1))
    if traits.zero_points:
        tensors[f"{name}_zero_point"] = words(zeros.swapaxes(-1, -2), bits).swapaxes(-1, -2)
    settings = {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": {"group_size": block}}}}
    values = levels * scales.astype(np.float32).repeat(block, -1)
    return {"quantization_config": settings}, tensors | {f"{name}_scale": scales}, values


def gptq_module(name, outputs, groups, random):
    """Four bits in GPTQ's first format, where `groups` has each input's."""
    codes, count = random.integers(16, size=(outputs, len(groups))), groups.max() + 1
    zeros = random.integers(6, 11, (count, outputs))
    scales = (random.uniform(0.1, 0.3, (count, outputs)) / len(groups) ** 0.5).astype(np.float16)
    parts = {"qweight": words(codes, 4).T.copy(), "qzeros": words(zeros - 1, 4), "scales": scales, "g_idx": groups}
    values = np.float32(codes - zeros[groups].T) * scales[groups].T.astype(np.float32)
    return {f"{name}.{part}": x for part, x in parts.items()}, values
