"""Convolution and pooling. Both read their input through `windows`, a view, so no patch is ever stored.

The channels come last, so that a row count can lead, and so that each tap is one run of memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, prod
from typing import NamedTuple

from lanec.base.errors import Error
from lanec.ir.affine import Affine, Dim, Term, at_least_zero, bounds
from lanec.ir.graph import Range, Tensor, along, fixed_sizes, shape_text
from lanec.ir.ops import Concat, Matvec, Reduce, Windows

from .elementwise import extreme
from .emitter import BITS, I32_MAX, Emitter
from .values import Value, describe, integer, truth

LAYOUTS = {1: "x[…, length, channels]", 2: "x[…, height, width, channels]"}


class Window(NamedTuple):
    """Along one axis."""

    size: int
    stride: int
    dilation: int
    before: int  # padding
    after: int
    overhang: int = 0  # past the padding, with `ceil_mode`

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1


def convolution(
    rank: int,
    b: Emitter,
    x: Value,
    weight: Value,
    bias: Value = None,
    stride: Value = 1,
    padding: Value = 0,
    dilation: Value = 1,
    groups: Value = 1,
) -> Tensor:
    dtype = b.number_type(x, weight, 0 if bias is None else bias)
    x, weight, groups = _input(rank, b.tensor(x, dtype)), b.tensor(weight, dtype), _at_least(1, groups, "`groups`")
    sizes = fixed_sizes(weight.shape)
    if len(sizes) != rank + 2 or weight.rows is not None or sizes[0] % groups or sizes[1] * groups != x.shape[-1]:
        message = f"cannot convolve {shape_text(x.shape)} with weights {shape_text(weight.shape)}"
        taps = "size" if rank == 1 else "height, width"
        hint = f"give {LAYOUTS[rank]}, with the channels last, and weight[outputs, channels / groups, {taps}]"
        raise Error(message, hint + f"; `groups`, which is {groups}, must divide the outputs" * (groups > 1))
    patches = _patches(b, x, _windows(rank, sizes[2:], stride, padding, dilation), 0)
    y = (_depthwise if sizes[1] == 1 < groups else _dense)(b, patches, weight, groups)
    return y if bias is None else b.map("add", y, b.spread(b.tensor(bias, dtype), sizes[:1], "`bias`"))


def _dense(b: Emitter, patches: Tensor, weight: Tensor, groups: int) -> Tensor:
    """A matmul for each group, whose kernel gathers the patches that it is about to multiply."""
    outputs, channels, *taps = fixed_sizes(weight.shape)
    lead, inputs = patches.shape[: -1 - len(taps)], prod(taps) * channels
    if prod(taps) > 1:
        weight = b.transpose(weight, [0, *range(2, len(weight.shape)), 1])
    if groups == 1:
        return b.add(Matvec(b.reshape(weight, (outputs, inputs)), b.reshape(patches, (*lead, inputs))))
    at = len(lead)
    patches = b.reshape(patches, (*patches.shape[:-1], groups, channels))
    patches = b.transpose(patches, [*range(at), at + len(taps), *range(at, at + len(taps)), at + len(taps) + 1])
    matrices = b.reshape(weight, (groups, outputs // groups, inputs))
    return b.reshape(b.add(Matvec(matrices, b.reshape(patches, (*lead, groups, inputs)))), (*lead, outputs))


def _depthwise(b: Emitter, patches: Tensor, weight: Tensor, channels: int) -> Tensor:
    """A sum over the taps, with the channels side by side."""
    outputs, _, *taps = fixed_sizes(weight.shape)
    lead, each = patches.shape[: -1 - len(taps)], (outputs // channels,) * (outputs != channels)
    weight = b.reshape(b.swap_last(b.reshape(weight, (outputs, prod(taps)))), (prod(taps), channels, *each))
    terms = b.map("mul", b.reshape(patches, (*lead, prod(taps), channels, *(1 for _ in each))), weight)
    return b.reshape(b.add(Reduce(terms, "sum", len(lead))), (*lead, outputs))


def max_pool(
    rank: int,
    b: Emitter,
    x: Value,
    size: Value,
    stride: Value = None,
    padding: Value = 0,
    dilation: Value = 1,
    ceil_mode: Value = False,
) -> Tensor:
    x = _input(rank, b.tensor(x, b.number_type(x)))
    lowest = -(1 << BITS[x.dtype] - 1) if x.dtype in BITS else -inf
    return _pooled(b, "max", x, _pool_windows(rank, size, stride, padding, dilation, ceil_mode), lowest)


def average_pool(
    rank: int,
    b: Emitter,
    x: Value,
    size: Value,
    stride: Value = None,
    padding: Value = 0,
    ceil_mode: Value = False,
    count_include_pad: Value = True,
) -> Tensor:
    x, windows = _input(rank, b.tensor(x, "f32")), _pool_windows(rank, size, stride, padding, 1, ceil_mode)
    sums, padded = _pooled(b, "sum", x, windows, 0), truth(count_include_pad, "`count_include_pad`")
    divisor = b.tensor(1.0)
    for axis, window in enumerate(windows, -1 - rank):
        counted = b.tensor(window.size)
        if window.overhang or (not padded and window.before + window.after):
            first, end = (-window.before, x.shape[axis] + window.after) if padded else (0, x.shape[axis])
            starts = b.range_ids(Range(-window.before, window.stride, sums.shape[axis]))
            ends = extreme("minimum", b, b.map("add", starts, counted), end)
            counted = b.map("sub", ends, extreme("maximum", b, starts, first))
            counted = b.reshape(counted, (*counted.shape, *[1] * (-1 - axis)))
        divisor = b.map("mul", divisor, b.tensor(counted, "f32"))
    return b.map("div", sums, divisor)


def _pooled(b: Emitter, fn: str, x: Tensor, windows: Sequence[Window], fill: float) -> Tensor:
    patches = _patches(b, x, windows, fill)
    lead, channels = patches.shape[: -1 - len(windows)], x.shape[-1]
    patches = b.reshape(patches, (*lead, prod(window.size for window in windows), channels))
    return b.reshape(b.add(Reduce(patches, fn, len(lead))), (*lead, channels))


def _patches(b: Emitter, x: Tensor, windows: Sequence[Window], fill: float) -> Tensor:
    """[…, *places, *taps, channels]. Only the padded input is stored."""
    first, rank = len(x.shape) - 1 - len(windows), len(windows)
    for axis, window in enumerate(windows, first):
        ends = (window.before, window.after + window.overhang)
        message = f"a window of {window.span} does not fit along axis {axis} of {shape_text(x.shape)}"
        b.require(x.shape[axis] + sum(ends) - window.span, message, "give a longer input, or pad it")
        if any(ends):
            before, after = (b.broadcast(b.tensor(fill, x.dtype), along(x.shape, axis, size)) for size in ends)
            x = b.add(Concat((before, x, after), axis))
    for axis, window in zip(range(first, first + 2 * rank, 2), windows, strict=True):
        count = _strides_in(x.shape[axis] - window.span, window.stride) + 1
        x = b.add(Windows(x, axis, count, window.size, window.stride, window.dilation))
    last = first + 2 * rank
    return b.transpose(x, [*range(first), *range(first, last, 2), *range(first + 1, last, 2), last])


def _strides_in(room: Dim, stride: int) -> Dim:
    """`room // stride` where it is not negative, in a formula that stays flat over many convolutions."""
    if bounds(room)[0] >= -stride:  # then the count is never negative, and a length that is kept keeps its formula
        return room // stride
    match room:
        case Affine(((Term("//", Affine(((Term("max", inner, _), 1),), 0), by), 1),), offset) if offset <= 0:
            return at_least_zero(inner + offset * by) // (by * stride)
    return at_least_zero(room) // stride


def _input(rank: int, x: Tensor) -> Tensor:
    if len(x.shape) <= rank:
        raise Error(f"expected {LAYOUTS[rank]}, but got {describe(x)}", "`x[..., none]` gives it one channel")
    return x


def _pool_windows(
    rank: int, size: Value, stride: Value, padding: Value, dilation: Value, ceil_mode: Value
) -> list[Window]:
    windows = _windows(rank, size, size if stride is None else stride, padding, dilation)
    if any(max(window.before, window.after) >= window.span for window in windows):
        raise Error("a window would hold nothing but padding", "make `padding` smaller than the window")
    if not truth(ceil_mode, "`ceil_mode`"):
        return windows
    # One more window may hang over the end, if it starts before the padding there.
    return [window._replace(overhang=min(window.stride, window.span - window.after) - 1) for window in windows]


def _windows(rank: int, size: Value, stride: Value, padding: Value, dilation: Value) -> list[Window]:
    named = {"the window's size": size, "`stride`": stride, "`dilation`": dilation}
    columns = ([_at_least(1, item, what) for item in _per_axis(rank, value, what)] for what, value in named.items())
    windows = [Window(size, stride, dilation, 0, 0) for size, stride, dilation in zip(*columns, strict=True)]
    if rank == 1 and isinstance(padding, tuple) and len(padding) == 2:
        padding = (padding,)
    return list(map(_padded, windows, _per_axis(rank, padding, "`padding`")))


def _padded(window: Window, padding: Value) -> Window:
    if padding == "same" and window.stride == 1:
        padding = ((window.span - 1) // 2, window.span // 2)
    ends = (0, 0) if padding == "valid" else padding if isinstance(padding, tuple) else (padding, padding)
    if (isinstance(padding, str) and padding != "valid") or len(ends) != 2:
        hint = 'give a number, `[before, after]`, "valid", or "same" with a stride of 1'
        raise Error(f"an axis cannot be padded by {describe(padding)}", hint)
    before, after = (_at_least(0, end, "`padding`") for end in ends)
    return window._replace(before=before, after=after)


def _per_axis(rank: int, value: Value, what: str) -> Sequence[Value]:
    if isinstance(value, tuple) and len(value) != rank:
        raise Error(f"{what} cannot be {describe(value)}", f"give one value, or a list of {rank}: one for each axis")
    return value if isinstance(value, tuple) else (value,) * rank


def _at_least(least: int, value: Value, what: str) -> int:
    if not least <= integer(value, what) <= I32_MAX:
        raise Error(f"{what} cannot be {value}", f"it lies in {least}..{I32_MAX:,}")
    return value
