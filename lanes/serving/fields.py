"""The fields of chat completions and completions. `dialects.py` has respelt those of other servers as these."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from lanec.base.errors import FieldError, UnknownField, suggest
from lanec.base.json_values import Json

from .errors import HttpError

MAX_CHOICES = 128  # `n`, times the number of prompts
MAX_TOP_LOGPROBS = 20
MAX_KEYS = 100  # that are read of one object; none has so many fields
MAX_STOPS, LONGEST_STOP, MAX_STOP_TOKENS = 16, 1024, 256
TOKEN_KEY = re.compile("[0-9]{1,10}")

Item = TypeVar("Item")
# Only the first fault is reported, and pydantic's records of a million others would take gigabytes.
Items = Annotated[list[Item], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0)]
Limit = Annotated[Count | None, BeforeValidator(lambda given: None if given in (-1, -2) else given)]  # as in llama.cpp
Top = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def as_prompts(value: Any) -> list[Any]:
    def is_one(prompt: Any) -> bool:
        return isinstance(prompt, str) or (isinstance(prompt, list) and all(type(token) is int for token in prompt))

    if is_one(value):
        return [value]
    if isinstance(value, list) and all(map(is_one, value)):
        return value
    raise ValueError("it must be a string, a list of token ids, or a list of either")


def as_biases(value: Any) -> Any:
    for key, bias in value.items() if isinstance(value, dict) else ():
        if not TOKEN_KEY.fullmatch(key) or type(bias) not in (int, float):
            raise ValueError(f"it must map token ids to numbers, and its entry {key[:100]!r} does not")
    return value


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def without_nulls(cls, given: Any) -> Any:
        """Of very many unknown keys, only the first are kept: they are enough for the error."""
        if not isinstance(given, dict):
            return given
        pairs = [(key, value) for key, value in given.items() if value is not None]
        if len(pairs) > MAX_KEYS:
            pairs = [*pairs[:MAX_KEYS], *(pair for pair in pairs[MAX_KEYS:] if pair[0] in cls.model_fields)]
        return dict(pairs)

    @classmethod
    def read(cls, body: Json) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as faults:
            fault = faults.errors(include_input=False, include_url=False)[0]
        name = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in fault["loc"])[1:]
        if not name:
            raise HttpError("a key of the body is not valid Unicode", "it holds a lone surrogate")
        if fault["type"] == "extra_forbidden":
            raise UnknownField(name, suggest(name, cls.model_fields, "leave it out"))
        cause = fault["msg"].removeprefix("Value error, ")
        raise FieldError.unusable(name, cause[:1].lower() + cause[1:])


class Record(Fields):
    """An object in which clients put fields of their own, which change no answer."""

    model_config = ConfigDict(extra="ignore")


class Called(Record):
    name: str
    arguments: str


class Call(Record):
    id: str
    type: Literal["function"] = "function"
    function: Called


class Message(Record):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None
    name: str | None = None
    tool_calls: Items[Call] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # the same, as other servers name it
    prefix: bool = Field(False, exclude=True)  # on the last message, it means `continue_final_message`
    audio: None = None
    function_call: None = None

    @model_validator(mode="after")
    def has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError("it has no `content`")
        return self


class NamedSchema(Fields):
    name: str = ""
    description: str = ""
    shape: Json = Field({"type": "object"}, alias="schema")
    strict: bool = True  # a schema is enforced either way


class ResponseFormat(Record):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def has_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type `json_schema` and the field `json_schema` go together")
        return self

    @property
    def shape(self) -> Json | None:
        return None if self.type == "text" else (self.json_schema or NamedSchema.read({})).shape


class StreamOptions(Record):
    include_usage: bool = False


class GenerationFields(Record):
    """The sampler checks the ranges of its own settings."""

    model: str | None = None
    max_tokens: Limit = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Annotated[Items[Stop], Field(max_length=MAX_STOPS), BeforeValidator(as_list)] = []
    seed: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Annotated[dict[str, float], BeforeValidator(as_biases)] = {}
    response_format: ResponseFormat = ResponseFormat()
    # Not OpenAI's, but named as other servers name them.
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: Count = 0
    stop_token_ids: Annotated[Items[Count], Field(max_length=MAX_STOP_TOKENS)] = []
    ignore_eos: bool = False
    grammar: str | None = None
    # Cached state is shared only among requests that agree in all three.
    cache_salt: Annotated[str, Field(min_length=1)] | None = None
    user: str = ""
    safety_identifier: str = ""


class CompletionFields(GenerationFields):
    prompt: Annotated[list[Any], BeforeValidator(as_prompts)]
    max_tokens: Limit = 16
    logprobs: Top | None = None
    echo: bool = False
    add_special_tokens: bool = True


class ChatFields(GenerationFields):
    messages: Annotated[Items[Message], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: Top = 0
    tools: Any = ()  # `Turn` checks these two
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    add_generation_prompt: bool = True  # false is the same as `continue_final_message`
    echo: Literal[False] = False
