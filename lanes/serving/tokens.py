"""/tokenize and /detokenize, as both llama.cpp's server and vLLM's take and answer them."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from lanec.base.errors import FieldError
from lanec.base.json_values import Json

from ..text.conversation import Messages, Tools
from ..text.limits import TooLong, within
from ..text.tokenizer import Tokenizer
from ..text.turn import Turn
from .content import plain_messages
from .dialects import respelt
from .errors import HttpError
from .fields import ChatFields, Items, Record

MOST_TOKENS = 1 << 18  # unless the context is longer; a client may count a text to learn that it does not fit


class ContentFields(Record):
    """llama.cpp's."""

    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class PromptFields(Record):
    """vLLM's, for a text."""

    prompt: str
    add_special_tokens: bool = True


class TokenFields(Record):
    tokens: Items[Annotated[int, Field(ge=0)]]


class ClosedTurn(Turn):
    """A conversation that no answer follows."""

    def _write(self, messages: Messages, tools: Tools, variables: Json) -> str:
        return self._render(messages, tools, variables, answer=False)


class Tokens:
    """Each method takes a body without its `model`, and gives the response's."""

    def __init__(self, tokenizer: Tokenizer, context: int) -> None:
        self._tokenizer, self._context, self._limit = tokenizer, context, max(context, MOST_TOKENS)

    def tokenize(self, body: Json) -> Json:
        readers = {"content": self._content, "prompt": self._prompt, "messages": self._messages}
        if len(sources := [name for name in readers if body.get(name) is not None]) != 1:
            raise HttpError("the body needs exactly one of `content`, `prompt` and `messages`")
        if not isinstance(with_strings := body.pop("return_token_strs", None), bool | None):
            raise FieldError.unusable("return_token_strs", "it must be true or false")
        try:
            ids = within(readers[sources[0]](body), self._limit)
        except TooLong:
            message = f"`{sources[0]}` has more than {self._limit:,} tokens"
            raise HttpError(message, "send it in parts", param=sources[0]) from None
        reply: Json = {"tokens": ids, "count": len(ids), "max_model_len": self._context}
        if body.get("with_pieces"):
            pieces = map(self._tokenizer.token_bytes, ids, [None, *ids])
            reply["tokens"] = [{"id": id, "piece": _text_or_bytes(x)} for id, x in zip(ids, pieces, strict=True)]
        if with_strings:
            reply["token_strs"] = list(map(self._tokenizer.piece, ids))
        return reply

    def detokenize(self, body: Json) -> Json:
        ids, size = TokenFields.read(body).tokens, self._tokenizer.size
        if len(ids) > self._limit:
            raise HttpError(f"`tokens` has more than {self._limit:,} ids", "send them in parts", param="tokens")
        if max(ids, default=0) >= size:
            raise HttpError("`tokens` holds an id that is no token's", f"ids run from 0 to {size - 1}", param="tokens")
        return dict.fromkeys(("content", "prompt"), self._tokenizer.decode(ids))

    def _content(self, body: Json) -> list[int]:
        fields, tokenizer = ContentFields.read(body), self._tokenizer
        if fields.parse_special:
            return self._encoded(fields.content, fields.add_special)
        as_message = [{"role": "user", "content": fields.content}]  # whose text stays text
        ids = tokenizer.written(lambda messages, _: messages[0]["content"], as_message, None, self._limit)
        return tokenizer.encode("") + ids + tokenizer.encode("", special=False, end=True) if fields.add_special else ids

    def _prompt(self, body: Json) -> list[int]:
        fields = PromptFields.read(body)
        return self._encoded(fields.prompt, fields.add_special_tokens)

    def _encoded(self, text: str, special: bool) -> list[int]:
        return self._tokenizer.encode(text, special, end=special, limit=self._limit)

    def _messages(self, body: Json) -> list[int]:
        if body.pop("add_special_tokens", None) not in (None, False):
            raise FieldError.unusable("add_special_tokens", "the chat template writes a conversation's special tokens")
        body = respelt(body)
        body["messages"], images = plain_messages(body["messages"])
        if images:
            raise FieldError.unusable("messages", "images have no ids", "/v1/messages/count_tokens counts their tokens")
        fields = ChatFields.read(body)
        if not self._tokenizer.has_template:
            raise HttpError("this model has no chat template", "give `prompt`", param="messages")
        messages = [message.model_dump() for message in fields.messages]
        options = fields.model_dump(include={"reasoning_effort", "chat_template_kwargs", "continue_final_message"})
        turn = Turn if fields.add_generation_prompt or fields.continue_final_message else ClosedTurn
        return turn(self._tokenizer, fields.tools, fields.tool_choice, **options).prompt(messages, self._limit)


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
