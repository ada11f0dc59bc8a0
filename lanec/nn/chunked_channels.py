"""The ops over time that keep channels apart. Values are [B or 1, T or 1, channels]."""

from __future__ import annotations

from functools import reduce
from itertools import pairwise

import torch

from .chunked import in_chunks
from .code import Value


def history(length: int, lags: tuple[int, ...], x: Value, initial: Value | None) -> Value:
    """[B, T, lags, channels]. Lags that fall in even steps give a view."""
    rows, steps = _padded(length, max(lags), x, initial), {a - b for a, b in pairwise(lags)}
    if len(steps) == 1 and (step := min(steps)) > 0:
        return rows.unfold(1, lags[0] - lags[-1] + 1, 1)[:, :length, :, ::step].mT
    return torch.stack([rows.narrow(1, max(lags) - lag, length) for lag in lags], 2)


def causal_conv(length: int, lags: tuple[int, ...], x: Value, initial: Value | None, weight: Value) -> Value:
    """As an image of one column with its channels last, which is how `x` lies in memory."""
    rows, dtype = _padded(length, lags[0], x, initial), torch.promote_types(x.dtype, weight.dtype)
    image = (rows[:, : -lags[-1]] if lags[-1] else rows).to(dtype).unsqueeze(2).permute(0, 3, 1, 2)
    kernel, dilation = weight.mT[:, None, :, None].to(dtype), (lags[0] - lags[1], 1)
    result = torch.nn.functional.conv2d(image, kernel, dilation=dilation, groups=x.shape[-1])
    return result.permute(0, 2, 3, 1).squeeze(2)


def _padded(length: int, count: int, x: Value, initial: Value | None) -> Value:
    """With `count` rows before the first."""
    x = x.expand(-1, length, -1)
    before = x.new_zeros(1, count, x.shape[-1]) if initial is None else initial[:, 0, initial.shape[2] - count :]
    batch = max(len(before), len(x))
    return torch.cat([before.expand(batch, -1, -1), x.expand(batch, -1, -1)], 1)


def elementwise_scan(length: int, decay: Value | None, gain: Value, initial: Value | None) -> Value:
    dtype = reduce(torch.promote_types, [x.dtype for x in (decay, gain, initial) if x is not None], torch.float32)
    gain = gain.to(dtype).expand(-1, length, -1)
    if decay is None:
        return gain.cumsum(1) if initial is None else gain.cumsum(1) + initial
    decay, gain = torch.broadcast_tensors(decay.to(dtype), gain)
    if initial is not None:
        first = gain[:, :1] + decay[:, :1] * initial
        gain = torch.cat([first, gain[:, 1:].expand(len(first), -1, -1)], 1)
    return _scanned(in_chunks(decay, length).flatten(1, 2), in_chunks(gain, length).flatten(1, 2))[:, :length]


def _scanned(decay: Value, gain: Value) -> Value:
    """Each pair of rows is one step of a recurrence half as long, which gives the odd rows."""
    length = gain.shape[1]
    if length == 1:
        return gain
    if length % 2:
        decay, gain = [torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (decay, gain)]
    (decay0, decay1), (gain0, gain1) = [x.unflatten(1, (-1, 2)).unbind(2) for x in (decay, gain)]
    odd = _scanned(decay0 * decay1, torch.addcmul(gain1, decay1, gain0))
    even = torch.addcmul(gain0, decay0, torch.nn.functional.pad(odd, (0, 0, 1, -1)))
    return torch.stack([even, odd], 2).flatten(1, 2)[:, :length]
