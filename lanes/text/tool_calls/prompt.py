"""A chat's messages and tools, as its template needs them."""

from __future__ import annotations

import json
from collections.abc import Sequence

from lanec.base.json_values import Json

from ..conversation import Tools
from ..history import joined_contents
from ..tokenizer import Tokenizer
from .definitions import Function
from .dialect import Dialect, Form, dialect_of

INSTRUCTIONS = """You can call these tools:
{tools}

To call one, reply in this form:
{example}"""


def with_tools(tokenizer: Tokenizer, turns: list[Json], tools: Tools) -> tuple[list[Json], Tools]:
    """The messages and tools for the template. What it cannot write itself goes into the messages as text."""
    if not tools and not any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns):
        return turns, None
    dialect, listed = dialect_of(tokenizer), [dict(tool) for tool in tools or ()]
    if dialect.form is None:
        turns = [_with_calls_as_text(turn, dialect) for turn in turns]
    else:
        turns = _in_form(turns if dialect.syntax.between else _one_call_each(turns), dialect.form)
    if dialect.lists_tools:
        return turns, listed or None
    turns = turns if dialect.form else _with_results_from_user(turns)
    return _with_instructions(turns, listed, dialect) if listed else turns, None


def listed_tools(functions: Sequence[Function]) -> list[Json]:
    return [
        {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
        for name, description, parameters, _ in functions
    ]


def _one_call_each(turns: list[Json]) -> list[Json]:
    """A message with several calls becomes one for each, followed by its result."""
    split: list[Json] = []
    waiting: list[Json] = []  # calls that have no result yet
    for turn in turns:
        if turn["role"] == "tool" and waiting:
            call = next((call for call in waiting if call.get("id") == turn.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            if split[-1]["role"] == "tool":
                split.append({"role": "assistant", "content": ""})
            split[-1] = split[-1] | {"tool_calls": [call]}
        else:
            waiting = list(turn.get("tool_calls", ()))
        split.append(turn | {"tool_calls": waiting[:1]} if "tool_calls" in turn else turn)
    return split


def _in_form(turns: list[Json], form: Form) -> list[Json]:
    formed, ids, count = [], dict[str, object](), 0
    for turn in turns:
        if calls := turn.get("tool_calls"):
            turn, count = form.given(turn, count), count + len(calls)
            ids |= {repr(old.get("id")): new.get("id") for old, new in zip(calls, turn["tool_calls"], strict=True)}
        elif form.id and turn["role"] == "tool":
            turn = turn | {"tool_call_id": ids.get(repr(turn.get("tool_call_id")), "")}
        formed.append(turn)
    return formed


def _with_calls_as_text(turn: Json, dialect: Dialect) -> Json:
    if "tool_calls" not in turn:
        return turn
    calls = dialect.syntax.write([call["function"] for call in turn["tool_calls"]])
    kept = {key: value for key, value in turn.items() if key != "tool_calls"}
    return kept | {"content": joined_contents([turn["content"], calls], "\n")}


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
    return [run[0] | {"content": joined_contents([turn["content"] for turn in run], "\n")} for run in runs]


def _with_instructions(turns: list[Json], tools: list[Json], dialect: Dialect) -> list[Json]:
    """The tools' description joins the first message, since some templates have no system role."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = dialect.syntax.write([{"name": "tool_name", "arguments": {"parameter": "value"}}])
    instructions = INSTRUCTIONS.format(tools=listed, example=example)
    return [turns[0] | {"content": joined_contents([instructions, turns[0]["content"]], "\n\n")}, *turns[1:]]
