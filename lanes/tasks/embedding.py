"""Embeddings and reranking, through a program's `embed` and `score`, or through a pooled decoder."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lanec.base.checks import whole
from lanec.base.errors import Error

from ..engine.text_lane import TextLane
from ..model.pooled_decoder import FROM_STATES, HEADLESS, OPT_IN
from ..state.arguments import as_tokens
from .decoded_texts import pooled_results
from .encoder_texts import Pair, TextReader, pooling_of, too_long

AFTER_PROMPT = "embed_from"  # the step of a checkpoint that leaves its prompt out of the pooling
Text = str | Sequence[int]


class Ranked(NamedTuple):
    document: int  # its place in the list
    score: float


def tasks_of(lane: TextLane) -> dict[str, str]:
    """The steps that end `embed` and `score`, for those of the two that the lane can do."""
    if lane.backend.variables.get(OPT_IN) and "decode" in lane.steps:
        return {task: step for task, step in FROM_STATES.items() if step in lane.steps}
    steps = {task: task for task in FROM_STATES if task in lane.steps}
    leaves_prompt_out = AFTER_PROMPT in lane.steps and not pooling_of(lane).get("include_prompt", True)
    return steps | {"embed": AFTER_PROMPT} if "embed" in steps and leaves_prompt_out else steps


def run_task(lane: TextLane, task: str, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
    """The result for each of `embed_calls` or `pair_ids`."""
    if (step := tasks_of(lane)[task]) != FROM_STATES[task]:
        return lane.call(step, calls)
    mode = pooling_of(lane).get("mode")
    if task == "score":
        is_classifier = mode is None and lane.backend.variables[HEADLESS]
        calls = [(_unpadded(lane, tokens) if is_classifier else tokens,) for tokens, _ in calls]
    return list(pooled_results(lane, step, calls, only_last=mode in (None, "lasttoken")))


def _unpadded(lane: TextLane, tokens: Sequence[int]) -> Sequence[int]:
    """A decoder's classifier reads the last token that is not padding."""
    is_text = np.asarray(tokens) != lane.config.get("pad_token_id")
    return tokens[: 1 + int((is_text * np.arange(len(tokens))).argmax())]


def vector_width(lane: TextLane, dimensions: int | None = None) -> int:
    width, cut = result_width(lane, "embed"), pooling_of(lane).get("truncate_dim")
    if dimensions is not None:
        return whole("dimensions", dimensions, 1, width)
    return width if cut is None else min(width, whole("pooling.truncate_dim", cut, 1, 1 << 31))


def as_vectors(lane: TextLane, results: Sequence[np.ndarray], dimensions: int | None = None) -> np.ndarray:
    """The checkpoint's `truncate_dim` only cuts. With `dimensions`, a vector that had length 1 gets it back."""
    whole_vectors = np.array(results, np.float32).reshape(-1, result_width(lane, "embed"))
    vectors = np.ascontiguousarray(whole_vectors[:, : vector_width(lane, dimensions)])
    if dimensions and vectors.shape != whole_vectors.shape and pooling_of(lane).get("normalize"):
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return vectors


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
    """The arguments for `run_task`. Strings get the prompt and special tokens. Ids are never changed or cut."""
    vector_width(lane)
    given, reader = _listed("texts", texts), TextReader(lane, truncate, prompt_name, prompt)
    framed = reader.texts({number: text for number, text in enumerate(given) if isinstance(text, str)})
    ids = [framed[n].tokens if n in framed else as_tokens(text).tolist() for n, text in enumerate(given)]
    skipped = 0 if not framed or pooling_of(lane).get("include_prompt", True) else reader.prompt_tokens()
    for number, tokens in enumerate(ids):
        if not tokens:
            raise Error(f"text {number + 1} has no tokens", "leave it out")
        if len(tokens) > reader.limit:
            raise too_long(f"text {number + 1}", len(tokens), reader.limit, "pass fewer ids")
        if number in framed and len(tokens) <= skipped:
            raise Error(f"text {number + 1} has no tokens after the prompt's", "leave it out")
    if tasks_of(lane)["embed"] != "embed":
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
        hint = f'read them with `lane.call("{tasks_of(lane)["score"]}", …)`'
        raise Error(f"this model gives {labels} labels, not a relevance", hint)
    given = _listed("documents", documents)
    if not all(isinstance(text, str) for text in (query, *given)):
        raise Error("the query and the documents must be strings")
    return list(TextReader(lane, truncate, prompt_name, prompt).pairs(query, dict(enumerate(given))).values())


def result_width(lane: TextLane, task: str) -> int:
    if task not in (steps := tasks_of(lane)):
        hint = "use an encoder, such as a BERT checkpoint"
        if steps:
            hint = f"it is made for `{'rerank' if task == 'embed' else 'embed'}`"
        elif "decode" in lane.steps and "encode" not in lane.steps:
            setting = "`pooling.mode=lasttoken`" if task == "embed" else "`pooling.scores=true`"
            hint += f"; a decoder needs a config with {setting}, and a program of your own `{OPT_IN} = true`"
        raise Error(f"this model's program has no step `{task}`", hint)
    signature = lane.signature(step := steps[task])
    shapes = [port.shape for port in signature.results]
    if len(shapes) - len(signature.captured) != 1 or len(shapes[0]) != 1 or not isinstance(shapes[0][0], int):
        raise Error(f"`{step}` must return one vector", "run other steps with `call`")
    return shapes[0][0]


def _listed(name: str, texts: object) -> list[Any]:
    if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
        raise Error(f"`{name}` cannot be {type(texts).__name__}", "give a list of strings")
    return list(texts)
