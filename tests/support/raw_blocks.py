"""Matrices of arbitrary blocks in each format, as the gguf package writes and reads them."""

import os

import gguf
import numpy as np

from lanec.codegen.cpu.toolchain import choose_instruction_set
from lanec.ir.formats import FORMATS
from lanec.weights.decoders import DECODERS
from lanec.weights.gguf_file import KINDS
from lanec.weights.nvfp4 import scaled_blocks
from lanec.weights.quantise import dequantise

OCTETS = [name for name, format in FORMATS.items() if format.octets]
# Each of the others takes seconds to build, so they have shorter tests of their own.
IN_GGUF = [name for name, format in FORMATS.items() if not format.grouped]
TESTED = [name for name in IN_GGUF if name not in OCTETS or os.environ.get("LANEC_TEST_ALL")]
WIDE = ("q8_0", "iq4_nl", "iq4_xs", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs")  # their levels need a whole byte

# Where a block keeps its f16 factors, and its smaller scales. The other bytes hold levels.
FACTORS = {"q4_1": (0, 2), "q5_1": (0, 2), "q4_k": (0, 2), "q5_k": (0, 2), "q6_k": (208,), "mxfp4": ()}
FACTORS |= {"q2_k": (80, 82), "q3_k": (108,), "tq1_0": (52,), "tq2_0": (64,), "iq1_m": (), "nvfp4": ()}
SCALES = {"q4_k": slice(4, 16), "q5_k": slice(4, 16), "q6_k": slice(192, 208), "nvfp4": slice(4)}
EXTREMES = (0x00, 0xFF, 0x80, 0x7F, 0x77)  # each fills the levels of one of the first rows
FLOATS = ("f32", "f16", "bf16")


def kind(format):
    if format == "q2_0":  # which is newer than the package
        return next(number for number, known in KINDS.items() if known.name == format)
    return gguf.GGMLQuantizationType[format.upper()]


def random_blocks(format, *shape, seed=0):
    """uint8[..., row bytes] for a matrix or a stack."""
    random = np.random.default_rng([seed, *format.encode()])
    if format in FLOATS:
        return gguf.quantize(random.normal(size=shape).astype(np.float32), kind(format)).view(np.uint8)
    if format == "scaled_nvfp4":
        blocks = random_blocks("nvfp4", *shape, seed=seed)
        blocks.reshape(-1, 36)[:, :4] = blocks.reshape(-1, 36)[:, :4] % 15 + 112  # a row's scale leaves these near 448
        return scaled_blocks(blocks, random.uniform(1e-4, 2e-4, (*shape[:-2], 1)))
    weights, size = FORMATS[format].block, FORMATS[format].size
    blocks = random.integers(0, 256, (*shape[:-1], shape[-1] // weights, size), np.uint8)
    scales = blocks[..., SCALES.get(format, slice(0))].copy()
    for row, byte in enumerate(EXTREMES):
        blocks[..., row, :, :] = byte
    blocks[..., SCALES.get(format, slice(0))] = scales
    for offset in FACTORS.get(format, (0,)):
        factors = random.uniform(0.005, 0.01, (*blocks.shape[:-1], 1)) * random.choice([-1, 1], (*blocks.shape[:-1], 1))
        blocks[..., offset : offset + 2] = factors.astype(np.float16).view(np.uint8)
    if format == "mxfp4":
        blocks[..., 0] = random.integers(122, 125, blocks.shape[:-1])
    if format == "iq1_m":  # these are the top four bits of its factor
        blocks[..., 55] = blocks[..., 55] & 0x8F | 0x20
    return blocks.reshape(*shape[:-1], -1)


def values_of(blocks, format):
    return dequantise(blocks, format) if format in DECODERS else gguf.dequantize(blocks, kind(format))


def write_gguf(path, tensors):
    """`tensors` gives each name's format and blocks."""
    writer = gguf.GGUFWriter(path, "test")
    for name, (format, blocks) in tensors.items():
        if format == "scaled_nvfp4":
            scales = blocks[..., 0, -4:].copy().view(np.float32).reshape(-1)
            writer.add_tensor(f"{name.removesuffix('.weight')}.scale", scales)
            format, blocks = "nvfp4", blocks.compress(np.arange(blocks.shape[-1]) % 40 < 36, axis=-1)
        if format == "q2_0":
            writer.add_tensor(name, blocks.view(np.int8), values_of(blocks, format).shape, kind(format))
        else:
            writer.add_tensor(name, blocks, raw_dtype=kind(format))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def rounded_inputs(x):
    """What a quantised product makes of its input: each 32 values as levels of -127..127, and a scale."""
    groups = x.reshape(*x.shape[:-1], -1, 32)
    largest = np.abs(groups).max(-1, keepdims=True)
    with np.errstate(all="ignore"):
        levels = np.rint(groups * np.where(largest > 2.0**-120, np.float32(127) / largest, np.float32(0)))
    return (levels * largest.astype(np.float64) / 127).reshape(x.shape)


def short_inputs(x):
    """The same for 8-bit weights on x86 without VNNI, where each eight of the values has a step of its own."""
    pairs, f32 = x.reshape(*x.shape[:-1], -1, 2, 4, 2, 2), np.float32  # group, sixteen, four, eight, pair
    with np.errstate(all="ignore"):
        sizes = np.abs(pairs)
        totals = (sizes[..., :2, :, :] + sizes[..., 2:, :, :]).sum(-3, keepdims=True).sum(-1, keepdims=True)
        peaks = np.maximum(sizes, np.abs(pairs.sum(-1, keepdims=True))).max((-3, -1), keepdims=True)
        bounds = np.maximum(peaks, totals * (f32(127) / f32(251)))
        largest = bounds.max((-4, -2), keepdims=True)
        inverse = np.where(largest > 2.0**-110, f32(256) / largest, f32(0))
        factors = np.maximum(np.ceil(bounds * inverse), 1)
        levels = np.rint(pairs * (inverse * f32(127) / factors))
    return (levels * factors * largest.astype(np.float64) / (256 * 127)).reshape(x.shape)


def assert_matmul(got, x, weights, format, machine=None):
    """got[T, n] is weights[n, k] or [T, n, k] times x[T, k], to a millionth of the most that its terms could add to."""
    isa = choose_instruction_set().name if machine in (None, "asan", "tsan") else machine
    short = format in WIDE and isa in ("avx2", "avx512")
    x = x.astype(np.float64) if format in FLOATS else short_inputs(x) if short else rounded_inputs(x)
    error = np.abs(got - (weights @ x[..., None])[..., 0])
    bound = 1e-6 * np.abs(x).sum(-1, keepdims=True) * np.abs(weights).max() + 1e-42
    assert (error <= bound).all(), f"{format}: {(error / bound).max():.3g} times the bound"
