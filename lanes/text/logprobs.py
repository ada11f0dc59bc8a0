"""Log-probabilities of the model's own distribution, before any temperature, penalty or filter."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .sampling import largest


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
    total = log_total(logits)
    ids = largest(logits, min(top, len(logits))) if top else np.empty(0, np.int64)
    ids = ids[np.argsort(-logits[ids], kind="stable")[:top]]
    likeliest = tuple((int(other), float(logits[other]) - total) for other in ids)
    return TokenLogprobs(int(token), float(logits[token]) - total, likeliest)
