"""The ASGI application of an encoder: OpenAI's /v1/embeddings, and reranking as Cohere and Jina offer it."""

from __future__ import annotations

import asyncio
import base64
import uuid
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
from pydantic import BeforeValidator, Field
from starlette.requests import Request
from starlette.responses import Response

from lanec.base.errors import Error
from lanec.base.json_values import Json, parse_object

from ..lane import Lane
from ..tasks.embedding import as_vectors, embed_calls, pair_ids, ranked, result_width, tasks_of
from ..tasks.encoder_texts import LONGEST_TEXT, TextReader, frame_of
from .batching import Arguments, Batcher
from .bodies import json_response, read_body
from .dialects import GUARDED_FOR_TEXTS, UNSUPPORTED_FOR_TEXTS, refuse_unsupported
from .errors import HttpError
from .fields import Items, Record, as_prompts
from .metrics import Metrics
from .service import Service

MAX_TEXTS = 2048  # in one request
READERS = 2  # bodies that are parsed and tokenised at once: each can take 25 times its size
PATHS = {"embed": ["/v1/embeddings"], "score": ["/v1/rerank", "/v2/rerank", "/rerank"]}
Read = TypeVar("Read")


def as_document(value: Any) -> Any:
    return value.get("text") if isinstance(value, dict) else value


class TextFields(Record):
    model: str | None = None
    truncate: bool | None = None  # by default, as the server says
    truncate_prompt_tokens: int | None = None  # vLLM's
    prompt_name: str | None = None

    @classmethod
    def read(cls, body: Json) -> Self:
        refuse_unsupported(body, UNSUPPORTED_FOR_TEXTS, GUARDED_FOR_TEXTS)
        return super().read(body)


