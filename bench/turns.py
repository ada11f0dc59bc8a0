"""Asks for one turn of a chat through any of the three APIs, and reads it back, whole or from its events."""

import json
from typing import Any, NamedTuple

from .common import Record

CHAT, RESPONSES, MESSAGES = APIS = "/v1/chat/completions", "/v1/responses", "/v1/messages"
SHAPE = {"type": "object", "properties": {"city": {"type": "string"}}}


class Turn(NamedTuple):
    reasoning: str = ""
    text: str = ""
    calls: tuple[tuple[str, Any], ...] = ()  # each one's name and arguments


def body_for(api: str, question: str, limit: int, tools: bool = False, result: str | None = None) -> Record:
    """With `tools`, it offers `weather`. With `result`, that tool has been called and has answered."""
    turns: list[Record] = [{"role": "user", "content": question}]
    named, called = {"name": "weather"}, {"name": "weather", "arguments": "{}"}
    tool: Record
    later: list[Record]
    if api == CHAT:
        tool = {"type": "function", "function": named | {"parameters": SHAPE}}
        call = {"role": "assistant", "tool_calls": [{"id": "1", "function": called}]}
        later = [call, {"role": "tool", "tool_call_id": "1", "content": result}]
    elif api == RESPONSES:
        tool = {"type": "function", "parameters": SHAPE, **named}
        call = {"type": "function_call", "call_id": "1", **called}
        later = [call, {"type": "function_call_output", "call_id": "1", "output": result}]
    else:
        tool = {"input_schema": SHAPE, **named}
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "input": {}, **named}]}
        later = [call, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": result}]}]
    history, most = ("input", "max_output_tokens") if api == RESPONSES else ("messages", "max_tokens")
    return {history: turns + later * (result is not None), most: limit} | ({"tools": [tool]} if tools else {})


def events_of(stream: str) -> list[Record]:
    """Raises `ValueError` unless the stream ends as its API's do."""
    lines = [line.removeprefix("data: ") for line in stream.split("\n") if line.startswith("data: ")]
    events = [json.loads(line) for line in lines if line != "[DONE]"]
    last = events[-1].get("type") if events else None
    if lines[-1:] != ["[DONE]"] and last not in ("message_stop", "response.completed", "response.incomplete"):
        raise ValueError("the stream is not complete")
    return events


def read_turn(api: str, text: str, streamed: bool) -> Turn:
    """A stream counts by its deltas alone, so that a lost one shows."""
    read = {CHAT: _chat_pieces, RESPONSES: _response_pieces, MESSAGES: _message_pieces}[api]
    pieces = [piece for part in (events_of(text) if streamed else [json.loads(text)]) for piece in read(part)]
    calls: list[list[str]] = []
    for kind, piece in pieces:
        if kind == "name" and piece:
            calls.append([piece, ""])
        elif kind == "arguments":
            calls[-1][1] += piece
    reasoning, answer = ("".join(piece or "" for own, piece in pieces if own == kind) for kind in ("thinking", "text"))
    return Turn(reasoning, answer, tuple((name, json.loads(arguments)) for name, arguments in calls))


def _chat_pieces(part: Record) -> list[tuple[str, Any]]:
    message = part["choices"][0].get("message") or part["choices"][0]["delta"]
    calls = [pair for call in message.get("tool_calls") or () for pair in sorted(call["function"].items())[::-1]]
    return [("thinking", message.get("reasoning_content")), ("text", message.get("content")), *calls]


def _response_pieces(part: Record) -> list[tuple[str, Any]]:
    kinds = {"reasoning_text": "thinking", "output_text": "text", "function_call_arguments": "arguments"}
    match part:
        case {"output": items}:
            texts = [(kinds[one["type"]], one["text"]) for item in items for one in item.get("content", ())]
            return texts + [(key, item[key]) for item in items if "name" in item for key in ("name", "arguments")]
        case {"type": "response.output_item.added", "item": {"name": name}}:
            return [("name", name)]
        case {"type": kind, "delta": delta}:
            return [(kinds[kind.split(".")[1]], delta)]
    return []


def _message_pieces(part: Record) -> list[tuple[str, Any]]:
    match part:
        case {"type": "message", "content": blocks}:
            pieces = [(key, block[key]) for block in blocks for key in ("thinking", "text", "name") if key in block]
            return pieces + [("arguments", json.dumps(block["input"])) for block in blocks if "input" in block]
        case {"content_block": {"name": name}}:
            return [("name", name)]
        case {"delta": {"partial_json": arguments}}:
            return [("arguments", arguments)]
        case {"delta": delta}:
            return [(key, delta.get(key)) for key in ("thinking", "text")]
    return []
