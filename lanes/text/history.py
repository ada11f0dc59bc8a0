"""Brings the conversations that clients send into a shape that a chat template takes."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from lanec.base.errors import Error, FieldError
from lanec.base.json_values import Json, check_nesting, parse_object

from .conversation import Messages, check_messages
from .probes import ANSWER, ARGUMENTS, QUESTION, THOUGHT, TOOLS, answering, attempt, calling, once_for_each
from .reasoning.markers import thoughts_of

if TYPE_CHECKING:
    from .tokenizer import Tokenizer

REASONING_KEYS = ("reasoning_content", "reasoning")  # clients use both
SHORT_ID = re.compile("[A-Za-z0-9]{9}")


def checked_messages(messages: Messages, parts: bool = False) -> list[Json]:
    """Messages with text as `content`, no empty fields, and a call's arguments as an object.
    With `parts`, a list of content parts is left as it is."""
    if isinstance(messages, list | tuple):  # OpenAI's API lets an assistant's message have no content
        messages = [{**one, "content": one.get("content") or ""} if _is_answer(one) else one for one in messages]
    check_messages(messages)
    check_nesting(messages, "`messages`")
    return [_message(message, index, parts) for index, message in enumerate(messages)]


def joined_text(content: Any) -> Any:
    """The text of a list of content parts. Anything but a list is returned as it is."""
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ValueError(f'a part of type {kind!r} cannot be read; give {{"type": "text", "text": "..."}}')
    return "\n".join(part["text"] for part in content)


def joined_contents(contents: list[Any], separator: str) -> Any:
    """One message's content, from strings and lists of parts."""
    if all(isinstance(content, str) for content in contents):
        return separator.join(filter(None, contents))
    lists = ([{"type": "text", "text": x}] if isinstance(x, str) else x for x in contents if x)
    return [part for parts in lists for part in parts]


def _is_answer(message: object) -> bool:
    return isinstance(message, Mapping) and message.get("role") == "assistant"


def _message(message: Mapping[str, Any], index: int, parts: bool) -> Json:
    turn = {key: x for key, x in message.items() if x is not None and key not in ("tool_calls", *REASONING_KEYS)}
    turn["role"] = "system" if turn["role"] == "developer" else turn["role"]
    if key := next((key for key in REASONING_KEYS if message.get(key) and _is_answer(message)), None):
        if not isinstance(message[key], str):
            raise FieldError.unusable(f"messages[{index}].{key}", "it must be a string")
        turn["reasoning_content"] = message[key]
    try:
        turn["content"] = turn.get("content", "") if parts else joined_text(turn.get("content", ""))
    except ValueError as fault:
        raise FieldError.unusable(f"messages[{index}].content", str(fault)) from None
    try:
        if calls := message.get("tool_calls"):
            turn["tool_calls"] = list(map(_call, calls if isinstance(calls, list | tuple) else [calls]))
    except Error as error:
        cause = f"in a call of message {index}, {error.diagnostic.message}"
        raise FieldError(f"messages[{index}].tool_calls", cause, error.diagnostic.hint) from None
    return turn


def _call(call: Any) -> Json:
    match call:
        case {"function": {"name": str(name), "arguments": str() | Mapping() as arguments}}:
            try:
                text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            except (TypeError, ValueError) as fault:
                raise Error(f"`arguments` cannot be written as JSON: {fault}") from None
            return {"type": "function", **call, "function": {"name": name, "arguments": _arguments(text)}}
    raise Error("`function` needs a `name` and `arguments`")


def _arguments(text: str) -> Json:
    """Templates need an object, and a call that was cut short has none."""
    try:
        return {} if text.strip() in ("", "null") else parse_object(text, "`arguments`")
    except Error:
        return {"invalid_json": text}


class Accepts(NamedTuple):
    """What a template writes, where others raise an error or leave it out."""

    system: bool
    two_systems: bool
    late_system: bool
    two_in_a_row: bool  # messages of one role
    long_ids: bool
    no_thought: bool  # an answer without the field for one
    text_and_thought: bool  # both, in a message with calls


