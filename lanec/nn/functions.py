"""The primitives, in torch. Axes count from the end, so each function takes any leading axes that broadcast.

`like` is an empty tensor with the module's device and float type.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from lanec.base.errors import Origin
from lanec.ir.ops import failed_check

from .code import Value
from .elementwise import INTEGERS


def _type(dtype: str, like: Value) -> Value:
    """What comes from no weight, such as a rotary angle, keeps at least 32 bits."""
    return INTEGERS.get(dtype) or torch.promote_types(like.dtype, torch.float32)


def literal(like: Value, values: Any, dtype: str, *shape: int) -> Value:
    if isinstance(values, tuple):
        return torch.tensor(values, dtype=_type(dtype, like), device=like.device).reshape(shape)
    return torch.full((), values, dtype=_type(dtype, like), device=like.device).expand(shape)


def iota(like: Value, size: int) -> Value:
    return torch.arange(size, dtype=torch.int32, device=like.device)


def with_rows(x: Value) -> Value:
    """A constant, as the value of every sequence and position."""
    return x[None, None]


def leading(x: Value, rank: int) -> tuple[int, ...]:
    return tuple(x.shape[: x.dim() - rank])


def reshape(x: Value, rank: int, *shape: int) -> Value:
    return x.reshape((*leading(x, rank), *shape))


def new_axes(x: Value, rank: int, count: int) -> Value:
    """`count` axes of size 1, before the last `rank`."""
    return x.reshape((*leading(x, rank), *(1,) * count, *x.shape[x.dim() - rank :]))


def broadcast(x: Value, rank: int, *shape: int) -> Value:
    return new_axes(x, rank, len(shape) - rank).expand((*leading(x, rank), *shape))


def transpose(x: Value, axes: Sequence[int]) -> Value:
    lead = x.dim() - len(axes)
    return x.permute((*range(lead), *[lead + axis for axis in axes]))


def part(x: Value, axis: int, start: int, step: int, size: int) -> Value:
    if size == 0 or step == 1:
        return x if size == x.shape[axis] else x.narrow(axis, start if size else 0, size)
    if step < 0:
        return part(x, axis, start + step * (size - 1), -step, size).flip(axis)
    return x[(..., slice(start, start + step * (size - 1) + 1, step), *(slice(None),) * (-axis - 1))]


def windows(x: Value, axis: int, count: int, size: int, stride: int, dilation: int) -> Value:
    spans = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return spans.movedim(-1, axis).narrow(axis - 1, 0, count)


def concat(axis: int, rank: int, *parts: Value) -> Value:
    lead = torch.broadcast_shapes(*[leading(x, rank) for x in parts])
    return torch.cat([x.expand((*lead, *x.shape[x.dim() - rank :])) for x in parts], axis)


def gather(x: Value, rank: int, axis: int, ids_rank: int, *ids: Value) -> Value:
    """`axis` counts from the first of `x`'s own. Each of `ids` has `ids_rank` axes of its own."""
    lead = x.dim() - rank
    first, after = lead + axis, rank - axis - len(ids)
    ids = tuple([index.clamp(0, x.shape[first + at] - 1) for at, index in enumerate(ids)])
    if len(ids) == 1 and (first == 0 or ids[0].dim() == ids_rank):
        chosen = x.index_select(first, ids[0].reshape(-1))
        return chosen.reshape((*x.shape[:first], *ids[0].shape, *x.shape[first + 1 :]))
    own = [
        torch.arange(x.shape[at], device=x.device).reshape(-1, *(1,) * (lead - at - 1 + ids_rank)) for at in range(lead)
    ]
    index = tuple([each[None] for each in torch.broadcast_tensors(*own, *ids)])  # a scalar would be read on the host
    chosen = x.movedim(tuple(range(lead, first)), tuple(range(len(index), len(index) + axis)))[index][0]
    end = chosen.dim() - after
    return chosen.movedim(tuple(range(end - axis, end)), tuple(range(end - axis - ids_rank, end - ids_rank)))


