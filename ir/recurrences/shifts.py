"""Shift registers: state whose elements only move along one axis, while a new value enters at one end.

The ops that move elements are run on the elements' numbers, so it does not matter which ops a program chose.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import NamedTuple

import numpy as np

from ..builder import Builder
from ..graph import Array, Op, Range, Tensor
from ..ops import Concat, Copy, Gather, Reshape, View, Write
from .algebra import Algebra, evaluated, fixed_value, merged
from .ops import CausalConv, Derived, History, Recurrence
from .terms import Term, Unfit, atom, labels_in, runs

NOT_A_SHIFT = "it is not a shift register"
MOST_GROWTH = 4  # how many times the state's size a value that is followed may have


class Window(NamedTuple):
    """A value that is [outer, slots, inner], where each slot holds the input, as [outer, inner], of some step."""

    outer: int
    slots: tuple[int, ...]
    inner: int


def derive_shift(recurrence: Recurrence, builder: Builder, opaque: Container[Tensor]) -> Derived:
    state, final = recurrence.state, recurrence.writes[-1].output
    numbers, entering = _numbered(recurrence)
    if not all(write.output in numbers for write in recurrence.writes):
        raise Unfit(NOT_A_SHIFT)
    entered = np.flatnonzero(numbers[final].ravel() >= state.row_size)
    x = next((x for x, first in entering.items() if len(entered) and first == numbers[final].flat[entered[0]]), None)
    if x is None or state.row_size % x.row_size or state in recurrence.behind(x):
        raise Unfit(NOT_A_SHIFT)

    # Each element's code is its slot, then its place in the input. The input itself is the slot after the last.
    width, count = x.row_size, state.row_size // x.row_size
    inner = int(np.argmax(np.diff(entered, append=-1) != 1)) + 1
    if width % inner:
        raise Unfit(NOT_A_SHIFT)
    codes = np.full(state.row_size + sum(y.row_size for y in entering), -1)
    codes[: state.row_size] = np.arange(state.row_size).reshape(count, -1, inner).swapaxes(0, 1).ravel()
    codes[entering[x] : entering[x] + width] = state.row_size + np.arange(width)
    windows = {y: window for y, held in numbers.items() if (window := _window(codes[held].ravel(), width))}
    if not all(write.output in windows for write in recurrence.writes) or windows[final].inner != windows[state].inner:
        raise Unfit(NOT_A_SHIFT)

    # A slot is one step older than the one that it is filled from.
    filled = {source: slot for slot, source in enumerate(windows[final].slots)}
    by_lag = [count]
    while by_lag[-1] in filled and len(by_lag) <= count:
        by_lag.append(filled[by_lag[-1]])
    if len(set(by_lag)) <= count:
        raise Unfit(NOT_A_SHIFT)
    lag_of = {slot: lag for lag, slot in enumerate(by_lag)}

    operands = {"x": builder.reshape(x, (width,)), "initial": None}
    if recurrence.initial:
        slots = builder.transpose(builder.reshape(recurrence.initial, (width // inner, count, inner)), (1, 0, 2))
        oldest_first = Gather(builder.reshape(slots, (count, width)), (builder.literal(by_lag[:0:-1], "i32"),), 0)
        operands["initial"] = builder.add(oldest_first)
    values: dict[Tensor, Tensor] = {}
    for y, window in windows.items():
        window = window._replace(slots=tuple(lag_of[slot] for slot in window.slots))
        history = builder.add(History.of(operands, (len(window.slots), width), x.dtype, window.slots))
        history = builder.reshape(history, (len(window.slots), window.outer, window.inner))
        values[y] = builder.reshape(builder.transpose(history, (1, 0, 2)), y.shape)
        for user in recurrence.graph.users[y]:
            if user.output not in windows:
                values |= _convolution(recurrence, builder, opaque, user, y, window, operands)
    return Derived("a shift register: a window over time", values)


def _numbered(recurrence: Recurrence) -> tuple[dict[Tensor, Array], dict[Tensor, int]]:
    """For the values that only move the state's elements: which element each holds. The state's own come first.

    Also the first number of each other value that they take in.
    """
    state = recurrence.state
    numbers = {state: np.arange(state.row_size).reshape(state.shape)}  # type: ignore[arg-type]
    entering: dict[Tensor, int] = {}

    def numbers_of(x: Tensor) -> Array:
        if x in numbers:
            return numbers[x]
        base = x
        while isinstance(base.op, Reshape):
            base = base.op.x
        first = entering.setdefault(base, state.row_size + sum(y.row_size for y in entering))
        return np.arange(first, first + x.row_size).reshape(x.shape)  # type: ignore[arg-type]

    for op in recurrence.ops:
        moved = op.inputs[:2] if isinstance(op, Write) else op.inputs[1:] if op.label == "where" else op.shown
        moved = op.inputs if isinstance(op, Copy) else moved
        moves = isinstance(op, View | Concat | Gather | Copy | Write) or op.label == "where"
        if not moves or numbers.keys().isdisjoint(moved) or op.output.row_size > MOST_GROWTH * state.row_size:
            continue
        if op.writes and op.output.storage is not state:
            continue
        inputs = [numbers_of(x) if x in moved else fixed_value(x) for x in op.inputs]
        if all(x is not None for x in inputs):
            numbers[op.output] = op.meaning({}, *(np.array(x) for x in inputs))
    return numbers, entering


def _window(codes: Array, width: int) -> Window | None:
    if not len(codes) or len(codes) % width or codes.min() < 0:
        return None
    slots, places = np.divmod(codes, width)
    firsts = np.flatnonzero(places == 0)
    inner = int(firsts[1]) if len(firsts) > 1 else width
    if width % inner:
        return None
    slots, places = (x.reshape(width // inner, -1, inner) for x in (slots, places))
    if (places != np.arange(width).reshape(-1, 1, inner)).any() or (slots != slots[:1, :, :1]).any():
        return None
    return Window(width // inner, tuple(slots[0, :, 0].tolist()), inner)


def _convolution(
    recurrence: Recurrence,
    builder: Builder,
    opaque: Container[Tensor],
    op: Op,
    x: Tensor,
    window: Window,
    operands: Mapping[str, Tensor | None],
) -> dict[Tensor, Tensor]:
    """If `op` leads to a sum of the window's slots with constant weights: that sum, as a depthwise convolution."""
    lags, sizes = window.slots, (window.outer, len(window.slots), window.inner)
    if len(set(np.diff(lags))) != 1 or lags[0] == lags[1]:
        return {}
    algebra = Algebra({x: atom(x, sizes)}, opaque)
    while True:
        try:
            form = algebra.linear[op.output] = algebra.follow(op)
        except Unfit:
            return {}
        if len(form.terms) != 1:
            return {}
        ((scale, factors),) = form.terms
        held = next((factor for factor in factors if factor.x is x), None)
        weights = tuple(factor for factor in factors if factor is not held)
        if held is None or any(factor.x.role != "constant" for factor in weights):
            return {}
        outer, taps, inner = runs(held.labels, sizes)
        if form.labels == outer + inner and set(labels_in(weights)) <= set(held.labels):
            break
        if len(users := recurrence.graph.users[op.output]) != 1:
            return {}
        op = users[0]
    weight = merged(builder, evaluated(builder, [Term(scale, weights)], taps + form.labels), 0, [taps, form.labels])
    if lags[0] < lags[1]:
        weight, lags = builder.slice(weight, 0, Range(len(lags) - 1, -1, len(lags))), lags[::-1]
    conv = CausalConv.of({**operands, "weight": weight}, (window.outer * window.inner,), "f32", lags)
    return {op.output: builder.reshape(builder.add(conv), op.output.shape)}
