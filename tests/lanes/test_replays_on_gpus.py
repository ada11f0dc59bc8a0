"""A lane's moves to an f32 cache and to LongRoPE's long factors, on the CUDA emulator and on wgpu."""

from contextlib import nullcontext

import numpy as np
import pytest
from compiling import compile_text
from cuda_rig import emulated
from goldens import expected, golden_lane
from small_lanes import alone

import lanec

# The likeliest token is the next, and token 3 overflows the cache.
COUNT = """
tensor w[2, 2]
tensor keys[context, 1, 32]
step weigh(x[2]: f32) { return w @ x }
step decode(token, pos) {
  keys[pos] := 1e5 * f32(token == 3)
  return f32(arange(8) == token + 1) + 1e-9 * attention(zeros([1, 32]), keys, keys, pos)[0, 0]
}
"""


def wgpu():
    from lanec.lanes.backends.wgpu.device import open_device

    try:
        open_device()
    except lanec.Error as error:
        pytest.skip(error.diagnostic.message)
    return nullcontext()


@pytest.mark.parametrize(("target", "device"), [("cuda", emulated), ("wgpu", wgpu)])
def test_an_overflow_in_the_middle_of_a_generation(tmp_path, target, device):
    with device():
        lane = compile_text(tmp_path, COUNT, config={"dtype": "float16"}, context=8, target=target)
        with pytest.warns(lanec.Notice, match="KV cache is f32"):
            assert alone(lane, [0], 6) == [1, 2, 3, 4, 5, 6]


def test_a_device_does_not_run_ahead_over_a_threshold():
    prompt = expected("phi3_long")[0][:27].tolist()
    wanted = alone(golden_lane("phi3_long", "cpu"), prompt, 12)
    with emulated():
        np.testing.assert_array_equal(alone(golden_lane("phi3_long", "cuda"), prompt, 12), wanted)
