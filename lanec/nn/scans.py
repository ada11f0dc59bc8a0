"""Runs the ops that take rows in order."""

from __future__ import annotations

from collections.abc import Callable

import torch

from lanec.ir.batching.graph import Region

from .code import Value
from .loops import lower_loop
from .lowering import Lowering


def lower_region(code: Lowering, region: Region) -> None:
    """Binds each of `code.results(region)`."""
    lower_loop(code, region, run_rows)


def run_rows(body: Callable[..., list[Value]], length: int, carried: int, *values: Value) -> list[Value]:
    """`values` are `carried` states [B, 1, ...], then inputs [B, T, ...]. So are the results.

    `body` takes the states and one row of each input, and gives the next states and one row of each result.
    """
    state, inputs = list(values[:carried]), [x.split(1, 1) for x in values[carried:]]
    rows = []
    for t in range(length):
        results = body(*state, *[x[t if len(x) > 1 else 0] for x in inputs])
        state = results[:carried]
        rows.append(results[carried:])
    return [*state, *[torch.cat(torch.broadcast_tensors(*column), 1) for column in zip(*rows, strict=True)]]
