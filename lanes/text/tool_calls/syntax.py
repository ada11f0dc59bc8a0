"""Learns how a model writes tool calls, by having its chat template write some."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import resources
from typing import NamedTuple
from weakref import WeakKeyDictionary

from lanec.base.errors import Error
from lanec.base.json_values import Json

from ..probes import ANSWER, ARGUMENTS, IDS, NAMES, QUESTION, TOOLS, common_end, common_start
from ..tokenizer import Tokenizer

ID = "\0"  # stands for a call's id, where the model writes one
NAME = NAMES[0]


class Tags(NamedTuple):
    """The tags around each argument, where the arguments are not one JSON object."""

    before_key: str
    after_key: str
    after_value: str


@dataclass(frozen=True)
class Syntax:
    """Two calls are: opening NAME middle ARGUMENTS between NAME middle ARGUMENTS closing."""

    opening: str
    middle: str
    between: str | None  # None if a turn holds one call at most
    closing: str
    tags: Tags | None = None

    def write(self, calls: Sequence[Json]) -> str:
        written = (call["name"] + self.middle + json.dumps(call["arguments"], ensure_ascii=False) for call in calls)
        return self.opening + (self.between or self.closing + self.opening).join(written) + self.closing


PLAIN = Syntax(
    '<tool_call>\n{"name": "', '", "arguments": ', '}\n</tool_call>\n<tool_call>\n{"name": "', "}\n</tool_call>"
)


@dataclass(frozen=True)
class Dialect:
    syntax: Syntax = PLAIN
    lists_tools: bool = False  # whether the template does; if not, a system message has to
    writes_calls: bool = False  # whether the template writes earlier calls; if not, they go in as text
    lead: str = ""  # between the prompt and an answer, such as an empty thought


_dialects: WeakKeyDictionary[Tokenizer, Dialect] = WeakKeyDictionary()


def dialect_of(tokenizer: Tokenizer) -> Dialect:
    if tokenizer not in _dialects:
        _dialects[tokenizer] = _find_dialect(tokenizer)
    return _dialects[tokenizer]


def _find_dialect(tokenizer: Tokenizer) -> Dialect:
    try:
        prompt = tokenizer.render([QUESTION], TOOLS)
        answered = tokenizer.render([QUESTION, {"role": "assistant", "content": ANSWER}], TOOLS, answer=False)
    except Error:
        return Dialect()
    before, _, after = answered.partition(ANSWER)
    lead = before.removeprefix(prompt) if before.startswith(prompt) else ""
    if NAME not in prompt:
        return Dialect(lead=lead)
    for count in (2, 1):
        with contextlib.suppress(Error):
            turn = tokenizer.render([QUESTION, _calling(count)], TOOLS, answer=False)
            start = common_start(turn, before)
            calls = turn[len(start) :].lstrip()
            if syntax := _syntax_of(_without_ending(calls, after, tokenizer), count):
                return Dialect(syntax, True, True, turn.removesuffix(calls)[len(prompt) :] * start.startswith(prompt))
    for row in json.loads(resources.files("lanec.programs").joinpath("toolcalls.json").read_bytes()):
        if row.pop("marker") in prompt:
            return Dialect(Syntax(**row), True, False, lead)
    return Dialect(lead=lead)


def _calling(count: int) -> Json:
    calls = [{"id": id, "type": "function", "function": {"name": NAME, "arguments": ARGUMENTS}} for id in IDS[:count]]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _without_ending(turn: str, usual: str, tokenizer: Tokenizer) -> str:
    turn = turn.removesuffix(common_end(turn, usual))
    for token in tokenizer.end_tokens:
        if end := tokenizer.token_bytes(token, None).decode(errors="replace"):
            turn = turn.partition(end)[0]
    return re.sub("|".join(IDS), ID, turn)


def _syntax_of(turn: str, count: int) -> Syntax | None:
    opening, *calls = turn.split(NAME)
    syntaxes = [_json_call(call) or _tagged_call(call) for call in calls]
    if len(calls) != count or not opening:
        return None
    first, last = syntaxes[0], syntaxes[-1]
    if first is None or last is None or first.middle != last.middle:
        return None
    return replace(last, opening=opening, between=first.closing if count > 1 else None, closing=last.closing.rstrip())


def _json_call(text: str) -> Syntax | None:
    found = re.search(r"\s*".join(map(re.escape, json.dumps(ARGUMENTS).split())), text)
    return Syntax("", text[: found.start()], None, text[found.end() :]) if found else None


def _tagged_call(text: str) -> Syntax | None:
    parts = re.split("|".join(f"{key}|{value}" for key, value in ARGUMENTS.items()), text)
    if len(parts) != 5:
        return None
    head, after_key, joint, after_second_key, tail = parts
    before_key = common_end(head, joint)
    tags = Tags(before_key, after_key, joint.removesuffix(before_key))
    if (
        after_key != after_second_key
        or not tail.startswith(tags.after_value)
        or not all(">" in tag or "<" in tag for tag in tags)
    ):
        return None
    return Syntax("", head.removesuffix(before_key), None, tail.removeprefix(tags.after_value), tags)
