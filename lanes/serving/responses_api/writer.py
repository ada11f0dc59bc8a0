"""Writes a turn as OpenAI's response, whole or in events."""

from __future__ import annotations

import json
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lanec.base.errors import Error
from lanec.base.json_values import Json, parse_object

from ...engine.request import Request, Update
from ...text.tokenizer import Tokenizer
from ..blocks import Block, BlockWriter
from ..errors import RESPONSES, HttpError
from ..parsing import ParsedRequest
from ..responses import Scores, token_entry
from .tools import CUSTOM_KEY, Named

PARTS = {"reasoning": "reasoning_text", "text": "output_text"}
ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class ResponseWriter(BlockWriter):
    keep_alive = b": keep-alive\n\n"

    def __init__(self, parsed: ParsedRequest, tokenizer: Tokenizer, repeated: str, names: Mapping[str, Named]) -> None:
        super().__init__(parsed, tokenizer)
        self._repeated, self._names = repeated, names
        self._id, self._created = f"resp_{secrets.token_hex(12)}", int(time.time())
        self._output: list[Json] = []  # the items that have ended
        self._item_id, self._emitted = "", 0
        self._scores = None if parsed.options["logprobs"] is None else Scores(tokenizer, parsed.prompt(0))
        self._unread, self._read_up_to = "", 0  # with log-probabilities, text is read a token at a time
        self._unplaced: list[Json] = []  # of the tokens whose text the reader holds back
        self._logprobs: list[Json] = []  # of the open item

    def failure(self, error: HttpError) -> bytes:
        """OpenAI's client raises at the first of these events, and others wait for the second."""
        self._emit("error", **error.body_for(RESPONSES, streamed=True))
        fault = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": error.text}
        self._emit("response.failed", response=self._snapshot("failed") | {"error": fault})
        return self._flush()

    def _read(self, update: Update) -> None:
        if self._scores is None:
            return super()._read(update)
        self._unread += update.text
        start = 0
        for scored in self._scores.release(update):
            end = start + scored.stop - self._read_up_to
            self._unplaced.append(token_entry(self._tokenizer, scored))
            super()._read(update._replace(text=self._unread[start:end], finish=None))
            start, self._read_up_to = end, scored.stop
        self._unread = self._unread[start:]
        return super()._read(update._replace(text=self._unread)) if update.finish else None

    def _begin(self, _: Request) -> None:
        for name in ("response.created", "response.in_progress"):
            self._emit(name, response=self._snapshot("in_progress"))

    def _open(self, block: Block) -> None:
        self._item_id, self._logprobs = f"{ID_PREFIXES[block.kind]}_{secrets.token_hex(12)}", []
        self._emit("response.output_item.added", output_index=len(self._output), item=self._item(block, "in_progress"))
        if not block.call:
            self._change("content_part.added", content_index=0, part=self._part(block))

    def _grow(self, block: Block, text: str) -> None:
        scored = self._scored(text)
        if block.kind == "text":
            self._logprobs += scored
            self._change("output_text.delta", content_index=0, delta=text, logprobs=scored)
        elif not block.call:
            self._change("reasoning_text.delta", content_index=0, delta=text)
        elif not self._names[block.call.name].custom:
            self._change("function_call_arguments.delta", delta=text)

    def _close(self, block: Block, cut_short: bool) -> None:
        item = self._item(block, "incomplete" if cut_short else "completed")
        if not block.call:
            scored = {"logprobs": self._logprobs} if block.kind == "text" else {}
            self._change(f"{PARTS[block.kind]}.done", content_index=0, text=block.text, **scored)
            self._change("content_part.done", content_index=0, part=self._part(block))
        elif "input" in item:
            self._change("custom_tool_call_input.delta", delta=item["input"])
            self._change("custom_tool_call_input.done", input=item["input"])
        else:
            self._change("function_call_arguments.done", name=item["name"], arguments=block.text)
        self._emit("response.output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _end(self, request: Request) -> None:
        response = self._response(request)
        self._emit(f"response.{response['status']}", response=response)

    def _response(self, request: Request) -> Json:
        usage = {
            "input_tokens": request.prompt_tokens,
            "input_tokens_details": {"cached_tokens": request.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(request.tokens),
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens(request)},
            "total_tokens": request.prompt_tokens + len(request.tokens),
        }
        if request.finish == "stop":
            return self._snapshot("completed") | {"usage": usage, "completed_at": int(time.time())}
        return self._snapshot("incomplete") | {"usage": usage, "incomplete_details": {"reason": "max_output_tokens"}}

    def _snapshot(self, status: str) -> Json:
        head = {"id": self._id, "object": "response", "created_at": self._created, "model": self._parsed.model}
        sampling = {name: self._parsed.options[name] for name in ("temperature", "top_p")}
        state = {"status": status, "output": list(self._output), "error": None, "incomplete_details": None}
        return head | json.loads(self._repeated) | sampling | state | {"store": False, "usage": None}

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._item_id, "status": status}
        if block.call:
            name, namespace, custom = self._names[block.call.name]
            item |= {"call_id": block.call.id, "name": name} | ({"namespace": namespace} if namespace else {})
            if custom:
                return item | {"type": "custom_tool_call", "input": _custom_input(block.text)}
            return item | {"type": "function_call", "arguments": block.text}
        content = [] if status == "in_progress" else [self._part(block)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _part(self, block: Block) -> Json:
        part = {"type": PARTS[block.kind], "text": block.text}
        return part | {"annotations": [], "logprobs": list(self._logprobs)} if block.kind == "text" else part

    def _scored(self, text: str) -> list[Json]:
        """The log-probabilities of the latest tokens, which make this text. Those before them made markers."""
        scored, size = [], len(text.encode())
        while self._unplaced and size > 0:
            scored.append(self._unplaced.pop())
            size -= len(scored[-1]["bytes"])
        self._unplaced = []
        return scored[::-1]

    def _change(self, name: str, /, **fields: Any) -> None:
        self._emit(f"response.{name}", item_id=self._item_id, output_index=len(self._output), **fields)

    def _emit(self, kind: str, /, **fields: Any) -> None:
        self._events.append({**fields, "type": kind, "sequence_number": self._emitted})
        self._emitted += 1


def _custom_input(arguments: str) -> str:
    with suppress(Error):
        if isinstance(text := parse_object(arguments, "the arguments").get(CUSTOM_KEY), str):
            return text
    return arguments
