"""A request to /v1/messages, as one for a chat completion."""

from __future__ import annotations

from collections.abc import Iterator
from json import dumps
from typing import Annotated, Any

from pydantic import Field

from lanec.base.errors import FieldError
from lanec.base.json_values import Json

from ..content import NO_FETCHING, image_part, listed, text_part, unreadable
from ..dialects import effort_of
from ..errors import HttpError
from ..fields import Record

NAMES = {"response_format": "output_config.format", "reasoning_effort": "output_config.effort"}  # for errors
NAMES |= {"stop": "stop_sequences", "continue_final_message": "messages"}
# What Anthropic's own tools and models left in a history, which no other model can read.
LEFT_OUT = ("redacted_thinking", "server_tool_use", "mcp_tool_use", "container_upload")


class Metadata(Record):
    user_id: str = ""


class OutputConfig(Record):
    effort: str | None = None
    format: Json | None = None


class MessagesFields(Record):
    """The fields that chat completions lack, or read otherwise. The others pass through."""

    messages: Annotated[list[Any], Field(min_length=1)]
    system: Any = ""
    tools: list[Any] = Field([])
    tool_choice: Json = Field({"type": "auto"})
    thinking: Json | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Json | None = None  # the earlier name of `output_config.format`
    metadata: Metadata = Metadata()
    thread: Json = Field({"type": "create"})


def as_chat(body: Json) -> tuple[Json, Json]:
    """The chat's body, and nothing for the writer, since a message repeats no field."""
    fields = MessagesFields.read(body)
    if fields.thread.get("type") != "create":  # at this code, Anthropic's client sends its whole history from then on
        message, hint = "`thread` cannot be continued: this server stores no messages", "send the whole conversation"
        raise HttpError(message, hint, param="thread", code="thread_unsupported_request")
    messages = [{"role": "system", "content": parts} for parts in [_parts(fields.system, "system")] if parts]
    for message, place in listed(fields.messages, "messages"):
        messages += _messages(message, place)
    last, effort = messages[-1] if messages else {}, effort_of(fields.thinking)
    chat = {key: value for key, value in body.items() if key not in MessagesFields.model_fields}
    chat |= {"messages": messages, "n": 1, "logprobs": None, "top_logprobs": None}
    own = {
        "tools": [tool for given, place in listed(fields.tools, "tools") for tool in _tools(given, place)],
        "tool_choice": _tool_choice(fields.tool_choice),
        "parallel_tool_calls": fields.tool_choice.get("disable_parallel_tool_use") is not True,
        "reasoning_effort": effort if effort == "none" else fields.output_config.effort or effort,
        "response_format": _format(fields.output_config.format or fields.output_format),
        "continue_final_message": last.get("role") == "assistant" and not last["tool_calls"],
        "user": fields.metadata.user_id or None,
    }
    return chat | {key: value for key, value in own.items() if value is not None}, {}


def _messages(message: Any, place: str) -> Iterator[Json]:
    match message:
        case {"role": "assistant", "content": content}:
            yield _answer(content, f"{place}.content")
        case {"role": "user" | "system" as role, "content": content}:
            parts, results = list[Json](), 0
            for block, at in _blocks(content, f"{place}.content"):
                match block:
                    case {"type": "tool_result", "tool_use_id": str(id)}:
                        result = _parts(block.get("content") or [], f"{at}.content")
                        failed = [text_part("The tool failed:")] * (block.get("is_error") is True)
                        results += 1
                        yield {"role": "tool", "tool_call_id": id, "content": failed + result}
                    case _:
                        parts += _part(block, at)
            if parts or not results:
                yield {"role": role, "content": parts}
        case _:
            raise FieldError.unusable(place, "it needs `content`, and `user`, `assistant` or `system` as its `role`")


def _answer(content: Any, place: str) -> Json:
    parts, thoughts, calls = list[Json](), [], []
    for block, at in _blocks(content, place):
        match block:
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "tool_use", "id": str(id), "name": str(name), "input": arguments}:
                calls.append({"id": id, "function": {"name": name, "arguments": dumps(arguments)}})
            case _:
                parts += _part(block, at)
    return {"role": "assistant", "content": parts, "reasoning_content": "\n\n".join(thoughts), "tool_calls": calls}


def _blocks(content: Any, place: str) -> Iterator[tuple[Any, str]]:
    return listed([text_part(content)] * bool(content) if isinstance(content, str) else content, place)


def _parts(content: Any, place: str) -> list[Json]:
    return [part for block, at in _blocks(content, place) for part in _part(block, at)]


def _part(block: Any, place: str) -> list[Json]:
    match block:
        case {"type": "text", "text": str(text)} | {"type": "tool_reference", "tool_name": str(text)}:
            return [text_part(text)]
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return [image_part(f"data:;base64,{data}", place)]
        case {"type": "image" | "document", "source": {"type": "url" | "file"}}:
            raise FieldError.unusable(place, *NO_FETCHING)
        case {
            "type": "document",
            "source": {"type": "text", "data": content} | {"type": "content", "content": content},
        }:
            return _labels(block, "title", "context") + _parts(content, f"{place}.source")
        case {"type": "document", "source": {"type": "base64"}}:
            raise FieldError.unusable(place, "a PDF cannot be read", "send its text, or its pages as images")
        case {"type": "search_result", "content": content}:
            return _labels(block, "title", "source") + _parts(content, f"{place}.content")
        case {"type": str(kind)} if kind in LEFT_OUT or kind.endswith("_tool_result"):
            return []
    raise unreadable(block, place)


def _labels(block: Json, *keys: str) -> list[Json]:
    return [text_part(block[key]) for key in keys if isinstance(block.get(key), str)]


def _tools(tool: Any, place: str) -> list[Json]:
    match tool:
        case {"name": name, "input_schema": schema}:
            function = {"name": name, "description": tool.get("description"), "strict": tool.get("strict")}
            if examples := tool.get("input_examples"):
                function["description"] = f"{function['description'] or ''}\nExamples: {dumps(examples)}".lstrip()
            return [{"type": "function", "function": function | {"parameters": schema}}]
        case {"type": str(kind)} if kind != "custom":  # Anthropic runs it, or only its models know its schema
            return []
    raise FieldError.unusable(place, "a tool needs a `name` and an `input_schema`")


def _tool_choice(choice: Json) -> Any:
    match choice:
        case {"type": "auto" | "none" | "any" as mode}:
            return mode
        case {"type": "tool", "name": str(name)}:
            return {"type": "function", "function": {"name": name}}
    raise FieldError.unusable("tool_choice", "its `type` must be `auto`, `any`, `none`, or `tool` with a `name`")


def _format(given: Json | None) -> Json | None:
    match given:
        case None:
            return None
        case {"type": "json_schema", "schema": dict(schema)}:
            return {"type": "json_schema", "json_schema": {"schema": schema}}
    raise FieldError.unusable("output_config.format", 'it must be {"type": "json_schema", "schema": {...}}')
