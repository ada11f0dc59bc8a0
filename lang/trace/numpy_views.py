"""NumPy's functions that rearrange elements, on traced values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lanec.base.errors import Error
from lanec.ir.graph import Tensor

from .. import indexing
from ..values import axis_of
from .aliases import Memory, View
from .array_types import as_numpy, by_numpy
from .casts import joined, traced
from .traced import Traced
from .traced_built_ins import inward


def _view(a: Traced, tensor: Tensor, view: View) -> Traced:
    """`view` does the same to a NumPy array."""
    shown = a.like(tensor)
    shown.memory = Memory(shown.shape, a.memory, view)
    return shown


def _plain(value: Any) -> Any:
    """Sizes or axes, as the language's."""
    return inward(value.tolist() if isinstance(value, np.ndarray) else value, set())


def reshape(a: Traced, shape: Any) -> Traced:
    tensor = a.recording.built_in("reshape", a.tensor, _plain(shape))
    return _view(a, tensor, lambda x: x.reshape(shape))


def transpose(a: Traced, axes: Sequence[int] | None = None) -> Traced:
    given = range(a.ndim)[::-1] if axes is None else np.atleast_1d(axes).tolist()
    order = [axis_of(axis, a.ndim) for axis in given]
    if sorted(order) != list(range(a.ndim)):
        raise Error(f"{list(given)} is no order of {a.ndim} axes", "name each axis once")
    return _view(a, a.recording.emitter.transpose(a.tensor, order), lambda x: x.transpose(order))


def swapaxes(a: Traced, axis1: int, axis2: int) -> Traced:
    tensor = a.recording.built_in("transpose", a.tensor, _plain(axis1), _plain(axis2))
    return _view(a, tensor, lambda x: x.swapaxes(axis1, axis2))


def broadcast_to(array: Traced, shape: Any) -> Traced:
    sizes = by_numpy(np.broadcast_shapes, shape)
    tensor = array.recording.emitter.spread(array.tensor, sizes, "the array")
    return _view(array, tensor, lambda x: np.broadcast_to(x, sizes))


def reshaped_as(function: Callable[..., np.ndarray], a: Traced, axis: Any = None) -> Traced:
    """Applies a NumPy function that only adds or drops axes of size 1."""
    return reshape(a, by_numpy(function, np.broadcast_to(0, a.shape), axis).shape)


def read(a: Traced, index: Any) -> Traced:
    items = index if isinstance(index, tuple) else (index,)
    tensor = indexing.read(a.recording.emitter, a.tensor, [_ids(item) for item in items], "x")
    basic = all(isinstance(item, int | np.integer | slice | None) or item is ... for item in items)
    return _view(a, tensor, lambda x: x[items]) if basic and tensor.shape else a.like(tensor)


def _ids(item: Any) -> Any:
    """An index as the language's value. Only indices that are known now can count from the end."""
    return inward(item.tolist() if isinstance(item, np.ndarray) and (as_numpy(item) < 0).any() else item, set())


def take_along_axis(arr: Any, indices: Any, axis: int = -1) -> Traced:
    a = traced(arr)
    return a.like(a.recording.built_in("take_along", a.tensor, _ids(indices), _plain(axis)))


def split(ary: Traced, indices_or_sections: Any, axis: int = 0) -> list[Traced]:
    before = (slice(None),) * (axis := axis_of(_plain(axis), ary.ndim))
    cuts = indices_or_sections
    if not np.ndim(cuts):
        cuts = np.cumsum([len(part) for part in by_numpy(np.split, np.broadcast_to(0, ary.shape[axis]), cuts)])[:-1]
    return [read(ary, (*before, slice(start, stop))) for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]


def concatenate(arrays: Any, axis: int | None = 0) -> Traced:
    parts = [traced(x) for x in arrays]
    return joined("concat", [x.reshape(-1) for x in parts] if axis is None else parts, _plain(axis or 0))


def stack(arrays: Any, axis: int = 0) -> Traced:
    return joined("stack", [traced(x) for x in arrays], _plain(axis))
