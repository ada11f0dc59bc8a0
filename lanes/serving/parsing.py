"""Parses a request's body into what the engine takes. It tokenises and compiles grammars, so it runs in a thread."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lanec.base.errors import Error
from lanec.base.json_values import Json

from ..engine.text_lane import Calls, TextLane
from ..text.constraints import Constraint, NotQuick, constraint_for
from ..text.limits import TooLong, within
from ..text.reader import TurnReader
from ..text.turn import Turn
from .content import plain_messages
from .dialects import respelt
from .errors import HttpError, as_http_error, known_model
from .fields import MAX_CHOICES, ChatFields, CompletionFields, GenerationFields

SAMPLING = {"temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"}
# Each choice has a copy of these, so a small body could otherwise take gigabytes.
MOST_BIASES = 1 << 18
MOST_ECHOED = 1 << 20  # tokens of prompts, and their top log-probabilities
LEAST_COUNTED = 1 << 18  # tokens of a prompt that is only counted, whatever the context
IMAGE_SECONDS = 0.1  # to read and resize one, roughly
# No response reads these fields, and parsed JSON takes up to 25 times its bytes.
NOT_KEPT: tuple[str, ...] = ("messages", "tools", "tool_choice", "response_format", "grammar", "logit_bias")
NOT_KEPT += ("chat_template_kwargs",)


@dataclass
class ParsedRequest:
    """What every API that generates text is translated to. Each prompt has `fields.n` choices."""

    fields: GenerationFields
    model: str
    prompts: list[list[int]]
    options: dict[str, Any]  # of `Engine.submit`, the same for every choice
    constraint: Constraint | None
    reader: Callable[[], TurnReader]  # splits one choice into reasoning, text and calls

    @property
    def choices(self) -> range:
        return range(len(self.prompts) * self.fields.n)

    def prompt(self, choice: int) -> list[int]:
        return self.prompts[choice // self.fields.n]

    def options_of(self, choice: int) -> dict[str, Any]:
        seed = None if self.fields.seed is None else (self.fields.seed + choice % self.fields.n) % 2**64
        return self.options | {"seed": seed, "constraint": self.constraint and self.constraint.copy()}


class RequestParser:
    def __init__(self, lane: TextLane, name: str, adapters: Mapping[str, Any], max_queue: int) -> None:
        if name in adapters:
            raise Error(f"the model and an adapter are both named `{name}`", "rename one of them")
        self.models = {name: None, **adapters}
        self._name = name
        self._lane, self._tokenizer = lane, lane.tokenizer
        self._recommended = lane.recommended_sampling
        self._max_choices = min(MAX_CHOICES, max_queue)

    def chat(self, body: Json, quick: bool) -> ParsedRequest:
        """With `quick`, images and a grammar that may take long to compile raise `NotQuick`."""
        fields, turn, prompt, calls = self._chat_prompt(body, self._lane.context, quick)
        options: dict[str, Any] = {"calls": calls, "new_turn": fields.messages[-1].role == "user"}
        options |= {"max_tokens": fields.max_tokens, "logprobs": fields.top_logprobs if fields.logprobs else None}
        return self._request(fields, [prompt], options, turn, quick)

    def count(self, body: Json, quick: bool) -> int:
        """The tokens of a chat's prompt. Clients ask in order to learn that it is too long, so it may be."""
        fields, _, prompt, _ = self._chat_prompt(body, max(2 * self._lane.context, LEAST_COUNTED), quick)
        self._model(fields)
        return len(prompt)

    def _chat_prompt(self, body: Json, limit: int, quick: bool) -> tuple[ChatFields, Turn, list[int], Calls]:
        body, images = respelt(body), list[bytes]()
        if isinstance(messages := body.get("messages"), list):
            if len(messages) > self._lane.context:
                raise _too_long(TooLong(self._lane.context), "messages")
            body["messages"], images = plain_messages(messages)
        if images and quick:
            raise NotQuick(IMAGE_SECONDS * len(images))
        fields = ChatFields.read(body)
        if not self._tokenizer.has_template:
            raise HttpError("this model has no chat template", "use /v1/completions", param="messages")
        if fields.top_logprobs and not fields.logprobs:
            raise HttpError("`top_logprobs` needs `logprobs` to be true", param="top_logprobs")
        turn = self._turn(fields)
        try:
            prompt = turn.prompt([message.model_dump() for message in fields.messages], limit)
        except TooLong as fault:
            raise _too_long(fault, "messages") from None
        except Error as error:  # its hint is for a caller in Python
            raise HttpError(error.diagnostic.message, param=getattr(error, "field", "messages")) from None
        try:
            return fields, turn, *(self._lane.encode_with_images(prompt, True, images, ()) if images else (prompt, ()))
        except TooLong as fault:
            raise _too_long(fault, "messages") from None
        except Error as error:
            raise as_http_error(error, param="messages") from None

    def _turn(self, fields: ChatFields) -> Turn:
        continues = fields.continue_final_message or fields.messages[-1].prefix or not fields.add_generation_prompt
        turn = Turn(
            self._tokenizer,
            fields.tools,
            fields.tool_choice,
            parallel_tool_calls=fields.parallel_tool_calls,
            json_schema=fields.response_format.shape,
            reasoning_effort=fields.reasoning_effort,
            chat_template_kwargs=fields.chat_template_kwargs,
            continue_final_message=continues,
            guided=fields.grammar is not None,
        )
        if turn.callable and fields.grammar is not None:
            raise HttpError("`grammar` and `tools` cannot both be followed", "give one", param="grammar")
        return turn

    def completion(self, body: Json, quick: bool) -> ParsedRequest:
        fields = CompletionFields.read(respelt(body))
        if len(fields.prompt) > self._max_choices:
            message = f"`prompt` has {len(fields.prompt)} prompts, over the limit of {self._max_choices}"
            raise HttpError(message, param="prompt")
        prompts = [self._prompt_ids(prompt, fields.add_special_tokens) for prompt in fields.prompt]
        if fields.echo and (count := fields.n * sum(map(len, prompts)) * (1 + (fields.logprobs or 0))) > MOST_ECHOED:
            message = f"`echo` asks for {count:,} tokens and top log-probabilities, over the limit of {MOST_ECHOED:,}"
            raise HttpError(message, "send fewer prompts at once, or lower `n` or `logprobs`", param="echo")
        echoed = fields.logprobs if fields.echo else None
        options = {"max_tokens": fields.max_tokens, "logprobs": fields.logprobs, "prompt_logprobs": echoed}
        no_tools = Turn(self._tokenizer, None, json_schema=fields.response_format.shape)
        return self._request(fields, prompts, options, no_tools, quick)

    def _prompt_ids(self, prompt: str | list[int], special: bool) -> list[int]:
        limit = self._lane.context
        try:
            if isinstance(prompt, str) and not special:
                return self._tokenizer.encode(prompt, special=False, limit=limit)
            if isinstance(prompt, str):
                return self._lane.encode(prompt, raw=True, limit=limit)
            return within(prompt, limit)
        except TooLong as fault:
            raise _too_long(fault, "prompt") from None

    def _request(
        self, fields: GenerationFields, prompts: list[list[int]], options: dict[str, Any], tools: Turn, quick: bool
    ) -> ParsedRequest:
        if (count := fields.n * len(prompts)) > self._max_choices:
            raise HttpError(f"`n` asks for {count} choices, over the limit of {self._max_choices}", param="n")
        if (biases := count * len(fields.logit_bias)) > MOST_BIASES:
            message = f"`logit_bias` has {biases:,} entries over all choices, and the limit is {MOST_BIASES:,}"
            raise HttpError(message, "give fewer, or lower `n`", param="logit_bias")
        for prompt in prompts:
            self._check_prompt(prompt, "messages" if isinstance(fields, ChatFields) else "prompt")
        model = self._model(fields)
        given = fields.model_dump(include=SAMPLING, exclude_unset=True)
        options |= fields.model_dump(include=SAMPLING) | self._recommended | given
        options |= {
            "logit_bias": {int(token): bias for token, bias in fields.logit_bias.items()},
            "stop": fields.stop,
            "stop_tokens": fields.stop_token_ids,
            "min_tokens": fields.min_tokens,
            "ignore_end": fields.ignore_eos,
            "adapter": self.models[model],
            "cache_salt": _salt(fields),
        }
        if fields.response_format.shape is not None and fields.grammar is not None:
            raise HttpError("`grammar` and `response_format` cannot both be followed", "give one", param="grammar")
        constraint = self._constraint(fields.grammar, tools, count, quick)
        kept = fields.model_copy(update=dict.fromkeys(NOT_KEPT))
        return ParsedRequest(kept, model, prompts, options, constraint, tools.reader)

    def _model(self, fields: GenerationFields) -> str:
        """With one model there is no choice to make, so any name will do."""
        return known_model(fields.model, self.models) if fields.model and len(self.models) > 1 else self._name

    def _check_prompt(self, prompt: list[int], source: str) -> None:
        size = self._tokenizer.size
        if not prompt:
            raise HttpError("the prompt is empty", "give at least one token to continue from", param=source)
        if min(prompt) < 0 or max(prompt) >= size:
            raise HttpError("the prompt holds an id that is no token's", f"ids run from 0 to {size - 1}", param=source)

    def _constraint(self, grammar: str | None, tools: Turn, copies: int, quick: bool) -> Constraint | None:
        if grammar is not None:
            return constraint_for(self._tokenizer, self._tokenizer.size, grammar=grammar, copies=copies, quick=quick)
        try:
            return tools.constraint(self._tokenizer.size, copies=copies, quick=quick)
        except Error as error:
            message = re.sub("^`json_schema`", "`response_format`", error.diagnostic.message)
            raise Error(message, error.diagnostic.hint) from None


def _too_long(fault: TooLong, source: str) -> HttpError:
    message = f"the prompt has {fault.amount} tokens, but the context holds {fault.limit}"
    return HttpError(message, "shorten it, or raise `--context`", param=source, code="context_length_exceeded")


def _salt(fields: GenerationFields) -> str | None:
    owner = [fields.cache_salt, fields.user, fields.safety_identifier]
    return hashlib.sha256(json.dumps(owner).encode()).hexdigest() if any(owner) else None
