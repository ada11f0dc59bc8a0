"""A program's `unsplit_token`: one whose runs see each other, so that each run must reach `prefill` whole."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

Tokens = Sequence[int] | np.ndarray


def is_inside_run(tokens: Tokens, at: int, token: int | None) -> bool:
    """Whether a cut before `tokens[at]` would divide a run of that token."""
    return token is not None and 0 < at < len(tokens) and tokens[at - 1] == token == tokens[at]


def run_start(tokens: Tokens, at: int, token: int | None) -> int:
    """The last cut up to `at` that divides no run."""
    while is_inside_run(tokens, at, token):
        at -= 1
    return at


def run_end(tokens: Tokens, at: int, token: int | None) -> int:
    """The first cut from `at` on that divides no run."""
    while is_inside_run(tokens, at, token):
        at += 1
    return at