class EmbeddingFields(TextFields):
    input: Annotated[list[Any], Field(min_length=1, max_length=MAX_TEXTS), BeforeValidator(as_prompts)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class RerankFields(TextFields):
    query: str
    documents: Annotated[Items[Annotated[str, BeforeValidator(as_document)]], Field(max_length=MAX_TEXTS)]
    top_n: Annotated[int, Field(ge=0)] = 0  # 0 is all
    return_documents: bool = False
    max_tokens_per_doc: Annotated[int, Field(ge=1)] | None = None  # Cohere's, as is the next
    rank_fields: Items[Literal["text"]] | None = None


class EncoderApp(Service):
    """Serves embeddings or reranking, whichever the lane can do. `truncate` holds for requests that do not say."""

    def __init__(self, lane: Lane, truncate: bool = False, **settings: Any) -> None:
        super().__init__(lane, TextReader(lane).limit, Metrics(), **settings)
        self._frame = frame_of(lane)  # without a tokenizer, it is refused before it listens
        self._lane, self._truncate = lane, truncate
        self._readers = ThreadPoolExecutor(READERS, "lanec-read")
        self._batchers: dict[str, Batcher] = {}
        for task, answer in (("embed", self._embed), ("score", self._rerank)):
            if task in tasks_of(lane):
                self._batchers[task] = Batcher(lane, task)
                for path in PATHS[task]:
                    self.add_route(path, partial(self._handle, answer), ["POST"])

    def close(self) -> None:
        for batcher in self._batchers.values():
            batcher.close()

    async def _handle(self, answer: Callable[[bytes], Awaitable[Json]], request: Request) -> Response:
        body = await read_body(request)
        with self._place_in_queue():
            return await asyncio.to_thread(json_response, await answer(body))

    async def _read(self, reader: Callable[[bytes], Read], body: bytes) -> Read:
        def work() -> Read:
            try:
                return reader(body)
            except Error as error:  # its frames and its cause would keep the parsed body until the next collection
                error.__context__ = None
                raise error.with_traceback(None) from None

        return await asyncio.wrap_future(self._readers.submit(work))

    async def _embed(self, body: bytes) -> Json:
        format, dimensions, calls = await self._read(self._read_embed, body)
        vectors = as_vectors(self._lane, await self._run("embed", calls), dimensions).astype("<f4")
        data = [{"object": "embedding", "index": n, "embedding": _encoded(format, x)} for n, x in enumerate(vectors)]
        return {"object": "list", "data": data, "model": self.name, "usage": _usage(calls)}

    def _read_embed(self, body: bytes) -> tuple[str, int | None, list[Arguments]]:
        fields, width = EmbeddingFields.read(parse_object(body, "the body")), result_width(self._lane, "embed")
        if fields.dimensions is not None and not 1 <= fields.dimensions <= width:
            raise HttpError(
                f"`dimensions` must be from 1 to {width} for this model", "leave it out", param="dimensions"
            )
        self._check_frames(fields.input)
        calls = embed_calls(self._lane, fields.input, self._cuts(fields), fields.prompt_name)
        return fields.encoding_format, fields.dimensions, _compact(calls)

    def _cuts(self, fields: TextFields) -> bool:
        if (count := fields.truncate_prompt_tokens) is None:
            return self._truncate if fields.truncate is None else fields.truncate
        if count not in (-1, self._context):
            message = f"`truncate_prompt_tokens` must be -1, or this model's limit of {self._context}"
            raise HttpError(message, param="truncate_prompt_tokens")
        return True

    def _check_frames(self, inputs: list[Any]) -> None:
        """Ids without the model's special tokens around them are another tokenizer's, and would give noise."""
        before, after = self._frame
        for number, ids in enumerate(inputs):
            if not isinstance(ids, list) or not ids:
                continue
            if ids[: len(before)] != before or ids[max(len(before), len(ids) - len(after)) :] != after:
                frame = ", ".join(map(str, [*before, "…", *after]))
                message = f"the ids of input {number + 1} lack this model's special tokens, as in [{frame}]"
                hint = "send text: with LangChain's OpenAIEmbeddings, set `check_embedding_ctx_length=False`"
                raise HttpError(message, hint, param="input")

    async def _rerank(self, body: bytes) -> Json:
        fields, calls = await self._read(self._read_rerank, body)
        results = [
            {"index": index, "relevance_score": score}
            | ({"document": {"text": fields.documents[index]}} if fields.return_documents else {})
            for index, score in ranked(await self._run("score", calls))[: fields.top_n or None]
        ]
        return {
            "id": f"rerank-{uuid.uuid4().hex}",
            "object": "list",
            "results": results,
            "model": self.name,
            "usage": _usage(calls),
        }

    def _read_rerank(self, body: bytes) -> tuple[RerankFields, list[Arguments]]:
        fields = RerankFields.read(parse_object(body, "the body"))
        if (size := len(fields.query) * len(fields.documents)) > self._max_body:  # it is tokenised with each
            message = f"`query` comes to {size:,} characters over all documents, and the limit is {self._max_body:,}"
            raise HttpError(message, "shorten it, or raise `--max-body`", status=413, param="query")
        most, cuts = fields.max_tokens_per_doc, self._cuts(fields)
        documents = [self._start_of(text, most) for text in fields.documents] if most else fields.documents
        cuts |= bool(most) and fields.truncate is None  # whoever gives a limit expects long documents to be cut
        return fields, _compact(pair_ids(self._lane, fields.query, documents, cuts, fields.prompt_name))

    def _start_of(self, text: str, count: int) -> str:
        """The text of its first `count` tokens."""
        (framed,) = self._lane.tokenizer.frame([text[:LONGEST_TEXT]], limit=min(count, self._context), truncate="right")
        ids = [id for id, owner in zip(framed.ids, framed.sequence_ids, strict=True) if owner is not None]
        return text if len(ids) <= count else self._lane.tokenizer.decode(ids[:count])

    async def _run(self, task: str, calls: Sequence[Arguments]) -> list[Any]:
        results = await self._batchers[task].run(calls)
        if not np.isfinite(np.array(results)).all():  # JSON has no way to write them
            raise HttpError("the model gave numbers that are not finite", "check its weights", status=500)
        return results


def _compact(calls: Sequence[Arguments]) -> list[Arguments]:
    """Calls may wait long, and an id in a list takes ten times the memory."""
    return [tuple(np.array(argument, np.int32) for argument in call) for call in calls]


def _encoded(format: str, vector: np.ndarray) -> object:
    return vector.tolist() if format == "float" else base64.b64encode(vector.tobytes()).decode()


def _usage(calls: Sequence[Arguments]) -> Json:
    tokens = sum(len(call[0]) for call in calls)
    return {"prompt_tokens": tokens, "total_tokens": tokens}