def reduce(x: Value, fn: str, axis: int) -> Value:
    if fn == "sum":
        return x.sum(axis, keepdim=True, dtype=None if x.is_floating_point() else x.dtype)
    if fn == "argmax":
        return (x.int() if x.dtype == torch.bool else x).argmax(axis, keepdim=True).int()
    return x.amax(axis, keepdim=True) if fn == "max" else x.amin(axis, keepdim=True)


def cumsum(x: Value, axis: int) -> Value:
    return x.cumsum(axis, dtype=None if x.is_floating_point() else x.dtype)


def top_k(x: Value, k: int, axis: int) -> Value:
    """`torch.topk` does not promise ties to the lower id."""
    return x.detach().argsort(dim=axis, descending=True, stable=True).narrow(axis, 0, k).int()


def sweep(x: Value, inside: Value, rest: Value, fn: str, axis: int, k: int | None) -> Value:
    """With `k`, it gives the values and the ids."""
    if k:
        whole = torch.where(inside, x, rest)
        whole = whole.float() if whole.element_size() < 4 and whole.is_floating_point() else whole  # it must hold ids
        ids = top_k(whole, k, axis)
        return whole.gather(axis, ids.long()), ids.to(whole.dtype)
    if fn == "sum":
        return rest + reduce(torch.where(inside, x, 0), fn, axis)
    return (torch.maximum if fn == "max" else torch.minimum)(rest, reduce(torch.where(inside, x, rest), fn, axis))


def between(like: Value, first: Value, end: Value, after: int, size: int) -> Value:
    """Which of `size` indices lie in `first..end - 1`. They have `after` axes after their own."""
    index = iota(like, size).reshape(-1, *(1,) * after)
    return (first <= index) & (index < end)


def rfft(x: Value) -> Value:
    spectrum = torch.fft.rfft(x.float() if x.element_size() < 4 else x)
    return torch.stack([spectrum.real, spectrum.imag], -2)


def narrowest(*values: Value) -> list[Value]:
    """A matmul's operands in one type. Autocast chooses it itself."""
    if len({x.dtype for x in values}) == 1 or is_autocast(values[0]):
        return list(values)
    dtype = values[0].dtype
    for x in values:
        dtype = x.dtype if x.element_size() < dtype.itemsize else dtype
    return [x.to(dtype) for x in values]


def is_autocast(x: Value) -> bool:
    return x.device.type != "meta" and torch.is_autocast_enabled(x.device.type)


def matvec(matrix: Value, vector: Value) -> Value:
    if not matrix.is_floating_point():
        return (matrix * vector[..., None, :]).sum(-1, dtype=matrix.dtype)
    matrix, vector = narrowest(matrix, vector)
    if matrix.dim() == 2:
        return torch.nn.functional.linear(vector, matrix)
    return torch.einsum("...nk,...k->...n", matrix, vector)  # `matmul` would copy a matrix that broadcasts


def check(x: Value, low: int, high: int, message: str, hint: str, origin: Origin | None) -> None:
    """On an accelerator, or in compiled code, the host does not wait for the answer."""
    outside = (x < low) | (x > high)
    if x.device.type != "cpu" or torch.compiler.is_compiling():
        torch._assert_async(~outside.any(), message.replace("\0", "?"))
    elif outside.any():
        raise failed_check(message, hint, int(x[outside][0])).at(origin)


def require(value: int, exact: bool, message: str, hint: str, origin: Origin) -> None:
    if value < 0 or (exact and value != 0):
        raise failed_check(message, hint, value).at(origin)


def positive_part(x: Value) -> Value:
    return x.clamp_min(0) if isinstance(x, torch.Tensor) else torch.sym_max(x, 0)


def first_given(given: Value | None, otherwise: Value) -> Value:
    return otherwise if given is None else given


def stack(axis: int, *parts: Value) -> Value:
    return torch.stack(parts, axis)


def clamp(ids: Value, size: int) -> Value:
    return ids.clamp(0, size - 1)


def split(x: Value, sizes: Sequence[int], axis: int) -> Sequence[Value]:
    return x.split(list(sizes), axis)


def positions(like: Value, length: int) -> Value:
    return iota(like, length)[None]
