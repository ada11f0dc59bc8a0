"""One lane decodes while another prefills on the same cores. Each should keep about half of its speed alone."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import lanec
from lanec.lanes.serving.sharing import share_machine

from . import peer
from .common import PREFILL, options


def rate(work: Callable[[], int], seconds: float) -> float:
    tokens, began = 0, time.perf_counter()
    while (passed := time.perf_counter() - began) < seconds:
        tokens += work()
    return tokens / passed


def shares(weights: Path, threads: int, seconds: float, trials: int, with_turns: bool) -> list[float]:
    """Of the decoder and the prefiller: the median of its speed beside the other, over its speed alone."""
    decoder, prefiller = lanes = [lanec.compile(weights=weights, threads=threads) for _ in range(2)]
    if with_turns:
        share_machine(lanes, [None, None])

    def decode() -> int:
        list(generation := decoder.generate([10], 16, ignore_end=True))
        return len(generation.tokens)

    def prefill() -> int:
        list(prefiller.generate([10] * PREFILL, 1))
        return PREFILL

    works, each = (decode, prefill), []
    decode(), prefill()
    with ThreadPoolExecutor(2) as pool:
        for _ in range(trials):
            alone = [rate(work, seconds) for work in works]
            each.append([both / own for both, own in zip(pool.map(rate, works, [seconds] * 2), alone, strict=True)])
    return [median(column) for column in zip(*each, strict=True)]


def main() -> None:
    parser = options(__doc__, trials=3)
    parser.add_argument("--seconds", type=float, default=4, help="of each measurement; default: %(default)s")
    parser.add_argument("--weights", type=Path, help="instead of SmolLM2 Q8_0")
    given = parser.parse_args()
    weights = given.weights or peer.model_file("smollm2-q8_0")
    for name, with_turns in (("taking turns", True), ("competing", False)):
        decoding, prefilling = shares(weights, given.threads, given.seconds, given.trials, with_turns)
        print(f"{name}: decoding keeps {decoding:.2f} of its speed, and prefill {prefilling:.2f}", flush=True)


if __name__ == "__main__":
    main()
