"""Times lanec and PyTorch in turn, in one process."""

import argparse
import time
from collections.abc import Callable
from statistics import median

import torch

from .common import options, ratios
from .tables import spread

REST = 0.3  # seconds, until the other side's threads have stopped spinning


def torch_options(description: str | None) -> argparse.ArgumentParser:
    parser = options(description, trials=5)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, which suits one thread")
    return parser


def race(
    ours: Callable[[], object], theirs: Callable[[], object], arguments: argparse.Namespace, calls: int = 1
) -> list[str]:
    """Each side's time for a call, and lanec's speed over PyTorch's."""
    torch.set_num_threads(arguments.threads)
    clock = time.process_time if arguments.cpu_time else time.perf_counter

    def timed(run: Callable[[], object]) -> float:
        time.sleep(REST)
        began = clock()
        for _ in range(calls):
            run()
        return (clock() - began) / calls

    own, peer = map(list, zip(*((timed(ours), timed(theirs)) for _ in range(arguments.trials)), strict=True))
    return [f"{1000 * median(own):.2f} ms", f"{1000 * median(peer):.2f} ms", spread(ratios(peer, own))]
