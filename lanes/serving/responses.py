"""Writes the engine's updates as OpenAI's choices, whole or in chunks."""

from __future__ import annotations

import secrets
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from lanec.base.json_values import Json

from ..engine.request import Request, Update
from ..text.logprobs import TokenLogprobs
from ..text.reader import Part
from ..text.reasoning.reader import Reasoning
from ..text.stream import TextStream
from ..text.tokenizer import Tokenizer
from .bodies import event
from .errors import HttpError
from .fields import ChatFields, CompletionFields
from .parsing import ParsedRequest

LEAST_LOGPROB = -9999.0  # JSON has no infinity
REASONS = {None: None, "stop": "stop", "length": "length", "context": "length"}


class Scored(NamedTuple):
    """A token, with the characters that it completes."""

    scores: TokenLogprobs | None
    token: int
    previous: int | None
    start: int
    stop: int


class Scores:
    """Keeps log-probabilities in step with the text, so that they give away nothing of a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], offset: int = 0) -> None:
        self._stream = TextStream(tokenizer, prompt)
        self._previous = prompt[-1] if prompt else None
        self._decoded = self._released = offset
        self._held: deque[Scored] = deque()

    def place(self, token: int, scores: TokenLogprobs | None) -> Scored:
        start, previous = self._decoded, self._previous
        self._decoded, self._previous = start + len(self._stream.push(token)), token
        return Scored(scores, token, previous, start, self._decoded)

    def release(self, update: Update) -> list[Scored]:
        self._held += [self.place(scores.token, scores) for scores in update.logprobs]
        self._released += len(update.text)
        if update.finish:
            return [one for one in self._held if one.start < self._released or self._decoded <= self._released]
        ready = []
        while self._held and self._held[0].start < self._released >= self._held[0].stop:
            ready.append(self._held.popleft())
        return ready


class Choice:
    """A subclass writes an update as a stream's `chunks`, or as the `whole` choice."""

    def __init__(self, parsed: ParsedRequest, index: int, tokenizer: Tokenizer) -> None:
        self._parsed, self._index, self._tokenizer = parsed, index, tokenizer
        self._scores = None if parsed.options["logprobs"] is None else Scores(tokenizer, parsed.prompt(index))
        self._begun = False

    def first_chunks(self) -> list[Json]:
        return []

    def _choice(self, reason: str | None = None, logprobs: Json | None = None, **content: object) -> Json:
        return {"index": self._index, **content, "logprobs": logprobs, "finish_reason": reason}


class ChatChoice(Choice):
    def __init__(self, parsed: ParsedRequest, index: int, tokenizer: Tokenizer) -> None:
        super().__init__(parsed, index, tokenizer)
        self._reader = parsed.reader()

    def first_chunks(self) -> list[Json]:
        return [self._choice(delta={"role": "assistant", "content": ""})]

    def chunks(self, update: Update) -> list[Json]:
        deltas = list(map(delta_json, self._reader.read(update.text, last=update.finish is not None)))
        chunks, logprobs = list[Json](), self._logprobs(update)
        if logprobs and logprobs["content"]:
            chunks.append(self._choice(delta=deltas.pop(0) if deltas else {}, logprobs=logprobs))
        chunks += [self._choice(delta=delta) for delta in deltas]
        return [*chunks, self._choice(self._reason(update), delta={})] if update.finish else chunks

    def whole(self, update: Update) -> Json:
        self._reader.read(update.text, last=True)
        return self._choice(self._reason(update), self._logprobs(update), message=self._reader.message)

    def _reason(self, update: Update) -> str | None:
        called = update.finish == "stop" and self._reader.complete
        return "tool_calls" if called else REASONS[update.finish]

    def _logprobs(self, update: Update) -> Json | None:
        if self._scores is None:
            return None
        return {"content": [token_entry(self._tokenizer, scored) for scored in self._scores.release(update)]}


