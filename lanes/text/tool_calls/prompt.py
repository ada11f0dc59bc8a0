"""A chat's messages and tools, as its template needs them."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from lanec.base.errors import Error, FieldError
from lanec.base.json_values import Json, check_nesting, parse_object

from ..conversation import Messages, Tools, check_messages
from ..tokenizer import Tokenizer
from .definitions import Function
from .syntax import Dialect

INSTRUCTIONS = """You can call these tools:
{tools}

To call one, reply in this form:
{example}"""


def write_chat(tokenizer: Tokenizer, dialect: Dialect, lead: str, messages: Messages, tools: Tools) -> str:
    """A `Writer`, so the markers that it adds count as the template's do. `lead` begins the answer."""
    turns, listed = [dict(turn) for turn in messages], [dict(tool) for tool in tools or ()]
    if not dialect.writes_calls:
        turns = [_with_calls_as_text(turn, dialect) for turn in turns]
    if dialect.lists_tools:
        return tokenizer.render(turns, listed or None) + lead
    turns = _with_results_from_user(turns)
    return tokenizer.render(_with_instructions(turns, listed, dialect) if listed else turns) + lead


def listed_tools(functions: Sequence[Function]) -> list[Json]:
    return [
        {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
        for name, description, parameters, _ in functions
    ]


def template_messages(messages: Messages) -> list[Json]:
    """Messages as templates take them: text as `content`, no empty fields, and a call's arguments as an object."""
    if isinstance(messages, list | tuple):  # OpenAI's API lets an assistant's message have no content
        messages = [{**one, "content": one.get("content") or ""} if _is_answer(one) else one for one in messages]
    check_messages(messages)
    check_nesting(messages, "`messages`")
    return [_template_message(message, index) for index, message in enumerate(messages)]


def joined_text(content: Any) -> Any:
    """The text of a list of content parts. Anything but a list is returned as it is."""
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ValueError(f'a part of type {kind!r} cannot be read; give {{"type": "text", "text": "..."}}')
    return "\n".join(part["text"] for part in content)


def _is_answer(message: object) -> bool:
    return isinstance(message, Mapping) and message.get("role") == "assistant"


def _template_message(message: Mapping[str, Any], index: int) -> Json:
    turn = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    turn["role"] = "system" if turn["role"] == "developer" else turn["role"]
    try:
        turn["content"] = joined_text(turn.get("content", ""))
    except ValueError as fault:
        raise FieldError.unusable(f"messages[{index}].content", str(fault)) from None
    try:
        if calls := message.get("tool_calls"):
            turn["tool_calls"] = list(map(_template_call, calls if isinstance(calls, list | tuple) else [calls]))
    except Error as error:
        cause = f"in a call of message {index}, {error.diagnostic.message}"
        raise FieldError(f"messages[{index}].tool_calls", cause, error.diagnostic.hint) from None
    return turn


def _template_call(call: Any) -> Json:
    match call:
        case {"function": {"name": str(name), "arguments": str() | Mapping() as arguments}}:
            try:
                text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            except (TypeError, ValueError) as fault:
                raise Error(f"`arguments` cannot be written as JSON: {fault}") from None
            return {**call, "function": {"name": name, "arguments": parse_object(text or "{}", "`arguments`")}}
    raise Error("`function` needs a `name` and `arguments`")


def _with_calls_as_text(turn: Json, dialect: Dialect) -> Json:
    if "tool_calls" not in turn:
        return turn
    calls = dialect.syntax.write([call["function"] for call in turn["tool_calls"]])
    return {"role": turn["role"], "content": "\n".join(filter(None, (turn["content"], calls)))}


def _with_results_from_user(turns: list[Json]) -> list[Json]:
    """Results join the user's turn, since some templates insist that two roles alternate."""
    runs: list[list[Json]] = []
    after_result = False
    for turn in turns:
        is_result = turn["role"] == "tool"
        if is_result:
            turn = {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
        if after_result and turn["role"] == "user":
            runs[-1].append(turn)
        else:
            runs.append([turn])
        after_result = is_result
    return [run[0] | {"content": "\n".join(turn["content"] for turn in run)} for run in runs]


def _with_instructions(turns: list[Json], tools: list[Json], dialect: Dialect) -> list[Json]:
    """The tools' description joins the first message, since some templates have no system role."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = dialect.syntax.write([{"name": "tool_name", "arguments": {"parameter": "value"}}])
    instructions = INSTRUCTIONS.format(tools=listed, example=example)
    return [turns[0] | {"content": f"{instructions}\n\n{turns[0]['content']}"}, *turns[1:]]
