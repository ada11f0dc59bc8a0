"""A chat's messages and tools, as its template needs them."""

from __future__ import annotations

import json
from collections.abc import Sequence

from lanec.base.json_values import Json

from ..conversation import Tools
from ..tokenizer import Tokenizer
from .definitions import Function
from .syntax import Dialect, dialect_of

INSTRUCTIONS = """You can call these tools:
{tools}

To call one, reply in this form:
{example}"""


def with_tools(tokenizer: Tokenizer, turns: list[Json], tools: Tools) -> tuple[list[Json], Tools]:
    """The messages and tools for the template. What it cannot write itself goes into the messages as text."""
    if not tools and not any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns):
        return turns, None
    dialect, listed = dialect_of(tokenizer), [dict(tool) for tool in tools or ()]
    if not dialect.writes_calls:
        turns = [_with_calls_as_text(turn, dialect) for turn in turns]
    if dialect.lists_tools:
        return turns, listed or None
    turns = _with_results_from_user(turns)
    return _with_instructions(turns, listed, dialect) if listed else turns, None


def listed_tools(functions: Sequence[Function]) -> list[Json]:
    return [
        {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
        for name, description, parameters, _ in functions
    ]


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
