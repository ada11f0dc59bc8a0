"""Log-probabilities of the model's own distribution, before any temperature, penalty or filter."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .sampling import largest, not_finite


class TokenLogprobs(NamedTuple):
    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # (token, logprob), the likeliest first


def log_total(logits: np.ndarray) -> float:
    """A logit less this is a log-probability."""
    peak = float(logits.max())
    with np.errstate(all="ignore"):
        weights = logits - peak
        return peak + math.log(float(np.exp(weights, out=weights).sum()))


def token_logprobs(logits: np.ndarray, token: int, top: int) -> TokenLogprobs:
    """The log-probability of `token`, and of the `top` likeliest tokens. `logits` is not changed."""
    if not math.isfinite(total := log_total(logits)):
        raise not_finite(int(logits.argmax()), float(logits.max()))
    likeliest = tuple((other, logit - total) for other, logit in top_logits(logits, top))
    return TokenLogprobs(int(token), float(logits[token]) - total, likeliest)


def top_logits(logits: np.ndarray, count: int) -> list[tuple[int, float]]:
    """The likeliest tokens with their logits: the largest first, and among equals the least id."""
    ids = largest(logits, min(count, len(logits))) if count else np.empty(0, np.int64)
    ids = ids[np.argsort(-logits[ids], kind="stable")[:count]]
    return list(zip(ids.tolist(), logits[ids].tolist(), strict=True))