@once_for_each
def accepted_by(tokenizer: Tokenizer) -> Accepts:
    def writes(*messages: Json, tools: Any = None) -> bool:
        contents = ".*".join(message["content"] for message in messages)
        return bool(re.search(contents, attempt(tokenizer, messages, tools), re.DOTALL))

    def called(id: str, **more: str) -> str:
        message = calling(ARGUMENTS, ids=(id,)) | more
        message = thoughts_of(tokenizer).given_to(message, THOUGHT) if more else message
        return attempt(tokenizer, [QUESTION, message, {"role": "tool", "tool_call_id": id, "content": "x"}], TOOLS)

    first, second = ({"role": "system", "content": f"probe_rule_{letter}"} for letter in "ab")
    calls = called("probeid01")
    return Accepts(
        system=writes(first, QUESTION),
        two_systems=writes(first, second, QUESTION),
        late_system=writes(first, QUESTION, answering(), second, QUESTION) and writes(QUESTION, second),
        two_in_a_row=writes(QUESTION, QUESTION),
        no_thought=not _needs_a_thought(tokenizer),
        long_ids=not calls or bool(called("call_" + "0" * 24) and called("0")),
        text_and_thought=not calls or bool(called("probeid01", content=ANSWER)),
    )


def _needs_a_thought(tokenizer: Tokenizer) -> bool:
    try:
        tokenizer.render([QUESTION, answering(), QUESTION], TOOLS)
    except Error:
        return True
    return False


def fitted(tokenizer: Tokenizer, messages: Messages) -> list[Json]:
    """Checked messages, changed only where the template would refuse them or leave something out."""
    turns = [dict(message) for message in messages]
    if [turn["role"] for turn in turns] == ["user"]:
        return turns
    accepts, thoughts = accepted_by(tokenizer), thoughts_of(tokenizer)
    runs: list[list[Json]] = []
    leading = True
    for turn in turns:
        role, previous = turn["role"], runs[-1][0]["role"] if runs else None
        leading = leading and role == "system"
        if role == "system" and not (accepts.system if leading else accepts.late_system):
            # It stays at its place, so that the prompt before it can still come from a cache.
            turn, joins = turn | {"role": "user", "was_system": True}, previous in ("user", "tool")
        elif role == "system":
            joins = previous == "system" and not accepts.two_systems
        else:
            forced = not accepts.two_in_a_row or bool(runs and runs[-1][-1].get("was_system"))
            joins = role == previous != "tool" and forced and "tool_calls" not in runs[-1][-1]
        if joins:
            runs[-1].append(turn)
        else:
            runs.append([turn])
    turns = list(map(_merged, runs))
    for place, turn in enumerate(turns):
        if thought := turn.pop("reasoning_content", None):
            if "tool_calls" in turn and turn["content"] and not accepts.text_and_thought:
                thought, turn["content"] = f"{thought}\n\n{turn['content']}", ""
            turns[place] = thoughts.given_to(turn, thought) if isinstance(turn["content"], str) else turn
        elif turn["role"] == "assistant" and not accepts.no_thought:
            turn["reasoning_content"] = ""
    return turns if accepts.long_ids else list(map(_with_short_ids, turns))


def _merged(run: list[Json]) -> Json:
    turn = {key: value for one in run for key, value in one.items() if key != "was_system"} | {"role": run[0]["role"]}
    return turn | {"content": joined_contents([one["content"] for one in run], "\n\n")}


def _with_short_ids(turn: Json) -> Json:
    def short(id: object) -> str:
        return (
            id if isinstance(id, str) and SHORT_ID.fullmatch(id) else hashlib.sha256(repr(id).encode()).hexdigest()[:9]
        )

    if "tool_calls" in turn:
        return turn | {"tool_calls": [call | {"id": short(call.get("id"))} for call in turn["tool_calls"]]}
    return turn | {"tool_call_id": short(turn.get("tool_call_id"))} if turn["role"] == "tool" else turn
