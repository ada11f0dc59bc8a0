"""Times `torch.compile` and Numba on the functions of `bench.jit`. As a script, it needs the peers' environment."""

import importlib
import json
import sys
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import numpy as np

KERNELS = {"norm": "Residual, RMS norm and modulate", "swiglu": "SwiGLU", "chain": "Ten elementwise ops"}
ROWS, WIDTH = 8192, 4096  # 128 MiB an array


def arguments_for(name: str) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    shapes = [(ROWS, WIDTH)] * 2 + [(WIDTH,)] * (2 * (name == "norm"))
    return [random.random(shape, np.float32) - np.float32(0.5) for shape in shapes]


def seconds_a_call(function: Callable[..., Any], args: Sequence[Any]) -> float:
    times = []
    for _ in range(9):
        began = time.perf_counter()
        function(*args)
        times.append(time.perf_counter() - began)
    return median(times[2:])


def torch_seconds(threads: int) -> dict[str, float]:
    """Each writes into a buffer that it is given, so that it pays for no new pages."""
    torch = importlib.import_module("torch")
    torch.set_num_threads(threads)

    def norm(out: Any, x: Any, residual: Any, shift: Any, scale: Any) -> None:
        out.copy_(torch.nn.functional.rms_norm(x + residual, (WIDTH,), eps=1e-6) * (1 + scale) + shift)

    def swiglu(out: Any, gate: Any, up: Any) -> None:
        out.copy_(torch.nn.functional.silu(gate) * up)

    def chain(out: Any, x: Any, y: Any) -> None:
        out.copy_((((x * 2 + y) * 0.5 - y).clamp(min=0) + 1) / (x.abs() + 1) - 3)

    out = np.empty((ROWS, WIDTH), np.float32)
    return {
        f.__name__: seconds_a_call(torch.compile(f), [torch.from_numpy(x) for x in (out, *arguments_for(f.__name__))])
        for f in (norm, swiglu, chain)
    }


def numba_seconds(threads: int) -> dict[str, float]:
    numba = importlib.import_module("numba")
    numba.set_num_threads(threads)
    prange, one, half = numba.prange, np.float32(1), np.float32(0.5)

    def norm(out: Any, x: Any, residual: Any, shift: Any, scale: Any) -> None:
        for i in prange(ROWS):
            total = np.float32(0)
            for j in range(WIDTH):
                total += (x[i, j] + residual[i, j]) * (x[i, j] + residual[i, j])
            factor = np.float32(1 / np.sqrt(total / WIDTH + 1e-6))
            for j in range(WIDTH):
                out[i, j] = (x[i, j] + residual[i, j]) * factor * (one + scale[j]) + shift[j]

    def swiglu(out: Any, gate: Any, up: Any) -> None:
        for i in prange(ROWS):
            for j in range(WIDTH):
                out[i, j] = gate[i, j] / (one + np.exp(-gate[i, j])) * up[i, j]

    def chain(out: Any, x: Any, y: Any) -> None:
        for i in prange(ROWS):
            for j in range(WIDTH):
                top = max((x[i, j] * np.float32(2) + y[i, j]) * half - y[i, j], np.float32(0)) + one
                out[i, j] = top / (abs(x[i, j]) + one) - np.float32(3)

    out, compile = np.empty((ROWS, WIDTH), np.float32), numba.njit(parallel=True, fastmath=True, error_model="numpy")
    return {f.__name__: seconds_a_call(compile(f), [out, *arguments_for(f.__name__)]) for f in (norm, swiglu, chain)}


if __name__ == "__main__":
    print(json.dumps({"torch": torch_seconds(int(sys.argv[1])), "numba": numba_seconds(int(sys.argv[1]))}))
