"""A `MatrixScan` as matmuls: attention among the rows of a chunk, and the state from one chunk to the next.

Inside, tensors are [B, chunks, *heads, rows, vectors, features]. Nothing is divided by a decay, so any decay is safe.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping
from contextlib import nullcontext
from functools import reduce

import torch

from .chunked_decays import decay_of
from .code import Value
from .functions import is_autocast

CHUNK = 64  # rows; a power of two


def matrix_scan(length: int, shape: tuple[int, ...], names: tuple[str, ...], *operands: Value) -> Value:
    """The operands are [B or 1, T or 1, *heads, vectors, features]. It keeps 32 bits or more, under autocast too."""
    dtype = reduce(torch.promote_types, [x.dtype for x in operands], torch.float32)
    given = dict(zip(names, [x.to(dtype) for x in operands], strict=True))
    initial = given.pop("initial", None)
    with torch.autocast(operands[0].device.type, enabled=False) if is_autocast(operands[0]) else nullcontext():
        reads = _reads({name: in_chunks(x, length).movedim(2, -3).contiguous() for name, x in given.items()}, initial)
    rows = reads.movedim(-3, 2).flatten(1, 2)
    return (rows if rows.shape[1] == length else rows[:, :length]).expand(-1, -1, *shape)


def in_chunks(x: Value, length: int) -> Value:
    """[B, chunks, rows, ...], filled up with zeros: later rows change no earlier one.

    Those two sizes are plain numbers even where `torch.compile` has a symbolic length, which would take it minutes.
    """
    size = CHUNK
    while size >= 2 * length:
        size //= 2
    count, x = operator.index((length + size - 1) // size), x.expand(-1, length, *x.shape[2:])
    if count * size != length:
        x = torch.nn.functional.pad(x, (0, 0) * (x.dim() - 2) + (0, count * size - length))
    return x.unflatten(1, (count, size))


def _reads(given: Mapping[str, Value], initial: Value | None) -> Value:
    keys, values, probes = given["keys"], given["values"], given.get("probes")
    along_keys, along_values = [decay_of(given.get(x), given.get(f"log_{x}")) for x in ("key_decay", "value_decay")]
    on_keys, on_values = along_keys, along_values
    if along_keys.is_scalar and probes is None:  # on the values' side, it leaves heads their shared keys and queries
        on_keys, on_values = along_values, along_keys
    lagged = [(given[name], lag) for name, lag in (("before", 1), ("after", 0)) if name in given]

    # Each chunk reads the state at its start, and then adds to it.
    faded_keys, faded_values = _chunks(on_keys.to_end(keys)), _chunks(on_values.to_end(values))
    readers = [_chunks(on_keys.from_start(queries, lag)) for queries, lag in lagged]
    totals = [x.unbind(1) for x in (on_keys.total(-1), on_values.total(-2)) if x is not None]
    if probes is not None:
        inverses = _solved(along_keys.scores(probes, keys, 1)).unbind(1)
        probes = _chunks(on_keys.from_start(probes, 1))
    blank = values.new_zeros(*(1,) * (values.dim() - 4), keys.shape[-1], values.shape[-1])
    state, written, earlier = blank if initial is None else initial[:, 0], [], []
    for n, value in enumerate(faded_values):
        earlier.append([_product(queries[n], state) for queries in readers])
        written.append(value if probes is None else inverses[n] @ (value + _product(probes[n], state)))
        if n + 1 < len(faded_values):
            gain = _product(faded_keys[n].mT, written[n])
            state = torch.addcmul(gain, state, reduce(torch.mul, [x[n] for x in totals])) if totals else gain + state

    size, reads = values.shape[-3], []
    values = values if probes is None else _joined(written, size)
    for at, (queries, lag) in enumerate(lagged):
        within = along_values.mixed(along_keys.scores(queries, keys, lag), values, lag)
        reads.append(within + on_values.from_start(_joined([each[at] for each in earlier], size), lag))
    return reads[0] if len(reads) == 1 else torch.cat(_same_heads(reads), -2)


def _solved(scores: Value) -> Value:
    """Each row writes `u = v + scores @ u`, from earlier rows alone. This is the matrix that gives `u` from `v`."""
    identity = torch.eye(scores.shape[-1], dtype=scores.dtype, device=scores.device)
    return torch.linalg.solve_triangular(-scores, identity, upper=False, unitriangular=True)


def _chunks(x: Value) -> tuple[Value, ...]:
    """Each is [B, *heads, rows * vectors, features]."""
    return tuple(x.flatten(-3, -2).unbind(1))


def _joined(chunks: list[Value], size: int) -> Value:
    return torch.stack(_same_heads(chunks), 1).unflatten(-2, (size, -1))


def _product(x: Value, y: Value) -> Value:
    """Unlike `matmul`, it does not copy an operand for each head that shares it."""
    return torch.einsum("...ij,...jk->...ik", x, y)


def _same_heads(parts: list[Value]) -> list[Value]:
    lead = torch.broadcast_shapes(*[x.shape[:-2] for x in parts])
    return [x.expand(*lead, -1, -1) for x in parts]
