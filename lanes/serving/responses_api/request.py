"""A request to /v1/responses, as one for a chat completion. The server stores nothing, so each holds its history."""

from __future__ import annotations

import json
from typing import Any, Literal

from pydantic import Field

from lanec.base.errors import FieldError
from lanec.base.json_values import Json

from ..content import file_part, image_part, listed, text_part, unreadable
from ..errors import HttpError
from ..fields import Items, Record
from .tools import CUSTOM_KEY, Toolbox

NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}  # for errors
NAMES |= {"reasoning_effort": "reasoning.effort"}
STORED = ("previous_response_id", "conversation", "prompt")
NOT_STORED = "this server stores no responses, conversations or prompts", "send the whole conversation as `input`"
# What OpenAI's own tools left in a history.
HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "tool_search", "mcp_", "clock")
REPEATED = ["instructions", "max_output_tokens", "metadata", "prompt_cache_key", "reasoning", "safety_identifier"]
REPEATED += ["text", "tool_choice", "parallel_tool_calls", "top_logprobs", "truncation", "user"]


class Reasoning(Record):
    effort: str | None = None


class Text(Record):
    format: Json = Field(default={"type": "text"})


class ResponsesFields(Record):
    """The fields that chat completions lack, or read otherwise. The others pass through."""

    input: Any = Field([])
    instructions: str = ""
    tools: list[Any] = Field([])
    tool_choice: Any = "auto"
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    include: Items[str] = Field([])
    background: Literal[False] = False


def as_chat(body: Json) -> tuple[Json, Json]:
    """The chat's body, and what the writer needs: the fields that a response repeats, and the tools' own names."""
    for name in STORED:
        if body.get(name):
            code = "previous_response_not_found" if name == STORED[0] else None
            raise HttpError(f"`{name}` cannot be used: {NOT_STORED[0]}", NOT_STORED[1], param=name, code=code)
    fields = ResponsesFields.read(body)
    given = [{"role": "user", "content": fields.input}] if isinstance(fields.input, str) else fields.input
    items, tools = list(listed(given, "input")), list(listed(fields.tools, "tools"))
    for item, place in items:
        if isinstance(item, dict) and item.get("type") in ("additional_tools", "tool_search_output"):
            tools += listed(item.get("tools"), f"{place}.tools")
    toolbox = Toolbox(tools)
    history = History(toolbox, fields.instructions)
    for item, place in items:
        history.add(item, place)
    chat = {key: value for key, value in body.items() if key not in ResponsesFields.model_fields}
    scored = "message.output_text.logprobs" in fields.include or bool(body.get("top_logprobs"))
    chat |= {"messages": history.messages(), "n": 1, "logprobs": scored, "response_format": _format(fields.text.format)}
    chat |= {"tools": toolbox.functions, "tool_choice": toolbox.choice(fields.tool_choice)}
    chat["reasoning_effort"] = fields.reasoning.effort or body.get("reasoning_effort")
    kept = [tool for tool in fields.tools if tool["type"] in ("function", "custom", "namespace")]
    repeated = {"tool_choice": "auto", "parallel_tool_calls": True, "tools": kept}
    repeated |= {name: body[name] for name in REPEATED if body.get(name) is not None}
    # As text, since parsed JSON takes up to 25 times its bytes while the request waits.
    return chat, {"repeated": _checked_text(repeated), "names": toolbox.names}


class History:
    """Reasoning, text and calls are items of their own. Those of one turn become one message."""

    def __init__(self, toolbox: Toolbox, instructions: str) -> None:
        self._toolbox = toolbox
        self._messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []

    def messages(self) -> list[Json]:
        return [x | {"reasoning_content": "\n\n".join(x.pop("thoughts", ())) or None} for x in self._messages]

    def add(self, item: Any, place: str) -> None:
        if isinstance(item, dict) and item.get("type") is None:
            item = item | {"type": "message" if "role" in item or "id" not in item else "item_reference"}
        match item:
            case {"type": "message", "role": "assistant", "content": content}:
                self._answer()["content"] += _parts(content, f"{place}.content")
            case {"type": "message", "role": "user" | "system" | "developer" as role, "content": content}:
                self._messages.append({"role": role, "content": _parts(content, f"{place}.content")})
            case {"type": "reasoning"}:
                key = "content" if item.get("content") else "summary"
                if parts := _parts(item.get(key) or [], f"{place}.{key}"):
                    self._answer()["thoughts"] += [part.get("text", "") for part in parts]
            case {"type": "function_call", "call_id": str(id), "name": str(name), "arguments": str(arguments)}:
                self._call(id, self._toolbox.name_of(name, item.get("namespace")), arguments)
            case {"type": "custom_tool_call", "call_id": str(id), "name": str(name), "input": str(text)}:
                self._call(id, self._toolbox.name_of(name, item.get("namespace")), json.dumps({CUSTOM_KEY: text}))
            case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
                result = {"tool_call_id": item.get("call_id"), "content": _parts(output, f"{place}.output")}
                self._messages.append({"role": "tool", **result})
            case {"type": "item_reference" | "compaction"}:
                raise FieldError.unusable(place, *NOT_STORED)
            case {"type": str(kind)} if kind == "additional_tools" or kind.startswith(HOSTED):
                pass
            case _:
                raise unreadable(item, place)

    def _answer(self) -> Json:
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant", "content": [], "thoughts": [], "tool_calls": []})
        return self._messages[-1]

    def _call(self, id: str, name: str, arguments: str) -> None:
        self._answer()["tool_calls"].append({"id": id, "function": {"name": name, "arguments": arguments}})


def _parts(content: Any, place: str) -> list[Json]:
    return [text_part(content)] if isinstance(content, str) else [_part(*pair) for pair in listed(content, place)]


def _part(part: Any, place: str) -> Json:
    match part:
        case {"type": "input_text" | "output_text" | "text" | "reasoning_text" | "summary_text", "text": str(text)}:
            return text_part(text)
        case {"type": "refusal", "refusal": str(text)}:
            return text_part(text)
        case {"type": "input_image"}:
            return image_part(part.get("image_url"), place)
        case {"type": "input_file"}:
            return file_part(part.get("file_data"), place)
    raise unreadable(part, place)


def _format(given: Json) -> Json:
    kind = given.get("type")
    return {"type": kind, "json_schema": {"schema": given.get("schema")} if kind == "json_schema" else None}


def _checked_text(fields: Json) -> str:
    try:
        return json.dumps(fields, allow_nan=False)
    except ValueError:
        raise HttpError("the body holds a number that is too large") from None
