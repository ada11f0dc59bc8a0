"""A request's messages and tools, as the chat template needs them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .call_syntax import Dialect
from .fields import Function, Message
from .refusals import Json, Refusal
from .wire import parse_object

if TYPE_CHECKING:
    from ..text.tokenizer import Messages, Tokenizer, Tools

INSTRUCTIONS = """You can call these tools:
{tools}

To call one, reply in this form:
{example}"""


def conversation_ids(
    tokenizer: Tokenizer,
    dialect: Dialect,
    messages: Sequence[Message],
    functions: Sequence[Function],
    lead: str = "",
    limit: int | None = None,
) -> list[int]:
    """`lead` begins the answer. More than `limit` ids raise `TooLong`."""

    def write(given: Messages, listed: Tools) -> str:
        """What this adds to the messages is the server's own, so its markers count as the template's do."""
        turns, tools = [dict(turn) for turn in given], [dict(tool) for tool in listed or ()]
        if not dialect.writes_calls:
            turns = [_with_calls_as_text(turn, dialect) for turn in turns]
        if dialect.lists_tools:
            return tokenizer.render(turns, tools or None) + lead
        turns = _with_results_from_user(turns)
        return tokenizer.render(_with_instructions(turns, tools, dialect) if tools else turns) + lead

    turns = [_turn(message, index) for index, message in enumerate(messages)]
    tools = [{"type": "function", "function": function.model_dump(exclude={"strict"})} for function in functions]
    return tokenizer.chat(turns, tools, limit=limit, write=write)


def _turn(message: Message, index: int) -> Json:
    turn: Json = message.model_dump(exclude_none=True) | {"content": message.content or ""}
    turn["role"] = "system" if message.role == "developer" else message.role
    for call in turn["tool_calls"]:  # templates take the arguments as an object
        try:
            call["function"]["arguments"] = parse_object(call["function"]["arguments"] or "{}", "`arguments`")
        except Refusal as refusal:
            raise Refusal(f"in a call of message {index}, {refusal}", param=f"messages[{index}].tool_calls") from None
    return {key: value for key, value in turn.items() if value != []}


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
    """They join the first message, since some templates have no system role."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = dialect.syntax.write([{"name": "tool_name", "arguments": {"parameter": "value"}}])
    instructions = INSTRUCTIONS.format(tools=listed, example=example)
    return [turns[0] | {"content": f"{instructions}\n\n{turns[0]['content']}"}, *turns[1:]]
