"""Times one CUDA lane with random weights, for bench/gpu. Each result is a line of JSON."""

import argparse
import importlib
import json
import platform
import sys
import time
from collections import Counter
from collections.abc import Callable
from importlib.util import find_spec
from statistics import median
from typing import Any

import lanec
from lanec.codegen.cuda import toolchain
from lanec.ir.formats import FORMATS
from lanec.lanes.backends.cuda.backend import CudaBackend
from lanec.lanes.backends.cuda.driver import open_device
from lanec.lanes.lane import Lane
from lanec.tools.workload import random_tokens

from .gpu_shapes import CONTEXT, DECODE, PREFILL, PROMPT, REPEATS, SHAPES, layer_matrices

BATCH = 32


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


def batch_speed(lane: Lane) -> float:
    """With every logit copied to the host."""
    sequences, tokens = [lane.sequence() for _ in range(BATCH)], random_tokens(lane, BATCH)
    lane.decode(sequences, tokens)
    began = time.perf_counter()
    lane.decode(sequences, tokens)
    return BATCH / (time.perf_counter() - began)


def kernel_times(work: Callable[[], object]) -> dict[str, float]:
    """Microseconds by kernel. Kernels start early and wait, so each counts from the end of the one before."""
    torch = importlib.import_module("torch")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
    on_device = (x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA)
    times, last = Counter[str](), 0.0
    for event in sorted(on_device, key=lambda x: x.time_range.end):
        times[event.name] += round(event.time_range.end - max(last, event.time_range.start))
        last = event.time_range.end
    return dict(times.most_common())


def measure(lane: Lane, format: str, decode: int = DECODE, prefill: int = PREFILL, repeats: int = REPEATS) -> None:
    config, device = dict(lane.config), open_device()
    layers, each = config["num_hidden_layers"], [rows * columns for rows, columns in layer_matrices(config)]
    weights = layers * sum(each) + config["vocab_size"] * config["hidden_size"]
    report(device=device.name, bandwidth=device.bandwidth, bytes_per_token=FORMATS[format].nbytes(weights))
    report(decode=typical(lambda: decode_speed(lane, decode), repeats))
    # The last layer's other matmuls run for the last token alone.
    report(flops_per_token=2 * ((layers - 1) * sum(each) + each[0]))
    report(prefill=typical(lambda: prefill_speed(lane, prefill), repeats))
    report(sampled=decode_speed(lane, decode, temperature=0.8, top_k=50, top_p=0.9), batch=batch_speed(lane))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", choices=list(SHAPES), default="1b")
    parser.add_argument("format", nargs="?", choices=list(FORMATS), default="bf16")
    parser.add_argument("--wait", action="store_true", help="once built, wait for the end of the input")
    parser.add_argument("--describe", action="store_true", help="only name the device")
    arguments = parser.parse_args()
    if arguments.describe:
        return report(device=CudaBackend.describe(), nvrtc=toolchain.version(), python=platform.python_version())
    config = SHAPES[arguments.shape]
    lane = lanec.compile(weights="random", config=config, quant=arguments.format, target="cuda", context=2 * CONTEXT)
    lane.synchronize()
    profiled = find_spec("torch") and importlib.import_module("torch").cuda.is_available()
    if arguments.wait:
        print("ready", flush=True)
        sys.stdin.read()
    measure(lane, arguments.format)
    if profiled:
        report(prefill_kernels=kernel_times(lambda: prefill_speed(lane, PREFILL)))
        with lane.sequence() as sequence:
            sequence.prefill(random_tokens(lane, PROMPT))
            report(decode_kernels=kernel_times(lambda: sequence.decode(0)))
    return print("done")


if __name__ == "__main__":
    try:
        main()
    except lanec.Error as error:
        sys.exit(f"error: {error}")
