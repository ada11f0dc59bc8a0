"""Writes a turn as Anthropic's message, whole or in events."""

from __future__ import annotations

import json
import secrets

from lanec.base.errors import Error
from lanec.base.json_values import Json, parse_object

from ...engine.request import Request
from ...text.tokenizer import Tokenizer
from ..blocks import Block, BlockWriter
from ..bodies import event
from ..errors import MESSAGES, HttpError
from ..parsing import ParsedRequest

REASONS = {"stop": "end_turn", "length": "max_tokens", "context": "model_context_window_exceeded"}
KEYS = {"reasoning": "thinking", "text": "text"}  # a block's type, which is also the key of its text
SIGNATURE = "unsigned"  # nothing checks it, but clients send back only the thoughts that have one


class MessageWriter(BlockWriter):
    keep_alive = event({"type": "ping"}, "ping")

    def __init__(self, parsed: ParsedRequest, tokenizer: Tokenizer) -> None:
        super().__init__(parsed, tokenizer)
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant"}
        self._head["model"] = parsed.model
        self._content: list[Json] = []  # the blocks that have ended

    def failure(self, error: HttpError) -> bytes:
        return self._flush() + error.event(MESSAGES)

    def _begin(self, request: Request) -> None:
        message: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(request, 0)}
        self._events.append({"type": "message_start", "message": self._head | message})

    def _open(self, block: Block) -> None:
        self._emit("start", content_block=_block(block, "", {}))

    def _grow(self, block: Block, text: str) -> None:
        if key := KEYS.get(block.kind):
            self._emit("delta", delta={"type": f"{key}_delta", key: text})

    def _close(self, block: Block, cut_short: bool) -> None:
        """A call's arguments come only now, because Anthropic's client fails on any that are not JSON."""
        arguments = _arguments(block.text) if block.call else {}
        if block.call:
            self._emit("delta", delta={"type": "input_json_delta", "partial_json": json.dumps(arguments)})
        elif block.kind == "reasoning":
            self._emit("delta", delta={"type": "signature_delta", "signature": SIGNATURE})
        self._emit("stop")
        self._content.append(_block(block, SIGNATURE, arguments))

    def _end(self, request: Request) -> None:
        self._events.append({"type": "message_delta", "delta": self._stop(request), "usage": self._usage(request)})
        self._events.append({"type": "message_stop"})

    def _response(self, request: Request) -> Json:
        return self._head | {"content": self._content, **self._stop(request), "usage": self._usage(request)}

    def _emit(self, change: str, **fields: Json) -> None:
        self._events.append({"type": f"content_block_{change}", "index": len(self._content), **fields})

    def _stop(self, request: Request) -> Json:
        if request.finish == "stop" and self._reader.complete:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        reason = "stop_sequence" if request.stop_string else REASONS[str(request.finish)]
        return {"stop_reason": reason, "stop_sequence": request.stop_string}

    def _usage(self, request: Request) -> Json:
        details = {"thinking_tokens": self._reasoning_tokens(request)}
        return _usage(request, len(request.tokens)) | {"output_tokens_details": details}


def _block(block: Block, signature: str, arguments: Json) -> Json:
    if block.call:
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}
    key = KEYS[block.kind]
    return {"type": key, key: block.text} | ({"signature": signature} if block.kind == "reasoning" else {})


def _arguments(text: str) -> Json:
    """An empty object in place of broken JSON could run the tool with its defaults."""
    try:
        arguments = parse_object(text, "the arguments")
        json.dumps(arguments, allow_nan=False)  # 1e999 is read as infinity
    except (Error, ValueError):
        return {"invalid_json": text}
    return arguments


def _usage(request: Request, written: int) -> Json:
    """Here, `input_tokens` leaves out those that came from the cache."""
    return {
        "input_tokens": request.prompt_tokens - request.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": request.cached_tokens,
        "output_tokens": written,
    }
