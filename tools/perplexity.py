"""Perplexity by the method of llama-perplexity, and KL divergence from a reference lane."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from lanec.base.checks import whole
from lanec.base.errors import Error, Notice
from lanec.base.progress import progress
from lanec.lanes.engine.prompts import reads_source
from lanec.lanes.lane import Lane
from lanec.lanes.model.options import MAX_CONTEXT
from lanec.lanes.text.tokenizer import Tokenizer

LOGITS_AT_ONCE = 1 << 22
SPARE_TOKENS = 256  # past the last window, so that a cut in the text cannot change the tokens within it


def perplexity(
    lane: Lane, text: str, window: int = 512, windows: int | None = None, reference: Lane | None = None
) -> dict[str, Any]:
    """The text is cut into disjoint windows, each run from an empty sequence. The second half of each is scored."""
    whole("window", window, 3, MAX_CONTEXT)
    if reads_source(lane):
        raise Error("this model writes from a source, so a text alone has no perplexity", "use a language model")
    lanes = [lane] if reference is None else [lane, reference]
    if len({_vocabulary(each) for each in lanes}) > 1:
        message = f"the weights give {_vocabulary(lane):,} logits, and the reference {_vocabulary(lanes[1]):,}"
        raise Error(message, "the reference must be the same model, unquantised")
    if window > (context := min(each.context for each in lanes)):
        raise Error(f"a window of {window:,} does not fit the context of {context:,}", "lower `window`")
    parts = _windows(lane.tokenizer, text, window, windows)
    if parts.max() >= _vocabulary(lane):
        message = f"the text has the token {parts.max()}, but there are only {_vocabulary(lane):,} logits"
        raise Error(message, "use the tokenizer that belongs to these weights")
    scores = defaultdict(list)
    with progress("Scoring", len(parts)) as advance, np.errstate(all="ignore"):
        for tokens in parts:
            rows = zip(tokens[window // 2 + 1 :], *(_log_probabilities(each, tokens) for each in lanes), strict=True)
            for token, ours, *others in rows:
                scores["loss"].append(-ours[token])
                for exact in others:
                    scores["reference_loss"].append(-exact[token])
                    scores["kl"].append(np.sum(np.exp(exact) * (exact - ours), where=exact != -np.inf))
                    scores["agrees"].append(ours.argmax() == exact.argmax())
            advance(1)
        return {**_statistics(scores), "windows": len(parts), "window": window}


def _statistics(scores: dict[str, list[float]]) -> dict[str, Any]:
    losses = np.array(scores["loss"])
    value = float(np.exp(losses.mean()))
    error = value * float(losses.std() / np.sqrt(len(losses) - 1))
    result = {"perplexity": value, "error": error, "tokens": len(losses)}
    if "kl" in scores:
        result["reference_perplexity"] = float(np.exp(np.mean(scores["reference_loss"])))
        result["kl"], result["kl_p99"] = float(np.mean(scores["kl"])), float(np.percentile(scores["kl"], 99))
        result["top1_agreement"] = float(np.mean(scores["agrees"]))
    return result


def _vocabulary(lane: Lane) -> int:
    shapes = [port.shape for port in lane.signature("decode").results]
    if len(shapes) != 1 or len(shapes[0]) != 1 or not isinstance(shapes[0][0], int):
        raise Error("`decode` must return one vector of logits to score text", "use a language model's program")
    return lane.vocab_size  # which refuses hidden states


def _windows(tokenizer: Tokenizer, text: str, window: int, most: int | None) -> np.ndarray:
    """Tokenising takes far more memory than the text does, so only as much is tokenised as the windows need."""
    length = len(text) if most is None else 4 * (whole("windows", most, 1, MAX_CONTEXT) * window + SPARE_TOKENS)
    ids = tokenizer.encode(text[:length])
    while most and length < len(text) and len(ids) < most * window + SPARE_TOKENS:
        length *= 2
        ids = tokenizer.encode(text[:length])
    count = min(len(ids) // window, most or len(ids))
    if not count:
        message = f"the text has {len(ids):,} tokens, too few for a window of {window:,}"
        raise Error(message, "give a longer text, or lower `window`")
    if most and count < most:
        warnings.warn(f"the text fills only {count:,} of the {most:,} windows", Notice, stacklevel=3)
    parts = np.array(ids[: count * window]).reshape(count, window)
    if start := tokenizer.encode(""):  # a model that wants a start token gets it in place of each window's first
        parts[:, 0] = start[0]
    return parts


def _log_probabilities(lane: Lane, tokens: np.ndarray) -> Iterator[np.ndarray]:
    """The log-probabilities after each token of the second half but the last."""
    half, step = len(tokens) // 2, max(1, LOGITS_AT_ONCE // _vocabulary(lane))
    with lane.sequence() as sequence:
        sequence.prefill(tokens[:half])
        for start in range(half, len(tokens) - 1, step):
            for row in sequence.prefill(tokens[:-1][start : start + step], all_logits=True):
                shifted = row.astype(np.float64) - row.max()
                yield shifted - np.log(np.exp(shifted).sum())
