"""Embeddings and reranking, through a program's `embed(tokens[T])` and `score(tokens[T], types[T])`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lanec.ir.errors import Error

from ..arguments import as_tokens
from ..options import MAX_CONTEXT, whole

if TYPE_CHECKING:
    from tokenizers import Encoding

    from ..lane import Lane

LONGEST_TEXT = 1_000_000  # characters, so that a refusal never waits for the tokenizer
TEXTS_AT_ONCE = 1024  # the tokenizer's records are large
CUT_HINT = "split it, or let it be cut with `truncate`"
Text = str | Sequence[int]


class Ranked(NamedTuple):
    document: int  # its place in the list
    score: float


class Pair(NamedTuple):
    tokens: list[int]
    types: list[int]  # 0 in the first text, 1 in the second


def embed(lane: Lane, texts: Iterable[Text], truncate: bool) -> np.ndarray:
    vectors = lane.call("embed", [(ids,) for ids in text_ids(lane, texts, truncate)])
    return np.array(vectors, np.float32).reshape(-1, result_width(lane, "embed"))


def ranked(results: Sequence[np.ndarray]) -> list[Ranked]:
    """The results of `score`, the best first. With two labels, the score is the probability of the second."""
    if not results:
        return []
    scores = np.array(results, np.float64)
    if scores.shape[1] == 2:
        scores = np.exp(-np.logaddexp(0, scores[:, :1] - scores[:, 1:]))
    return sorted((Ranked(*entry) for entry in enumerate(scores[:, 0].tolist())), key=lambda one: -one.score)


def text_ids(lane: Lane, texts: Iterable[Text], truncate: bool) -> list[list[int]]:
    """Strings get the tokenizer's special tokens. Ids pass as they are, and are never cut."""
    result_width(lane, "embed")
    given, limit = _listed("texts", texts), most_tokens(lane)
    strings = {number: text for number, text in enumerate(given) if isinstance(text, str)}
    framed = _framed(lane, "text", strings, None, truncate)
    ids = [framed[n].tokens if n in framed else as_tokens(text).tolist() for n, text in enumerate(given)]
    for number, tokens in enumerate(ids):
        if len(tokens) > limit:
            raise _too_long(f"text {number + 1}", len(tokens), limit, "pass fewer ids")
    return ids


def pair_ids(lane: Lane, query: str, documents: Iterable[str], truncate: bool) -> list[Pair]:
    if (labels := result_width(lane, "score")) > 2:
        raise Error(f"this model gives {labels} labels, not a relevance", 'read them with `lane.call("score", …)`')
    given = _listed("documents", documents)
    if not all(isinstance(text, str) for text in (query, *given)):
        raise Error("the query and the documents must be strings")
    query = _prepared(lane, "the query", query, truncate)
    return list(_framed(lane, "document", dict(enumerate(given)), query, truncate).values())


def most_tokens(lane: Lane) -> int:
    """The length that the checkpoint was tuned for, if it names one, within the context."""
    limit = _pooling(lane).get("max_tokens")
    return lane.context if limit is None else min(lane.context, whole("pooling.max_tokens", limit, 1, MAX_CONTEXT))


def _pooling(lane: Lane) -> Mapping[str, Any]:
    pooling = lane.config.get("pooling")
    return pooling if isinstance(pooling, Mapping) else {}


def result_width(lane: Lane, step: str) -> int:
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


def _prepared(lane: Lane, name: str, text: str, truncate: bool) -> str:
    if len(text) > LONGEST_TEXT and not truncate:
        raise Error(f"{name} has {len(text):,} characters, and the limit is {LONGEST_TEXT:,}", CUT_HINT)
    text = text[:LONGEST_TEXT]
    return text.lower() if _pooling(lane).get("lower_case") else text


def _framed(lane: Lane, noun: str, texts: Mapping[int, str], query: str | None, truncate: bool) -> dict[int, Pair]:
    limit, numbers, framed = most_tokens(lane), list(texts), {}
    for start in range(0, len(numbers), TEXTS_AT_ONCE):
        some = numbers[start : start + TEXTS_AT_ONCE]
        prepared = [_prepared(lane, f"{noun} {number + 1}", texts[number], truncate) for number in some]
        for number, encoding in zip(some, lane.tokenizer.frame(prepared, query), strict=True):
            name = f"{noun} {number + 1}" + ", with the query," * (query is not None)
            if not len(encoding):
                raise Error(f"{name} has no tokens", "leave it out")
            if len(encoding) > limit and not truncate:
                raise _too_long(name, len(encoding), limit, CUT_HINT)
            framed[number] = _cut(encoding, limit) if len(encoding) > limit else Pair(encoding.ids, encoding.type_ids)
    return framed


def _too_long(name: str, tokens: int, limit: int, hint: str) -> Error:
    return Error(f"{name} has {tokens:,} tokens, but the model takes {limit:,}", hint)


def _cut(encoding: Encoding, limit: int) -> Pair:
    """Special tokens stay. Of two texts, the longer one loses its end first."""
    owners = encoding.sequence_ids
    places = [[index for index, owner in enumerate(owners) if owner == text] for text in (0, 1)]
    room = limit - owners.count(None)
    if room < 1:
        raise Error(f"a limit of {limit} tokens leaves no room for text", "raise `context` or `pooling.max_tokens`")
    shorter, longer = sorted(places, key=len)
    share = min(len(shorter), room // 2)
    kept = sorted([*(i for i, owner in enumerate(owners) if owner is None), *shorter[:share], *longer[: room - share]])
    ids, types = encoding.ids, encoding.type_ids
    return Pair([ids[index] for index in kept], [types[index] for index in kept])
