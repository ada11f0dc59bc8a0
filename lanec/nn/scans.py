"""Runs recurrences: the ops over time that were derived from some, and a loop for the others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import isqrt

import torch
from torch.utils.checkpoint import checkpoint

from lanec.ir.batching.graph import Region
from lanec.ir.recurrences.ops import CausalConv, ElementwiseScan, History, OverTime

from .chunked import matrix_scan
from .chunked_channels import causal_conv, elementwise_scan, history
from .code import Slot, Value
from .loops import lower_loop
from .lowering import Lowering

SHORT = 32  # rows: a loop of no more keeps all of its values, and `torch.compile` unrolls it

Body = Callable[..., list[Value]]


def lower_over_time(code: Lowering, op: OverTime) -> Slot:
    operands = dict(zip(op.names, op.operands, strict=True))

    def rows(*names: str) -> list[Slot | None]:
        return [code.rows(operands[name]) if name in operands else None for name in names]

    match op:
        case History():
            return code.emit(history, code.length, op.lags, *rows("x", "initial"))
        case CausalConv():
            return code.emit(causal_conv, code.length, op.lags, *rows("x", "initial"), code.value(operands["weight"]))
        case ElementwiseScan():
            return code.emit(elementwise_scan, code.length, *rows("decay", "gain", "initial"))
    return code.emit(matrix_scan, code.length, op.shape, op.names, *rows(*op.names))


def lower_region(code: Lowering, region: Region) -> None:
    """Binds each of `code.results(region)`."""
    lower_loop(code, region, run_rows)


def run_rows(body: Body, length: int, carried: int, *values: Value) -> list[Value]:
    """`values` are `carried` states [B, 1, ...], then inputs [B, T, ...]. So are the results.

    `body` takes the states and one row of each input, and gives the next states and one row of each result.
    """
    return (_looped if length <= SHORT else _in_blocks)(body, length, carried, *values)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _in_blocks(body: Body, length: int, carried: int, *values: Value) -> list[Value]:
    """Only the states between blocks are kept, and the backward pass runs each block again: about 2√T states in all."""
    size = isqrt(length - 1) + 1
    block = partial(checkpoint, _looped, use_reentrant=False) if torch.is_grad_enabled() else _looped
    return _stepped(
        lambda at, *args: block(body, min(size, length - at), carried, *args), size, length, carried, values
    )


def _looped(body: Body, length: int, carried: int, *values: Value) -> list[Value]:
    return _stepped(lambda _, *args: body(*args), 1, length, carried, values)


def _stepped(step: Body, size: int, length: int, carried: int, values: Sequence[Value]) -> list[Value]:
    """`step` takes its first row's number, the states, and `size` rows of each input."""
    state, inputs = list(values[:carried]), [x.split(size, 1) for x in values[carried:]]
    rows = []
    for at in range(0, length, size):
        results = step(at, *state, *[x[at // size if len(x) > 1 else 0] for x in inputs])
        state = results[:carried]
        rows.append(results[carried:])
    return [*state, *[_joined(column) for column in zip(*rows, strict=True)]]


def _joined(parts: Sequence[Value]) -> Value:
    """The first rows may be the same for all sequences."""
    batch = max([len(x) for x in parts])
    return torch.cat([x if len(x) == batch else x.expand(batch, *x.shape[1:]) for x in parts], 1)
