"""The NumPy meaning of attention."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .graph import Array


def attend(
    q: Array,
    keys: Array,
    values: Array,
    pos: Array,
    length: Array,
    sink: Array,
    *captured: Array,
    causal: bool,
    scale: float,
    window: int | None,
    score: Callable[..., Array] | None,
) -> Array:
    """Each query attends to one unbroken run of keys. `score` maps arrays of pairs to their new scores."""
    rows, heads, features = q.shape
    key_heads = keys.shape[1]
    out = np.zeros((rows, heads, values.shape[2]))
    for row in range(rows):
        at = int(pos[row])
        first, end = 0, min(len(keys), int(length[row]))
        if causal:
            end = min(end, at + 1)
        if window is not None:
            first, end = max(0, at - window + 1), min(end, at + window)
        if first >= end or not heads:
            continue
        grouped = q[row].astype(np.float64).reshape(key_heads, heads // key_heads, features)
        scores = (grouped @ keys[first:end].transpose(1, 2, 0)).reshape(heads, end - first) * scale
        if score is not None:
            pairs = np.broadcast_arrays(
                scores.astype(np.float32),
                np.arange(heads, dtype=np.int32)[:, None],
                np.int32(at),
                np.arange(first, end, dtype=np.int32),
            )
            scores = score([x.ravel() for x in pairs], captured).reshape(scores.shape).astype(np.float64)
        top = np.maximum(scores.max(-1), sink)
        top = np.where(top == -np.inf, 0, top)
        weights = np.exp(scores - top[:, None])
        total = weights.sum(-1) + np.exp(sink - top)
        mixed = weights.reshape(key_heads, heads // key_heads, end - first) @ values[first:end].transpose(1, 0, 2)
        out[row] = mixed.reshape(out.shape[1:]) / np.where(total == 0, 1, total)[:, None]
    return out
