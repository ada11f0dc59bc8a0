"""Traced functions against the memory's bandwidth, `torch.compile` and Numba; and what a call and a compile cost."""

import json
import os
import sys
import tempfile
import timeit
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np

import lanec
from lanec import ops

from . import peer
from .common import Record, options, ratios, run, save_result
from .jit_peers import KERNELS, arguments_for, seconds_a_call
from .tables import Results, method, spread, table

OURS: dict[str, Callable[..., Any]] = {
    "norm": lambda x, residual, shift, scale: ops.modulate(ops.rms_norm(x + residual, 1e-6), shift, scale),
    "swiglu": lambda gate, up: ops.silu(gate) * up,
    "chain": lambda x, y: (np.maximum((x * 2 + y) * 0.5 - y, 0) + 1) / (abs(x) + 1) - 3,
}
COLD = """
import time, numpy as np, lanec
from lanec import ops
x = np.ones((64, 64), np.float32)
for norm in (ops.layer_norm, ops.rms_norm):
    began = time.perf_counter()
    lanec.jit(lambda x, r, shift, scale: ops.modulate(norm(x + r, 1e-6), shift, scale))(x, x, x[0], x[0])
    print(time.perf_counter() - began)
"""


def cold_seconds() -> list[float]:
    """With an empty cache: a process's first function, which also builds the parser and the runtime, and its second."""
    with tempfile.TemporaryDirectory(dir=peer.HOME) as cache:
        return list(map(float, run("env", f"LANEC_CACHE={cache}", sys.executable, "-c", COLD).stdout.split()))


def call_seconds() -> float:
    function, x = lanec.jit(OURS["norm"]), np.ones((1, 64), np.float32)
    row = x[0]
    return min(timeit.repeat(lambda: function(x, x, row, row), number=10_000, repeat=3)) / 10_000


def jit_table(results: Results) -> str:
    records = results.get("jit", {})
    rows = [
        [title, f"{r['rate'] / 1e9:.1f}", spread(r["torch"]), spread(r["numba"])]
        for name, title in KERNELS.items()
        if (r := records.get(name))
    ]
    costs = records.get("costs", {"call": 0, "cold": 0, "first": 0})
    note = (
        f"A cached call takes {costs['call'] * 1e6:.1f} µs, and compiling a new function {costs['cold']:.2f} s. "
        f"The very first, which also builds the parser and the runtime, takes {costs['first']:.2f} s."
    )
    header = ["Function", "GB/s", "Against `torch.compile`", "Against Numba"]
    return table(header, rows, f"{note} {method(list(records.values()))}")


def main() -> None:
    arguments = options(__doc__, trials=5).parse_args()
    threads, trials, python = arguments.threads, arguments.trials, peer.python_with("numba")
    measured: list[Record] = []
    for _ in range(trials):
        ours = {name: seconds_a_call(lanec.jit(f, threads=threads), arguments_for(name)) for name, f in OURS.items()}
        theirs = json.loads(run(python, os.path.join(os.path.dirname(__file__), "jit_peers.py"), threads).stdout)
        measured.append({"lanec": ours, **theirs})
    for name in OURS:
        moved = 3 * arguments_for(name)[0].nbytes  # two arrays are read, and one is written
        rates = {who: [moved / trial[who][name] for trial in measured] for who in ("lanec", "torch", "numba")}
        record: Record = {"trials": trials, "rate": median(rates["lanec"])}
        record |= {who: ratios(rates["lanec"], rates[who]) for who in ("torch", "numba")}
        print(name, record, flush=True)
        save_result("jit", name, record, threads)
    first, cold = map(median, zip(*(cold_seconds() for _ in range(trials)), strict=True))
    costs = {"call": median(call_seconds() for _ in range(trials)), "cold": cold, "first": first}
    print(costs)
    save_result("jit", "costs", {**costs, "trials": trials}, threads)


if __name__ == "__main__":
    main()
