"""Embeddings and reranking, through a program's `embed(tokens[T])` and `score(tokens[T], types[T])`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lanec.base.checks import whole
from lanec.base.errors import Error

from ..engine.text_lane import TextLane
from ..state.arguments import as_tokens
from .encoder_texts import Pair, TextReader, pooling_of, too_long

AFTER_PROMPT = "embed_from"  # the step of a checkpoint that leaves its prompt out of the pooling
Text = str | Sequence[int]


class Ranked(NamedTuple):
    document: int  # its place in the list
    score: float


def embed(
    lane: TextLane, texts: Iterable[Text], truncate: bool, prompt_name: str | None = None, prompt: str | None = None
) -> np.ndarray:
    calls = embed_calls(lane, texts, truncate, prompt_name, prompt)
    return as_vectors(lane, lane.call(embed_step(lane), calls))


def embed_step(lane: TextLane) -> str:
    return "embed" if pooling_of(lane).get("include_prompt", True) or AFTER_PROMPT not in lane.steps else AFTER_PROMPT


def vector_width(lane: TextLane) -> int:
    width, cut = result_width(lane, "embed"), pooling_of(lane).get("truncate_dim")
    return width if cut is None else min(width, whole("pooling.truncate_dim", cut, 1, 1 << 31))


def as_vectors(lane: TextLane, results: Sequence[np.ndarray]) -> np.ndarray:
    """A vector is cut last of all, so one that was normalised ends up shorter than 1."""
    vectors = np.array(results, np.float32).reshape(-1, result_width(lane, "embed"))
    return np.ascontiguousarray(vectors[:, : vector_width(lane)])


def ranked(results: Sequence[np.ndarray]) -> list[Ranked]:
    """The results of `score`, the best first. With two labels, the score is the probability of the second."""
    if not results:
        return []
    scores = np.array(results, np.float64)
    if scores.shape[1] == 2:
        scores = np.exp(-np.logaddexp(0, scores[:, :1] - scores[:, 1:]))
    return sorted((Ranked(*entry) for entry in enumerate(scores[:, 0].tolist())), key=lambda one: -one.score)


def embed_calls(
    lane: TextLane, texts: Iterable[Text], truncate: bool, prompt_name: str | None = None, prompt: str | None = None
) -> list[tuple[Any, ...]]:
    """The arguments of `embed_step`. Strings get the prompt and special tokens. Ids are never changed or cut."""
    vector_width(lane)
    given, reader = _listed("texts", texts), TextReader(lane, truncate, prompt_name, prompt)
    framed = reader.texts({number: text for number, text in enumerate(given) if isinstance(text, str)})
    ids = [framed[n].tokens if n in framed else as_tokens(text).tolist() for n, text in enumerate(given)]
    skipped = 0 if not framed or pooling_of(lane).get("include_prompt", True) else reader.prompt_tokens()
    for number, tokens in enumerate(ids):
        if len(tokens) > reader.limit:
            raise too_long(f"text {number + 1}", len(tokens), reader.limit, "pass fewer ids")
        if number in framed and len(tokens) <= skipped:
            raise Error(f"text {number + 1} has no tokens after the prompt's", "leave it out")
    if embed_step(lane) == AFTER_PROMPT:
        return [(tokens, skipped * (number in framed)) for number, tokens in enumerate(ids)]
    if skipped:
        hint = f"give the program a step `{AFTER_PROMPT}(tokens[T], start)`"
        raise Error("this checkpoint's `include_prompt` is false, but `embed` pools all tokens", hint)
    return [(tokens,) for tokens in ids]


def pair_ids(
    lane: TextLane,
    query: str,
    documents: Iterable[str],
    truncate: bool,
    prompt_name: str | None = None,
    prompt: str | None = None,
) -> list[Pair]:
    """The prompt goes before the query."""
    if (labels := result_width(lane, "score")) > 2:
        raise Error(f"this model gives {labels} labels, not a relevance", 'read them with `lane.call("score", …)`')
    given = _listed("documents", documents)
    if not all(isinstance(text, str) for text in (query, *given)):
        raise Error("the query and the documents must be strings")
    return list(TextReader(lane, truncate, prompt_name, prompt).pairs(query, dict(enumerate(given))).values())


def result_width(lane: TextLane, step: str) -> int:
    if step not in lane.steps:
        other, use = ("score", "`rerank`") if step == "embed" else ("embed", "`embed`")
        hint = f"it is made for {use}" if other in lane.steps else "use an encoder, such as a BERT checkpoint"
        raise Error(f"this model's program has no step `{step}`", hint)
    signature = lane.signature(step)
    shapes = [port.shape for port in signature.results]
    if len(shapes) - len(signature.captured) != 1 or len(shapes[0]) != 1 or not isinstance(shapes[0][0], int):
        raise Error(f"`{step}` must return one vector", "run other steps with `call`")
    return shapes[0][0]


def _listed(name: str, texts: object) -> list[Any]:
    if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
        raise Error(f"`{name}` cannot be {type(texts).__name__}", "give a list of strings")
    return list(texts)
