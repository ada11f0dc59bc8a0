"""Times one CUDA lane with made-up weights, for bench/gpu. Each result is a line of JSON."""

import argparse
import json
import platform
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import lanec
from lanec.codegen.cuda import toolchain
from lanec.ir.formats import FORMATS, QUANTS
from lanec.lanes.backends.cuda.backend import CudaBackend
from lanec.lanes.backends.cuda.driver import open_device
from lanec.lanes.lane import Lane
from lanec.tools.profile import profile
from lanec.tools.workload import random_tokens

from .gpu_shapes import BATCHES, CONTEXT, DECODE, PREFILL, PROMPT, REPEATS, SHAPES, layer_matrices
from .gpu_weights import quick_lane

SAMPLING: dict[str, Any] = {"temperature": 0.8, "top_k": 50, "top_p": 0.9}
STEPS = 32  # of the engine, and of the profile


def report(**values: object) -> None:
    print(json.dumps(values), flush=True)


def typical(measure: Callable[[], float], repeats: int) -> float:
    """The first two trials build the graphs."""
    return median([measure() for _ in range(2 + repeats)][2:])


def decode_speed(lane: Lane, count: int, **sampling: Any) -> float:
    generation = lane.generate(random_tokens(lane, PROMPT), count, ignore_end=True, **sampling)
    list(generation)
    return generation.decode_steps / generation.decode_seconds


def prefill_speed(lane: Lane, count: int) -> float:
    tokens = random_tokens(lane, count)
    with lane.sequence() as sequence:
        sequence.reserve(count)
        began = time.perf_counter()
        sequence.prefill(tokens)
        return count / (time.perf_counter() - began)


def engine_speed(lane: Lane, batch: int, count: int) -> float:
    """Sampled tokens a second, in the median step of those in which all `batch` requests decode."""
    rates: list[float] = []
    with lanec.Engine(lane, max_batch=batch, prefix_cache=False) as engine:
        most = 2 * (count + -(-batch * PROMPT // lane.chunk))  # the first decode while the last one's prompt runs
        prompts = [random_tokens(lane, PROMPT, seed) for seed in range(batch)]
        requests = [engine.submit(prompt, most, ignore_end=True, **SAMPLING) for prompt in prompts]
        while engine.busy and not all(request.tokens for request in requests):
            engine.step()
        while len(rates) < count and not any(request.finish for request in requests):
            began = time.perf_counter()
            tokens = sum(len(update.tokens) for update in engine.step())
            rates.append(tokens / (time.perf_counter() - began))
        if error := next((request.error for request in requests if request.error), None):
            raise error
    return median(rates)


def kernel_times(lane: Lane, prefill: int, decode: int) -> dict[str, Any]:
    """What `lanec profile` gives for each kernel."""
    result = profile(lane, prefill, decode, depth=PROMPT)
    return {f"{phase}_kernels": result[phase]["kernels"] for phase in ("prefill", "decode")}


def measure(lane: Lane, format: str, decode: int = DECODE, prefill: int = PREFILL, repeats: int = REPEATS) -> None:
    config, device = dict(lane.config), open_device()
    layers, each = config["num_hidden_layers"], [rows * columns for rows, columns in layer_matrices(config)]
    weights = layers * sum(each) + config["vocab_size"] * config["hidden_size"]
    report(device=device.name, bandwidth=device.bandwidth, bytes_per_token=FORMATS[format].nbytes(weights))
    report(decode=typical(lambda: decode_speed(lane, decode), repeats))
    # The last layer's other matmuls run for the last token alone.
    report(flops_per_token=2 * ((layers - 1) * sum(each) + each[0]))
    report(prefill=typical(lambda: prefill_speed(lane, prefill), repeats))
    for batch in BATCHES:
        report(**{f"batch_{batch}": engine_speed(lane, batch, min(decode, STEPS))})
    report(sampled=typical(lambda: decode_speed(lane, decode, **SAMPLING), 1))
    report(**kernel_times(lane, prefill, min(decode, STEPS)))  # last, since the timers stay on


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", choices=list(SHAPES), default="1b")
    parser.add_argument("format", nargs="?", choices=QUANTS, default="bf16")
    parser.add_argument("--wait", action="store_true", help="once built, wait for the end of the input")
    parser.add_argument("--describe", action="store_true", help="only name the device")
    arguments = parser.parse_args()
    if arguments.describe:
        return report(device=CudaBackend.describe(), nvrtc=toolchain.version(), python=platform.python_version())
    lane = quick_lane(SHAPES[arguments.shape], arguments.format, target="cuda", context=2 * CONTEXT)
    lane.synchronize()
    if arguments.wait:
        print("ready", flush=True)
        sys.stdin.read()
    measure(lane, arguments.format)
    return print("done")


if __name__ == "__main__":
    try:
        main()
    except lanec.Error as error:
        sys.exit(f"error: {error}")
