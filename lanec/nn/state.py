"""Writes to state, and the views of a cache, in torch. Nothing is changed in place."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import torch

from .code import Value
from .functions import concat, gather, part


def write(target: Value, value: Value, steps: Sequence[int | None], *places: Value) -> Value:
    """`steps` has none for each axis that ids choose along. `places` has those ids, or else a range's start."""
    chosen = [axis for axis, step in enumerate(steps) if step is None]
    ranged = [axis for axis, step in enumerate(steps) if step is not None]
    lead = torch.broadcast_shapes(target.shape[:2], value.shape[:2], *[places[axis].shape[:2] for axis in chosen])
    dtype = torch.promote_types(target.dtype, value.dtype)
    layers = [target.to(dtype).expand(*lead, *target.shape[2:])]
    value, slices = value.to(dtype).expand(*lead, *value.shape[2:]), []
    for at, axis in enumerate(ranged, -len(ranged)):
        start, step, size = places[axis], steps[axis] or 1, value.shape[at]
        if step < 0:
            start, step, value = start + step * (size - 1), -step, value.flip(at)
        if size != target.shape[2 + axis]:
            slices.append((2 + axis, start, start + step * (size - 1) + 1, step))
            layers.append(part(layers[-1], axis - len(steps), start, step, size))
    if value.numel() == 0:
        return target
    old = layers.pop()
    result = (
        _scattered(old, value, [2 + axis for axis in chosen], [places[axis] for axis in chosen]) if chosen else value
    )
    for axis, start, stop, step in reversed(slices):
        result = layers.pop().slice_scatter(result, axis, start, stop, step)
    return result


def _scattered(old: Value, value: Value, axes: list[int], ids: list[Value]) -> Value:
    """Each place takes the last value that names it, and only that one gets a gradient."""
    front = list(range(2, 2 + len(axes)))
    old, flat = old.movedim(axes, front), 0
    for axis, index in zip(front, ids, strict=True):
        flat = flat * old.shape[axis] + index.clamp(0, old.shape[axis] - 1).long()
    lead, rest = old.shape[:2], old.shape[2 + len(axes) :]
    named = value.shape[2 : value.dim() - len(rest)]
    flat = torch.as_tensor(flat).expand(*lead, *named).reshape(*lead, prod(named))
    order = torch.arange(prod(named), device=old.device).expand_as(flat)
    last = flat.new_full((*lead, prod(old.shape[2 : 2 + len(axes)])), -1).scatter_reduce(2, flat, order, "amax")
    value = value.reshape(*lead, prod(named), *rest)
    new = value if prod(named) == 1 else gather(value, 1 + len(rest), 0, 1, last)
    result = torch.where(last.reshape(*last.shape, *(1,) * len(rest)) >= 0, new, old.flatten(2, 1 + len(axes)))
    return result.reshape(old.shape).movedim(front, axes)


def own_rows(cache: Value, length: int) -> Value:
    """[B, 1, rows, ...] to [B, T, 1, ...]: the row of each position."""
    return padded(cache, length).transpose(1, 2)


def with_own_rows(cache: Value, rows: Value) -> Value:
    """The inverse."""
    rows = rows.transpose(1, 2)[:, :, : cache.shape[2]]
    return concat(2 - cache.dim(), cache.dim() - 2, rows, cache[:, :, rows.shape[2] :])


def appended(value: Value, length: int, size: int) -> Value:
    """A blank cache of `size` rows, once each position has written its own."""
    return padded(value.expand(value.shape[0], length, *value.shape[2:])[:, None], size)


def padded(cache: Value, size: int) -> Value:
    if size == cache.shape[2]:
        return cache
    if size < cache.shape[2]:
        return cache[:, :, :size]
    return torch.cat([cache, cache.new_zeros(*cache.shape[:2], size - cache.shape[2], *cache.shape[3:])], 2)


def up_to(x: Value, index: Value, last: Value, after: int) -> Value:
    """`x`, with zeros where its row `index`, which has `after` axes after it, lies past `last`."""
    seen = index <= last.reshape(*last.shape, *(1,) * (index.dim() - last.dim()))
    return torch.where(seen.reshape(*seen.shape, *(1,) * after), x, x.new_zeros(()))


def guarded(cache: Value, last: Value) -> Value:
    return up_to(cache, torch.arange(cache.shape[2], device=cache.device)[None, None], last, cache.dim() - 3)


def with_row(cache: Value, row: Value, index: Value) -> Value:
    own = torch.arange(cache.shape[2], device=cache.device) == index.clamp_max(cache.shape[2] - 1)[..., None]
    return torch.where(own.reshape(*own.shape, *(1,) * (cache.dim() - 3)), row[:, :, None], cache)


def ring_history(ring: Value, value: Value, length: int) -> Value:
    """[B, 1, n + T, ...]: the ring's first rows, as if from the positions `-n..-1`, then each position's value."""
    return concat(2 - ring.dim(), ring.dim() - 2, ring, appended(value, length, length))


def ring_at(history: Value, pos: Value, size: int, lag: int) -> Value:
    """The ring as each position sees it."""
    newest = pos[..., None] - lag
    written = newest - (newest - torch.arange(size, device=pos.device)) % size
    return gather(history, history.dim() - 2, 0, 1, written.clamp_min(-size) + size)