class TextChoice(Choice):
    def chunks(self, update: Update) -> list[Json]:
        choice = self.whole(update)
        return [choice] if choice["text"] or update.finish or (choice["logprobs"] or {}).get("tokens") else []

    def whole(self, update: Update) -> Json:
        text, scored = ("", []) if self._begun else self._echo(update.request)
        self._begun = True
        logprobs = self._logprobs(scored + self._scores.release(update)) if self._scores else None
        return self._choice(REASONS[update.finish], logprobs, text=text + update.text)

    def _echo(self, request: Request) -> tuple[str, list[Scored]]:
        fields, tokenizer, prompt = self._parsed.fields, self._tokenizer, self._parsed.prompt(self._index)
        if not (isinstance(fields, CompletionFields) and fields.echo):
            return "", []
        given = fields.prompt[self._index // fields.n]
        text = given if isinstance(given, str) else tokenizer.decode(prompt)
        if self._scores is None:
            return text, []
        self._scores, echoed = Scores(tokenizer, prompt, len(text)), Scores(tokenizer, ())
        # A start token that the tokenizer added has no place in the text.
        added = int(prompt[0] == tokenizer.start_token and not text.startswith(tokenizer.decode(prompt[:1])))
        placed = map(echoed.place, prompt[added:], request.prompt_logprobs[added:])
        return text, [*[Scored(None, prompt[0], None, 0, 0)] * added, *placed]

    def _logprobs(self, scored: list[Scored]) -> Json:
        tokens = [shown(self._tokenizer.token_bytes(one.token, one.previous)) for one in scored]
        return {
            "tokens": tokens,
            "token_logprobs": [one.scores and max(LEAST_LOGPROB, one.scores.logprob) for one in scored],
            "top_logprobs": [one.scores and self._top(one.scores, one.previous) for one in scored],
            "text_offset": [one.start for one in scored],
        }

    def _top(self, scores: TokenLogprobs, previous: int | None) -> dict[str, float]:
        """The token that was taken is always among them."""
        top: dict[str, float] = {}
        for token, logprob in (*scores.top, (scores.token, scores.logprob)):
            top.setdefault(shown(self._tokenizer.token_bytes(token, previous)), max(LEAST_LOGPROB, logprob))
        return top


def token_entry(tokenizer: Tokenizer, scored: Scored) -> Json:
    """A token's log-probability, and those of the likeliest in its place."""

    def entry(token: int, logprob: float) -> Json:
        data = tokenizer.token_bytes(token, scored.previous)
        return {"token": shown(data), "logprob": max(LEAST_LOGPROB, logprob), "bytes": list(data)}

    assert scored.scores is not None
    return entry(scored.token, scored.scores.logprob) | {"top_logprobs": [entry(*other) for other in scored.scores.top]}


def delta_json(delta: Part) -> Json:
    if isinstance(delta, str):
        return {"content": delta}
    if isinstance(delta, Reasoning):
        return {"reasoning_content": delta.text}
    call = delta.head.as_dict() if delta.head else {"function": {"arguments": delta.text}}
    return {"tool_calls": [{"index": delta.number, **call}]}


def shown(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChoicesWriter:
    keep_alive = b""  # some clients of these APIs take every line for a chunk

    def __init__(self, parsed: ParsedRequest, tokenizer: Tokenizer) -> None:
        chat = isinstance(parsed.fields, ChatFields)
        self._parsed, kind = parsed, ChatChoice if chat else TextChoice
        self._choices: list[ChatChoice | TextChoice] = [kind(parsed, index, tokenizer) for index in parsed.choices]
        self._unstarted = self._choices
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "chat.completion" + ".chunk" * parsed.fields.stream if chat else "text_completion",
            "created": int(time.time()),
            "model": parsed.model,
        }

    def whole(self, updates: Sequence[Update]) -> Json:
        choices = [choice.whole(update) for choice, update in zip(self._choices, updates, strict=True)]
        return self._head | {"choices": choices, "usage": self._usage([update.request for update in updates])}

    def events(self, index: int, update: Update) -> bytes:
        """The first call also gives every choice's first chunk, since OpenAI's client needs those in order."""
        unstarted, self._unstarted = self._unstarted, []
        choices = [chunk for choice in unstarted for chunk in choice.first_chunks()]
        choices += self._choices[index].chunks(update)
        usage = {"usage": None} if self._parsed.fields.stream_options.include_usage else {}
        return b"".join(event({**self._head, "choices": [choice], **usage}) for choice in choices)

    def last_events(self, requests: Sequence[Request]) -> bytes:
        asked = self._parsed.fields.stream_options.include_usage
        return event(self._head | {"choices": [], "usage": self._usage(requests)}) * asked + b"data: [DONE]\n\n"

    def failure(self, error: HttpError) -> bytes:
        return error.event("")

    def _usage(self, requests: Sequence[Request]) -> Json:
        firsts = requests[:: self._parsed.fields.n]  # a prompt counts once, however many choices it has
        prompt, completion = sum(one.prompt_tokens for one in firsts), sum(len(one.tokens) for one in requests)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(one.cached_tokens for one in firsts)},
        }
