"""Races the q8_0 KV cache against f16, deep in a sequence."""

import time
from statistics import median

import numpy as np

import lanec
from lanec.lanes.state.sequence import Sequence

from . import peer
from .common import DECODE, PHASES, PREFILL, options, positive, ratios

CACHES = ("q8_0", "f16")


def speed(start: Sequence, phase: str, tokens: np.ndarray) -> float:
    with start.fork() as sequence:
        began = time.perf_counter()
        if phase == "prefill":
            sequence.prefill(tokens)
        else:
            for token in tokens:
                sequence.decode(token)
        return len(tokens) / (time.perf_counter() - began)


def main() -> None:
    parser = options(__doc__, trials=5)
    parser.add_argument("--weights", help="default: SmolLM2-135M in Q8_0")
    parser.add_argument("--depth", type=positive, default=16384, help="default: %(default)s")
    arguments = parser.parse_args()
    weights, context = arguments.weights or peer.model_file("smollm2-q8_0"), arguments.depth + PREFILL
    tokens, starts = np.random.default_rng(0).integers(0, 100, context), []
    for format in CACHES:
        lane = lanec.compile(weights=weights, target="cpu", cache=format, context=context, threads=arguments.threads)
        starts.append(lane.sequence())
        starts[-1].prefill(tokens[: arguments.depth])
    for phase, count in zip(PHASES, (PREFILL, DECODE), strict=True):
        trials = [[speed(start, phase, tokens[-count:]) for start in starts] for _ in range(arguments.trials)]
        q8_0, f16 = map(list, zip(*trials, strict=True))
        ratio = "{ratio:.2f}x ({lowest:.2f} to {highest:.2f})".format(**ratios(q8_0, f16))
        print(f"{phase}: q8_0 {median(q8_0):.1f}, f16 {median(f16):.1f} tokens a second: {ratio}")


if __name__ == "__main__":
    main()
