"""Whisper's logits processors, with transformers' rules. `begin` is the number of `ids` that are the prompt's."""

from __future__ import annotations

import numpy as np

from .tokens import WhisperTokens


def repetition_penalty(penalty: float, ids: list[int], logits: np.ndarray) -> np.ndarray:
    """The sampler's own penalty would come after `timestamp_rules`, which compares logits."""
    seen = np.unique(ids)
    logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    return logits


def no_repeat_ngram(size: int, ids: list[int], logits: np.ndarray) -> np.ndarray:
    begun = ids[len(ids) - size + 1 :]
    logits[[ids[at] for at in range(size - 1, len(ids)) if ids[at - size + 1 : at] == begun]] = -np.inf
    return logits


def suppress_tokens(special: WhisperTokens, begin: int, ids: list[int], logits: np.ndarray) -> np.ndarray:
    logits[special.suppressed] = -np.inf
    if len(ids) == begin:
        logits[special.suppressed_first] = -np.inf
    return logits


def timestamp_rules(special: WhisperTokens, begin: int, ids: list[int], logits: np.ndarray) -> np.ndarray:
    """Timestamps stand on both sides of each segment, and never go back."""
    logits[special.no_timestamps] = -np.inf
    first, before = special.first_timestamp, ids[begin:]
    others, times = logits[:first], logits[first:]
    if not before:
        others[:] = times[special.max_initial_timestamp + 1 :] = -np.inf
        return logits
    latest = max(before) - first
    if before[-1] < first:  # within a segment, which must have a length
        times[: latest + 1] = -np.inf
    elif len(before) > 1 and before[-2] < first:  # after one, where the next may start at once
        others[: special.end] = times[:latest] = -np.inf
    else:
        times[:] = -np.inf
    if log_sum_exp(times) > others.max():
        others[:] = -np.inf
    return logits


class LogprobRecorder:
    """The last processor. Whisper's thresholds are on log-probabilities after the others, not on the model's own."""

    def __init__(self) -> None:
        self.logprobs: list[float] = []
        self._logits: np.ndarray | None = None

    def __call__(self, ids: list[int], logits: np.ndarray) -> np.ndarray:
        self.record(ids[-1])
        self._logits = logits
        return logits

    def record(self, token: int) -> None:
        """Notes the token that was chosen from the last logits."""
        if self._logits is not None:
            self.logprobs.append(float(self._logits[token]) - log_sum_exp(self._logits))


def log_sum_exp(logits: np.ndarray) -> float:
    largest = float(logits.max(initial=-np.inf))
    return largest + float(np.log(np.exp(logits - largest).sum())) if np.isfinite(largest) else largest
