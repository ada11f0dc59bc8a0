import tracemalloc

import gguf
import numpy as np
import pytest

from lanec.base.errors import Error
from lanec.ir.formats import QUANTS
from lanec.weights.quantise import dequantise, quantise

# Heavy tails, as trained weights have. More than one piece, and not a whole number of them.
WEIGHTS = (np.random.default_rng(0).standard_t(6, size=(3, 100, 512)) * 0.05).astype(np.float32)
# The RMS error on WEIGHTS of llama.cpp's own quantisers (ggml_quantize_chunk, ggml 0.25.3, no importance matrix).
LLAMA_CPP_ERROR = {"q4_k": 0.004931, "q5_k": 0.002501, "q6_k": 0.001263, "iq4_nl": 0.00526}


def kind(format):
    return gguf.GGMLQuantizationType[format.upper()]


@pytest.mark.parametrize("format", sorted(set(QUANTS) - LLAMA_CPP_ERROR.keys()))
def test_bytes_are_the_gguf_packages(format):
    blocks = quantise(WEIGHTS, format)
    np.testing.assert_array_equal(blocks, gguf.quantize(WEIGHTS, kind(format)).view(np.uint8), strict=True)
    np.testing.assert_array_equal(dequantise(blocks, format), gguf.dequantize(blocks, kind(format)), strict=True)


@pytest.mark.parametrize("format", LLAMA_CPP_ERROR)
def test_searched_scales_are_as_good_as_llama_cpps(format):
    blocks = quantise(WEIGHTS, format)
    decoded = gguf.dequantize(blocks, kind(format))
    assert np.sqrt(np.mean((decoded - WEIGHTS) ** 2)) < LLAMA_CPP_ERROR[format]
    np.testing.assert_array_equal(dequantise(blocks, format), decoded, strict=True)
    np.testing.assert_array_equal(quantise(WEIGHTS[2, 7:9], format), blocks[2, 7:9])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", QUANTS)
def test_odd_rows(format):
    ramp, spike = np.linspace(1, 2, 256), np.arange(256) == 77
    rows = np.array(
        [0 * ramp, 0 * ramp + 3, 0 * ramp - 3, ramp, -ramp, 5 * spike, -5 * spike, 30000 * ramp], np.float32
    )
    error = np.abs(dequantise(quantise(rows, format), format) - rows).max(axis=1)
    assert (error <= np.abs(rows).max(axis=1) / 4).all()  # mxfp4's top step is a quarter of its range
    assert np.abs(dequantise(quantise(ramp * 1e-30, format), format)).max() < 1e-29
    assert dequantise(quantise(rows[:0], format), format).shape == (0, 256)


@pytest.mark.parametrize(
    ("values", "format", "message"),
    [
        (np.ones(576), "q4_k", "multiple of 256 long, not 576"),
        (np.ones(32), "q4", "no weight format `q4`"),
        (np.ones(256), "iq2_s", "iq2_s weights can be read, but not made"),
        (np.full(32, 1e6), "f16", "f16 cannot hold a weight of size 1e"),
        (np.full(32, np.nan), "q8_0", "q8_0 cannot hold a weight of size nan"),
    ],
)
def test_refusals(values, format, message):
    with pytest.raises(Error, match=message):
        quantise(values, format)


def test_temporaries_are_bounded():
    values = np.tile(WEIGHTS, (20, 1, 1))
    tracemalloc.start()
    try:
        blocks = quantise(values, "q4_k")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < blocks.nbytes + (8 << 20) < values.nbytes
