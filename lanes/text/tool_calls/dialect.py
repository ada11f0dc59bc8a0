"""Learns how a model writes tool calls, by having its chat template write some."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from lanec.base.json_values import Json
from lanec.weights.text_files import bundled

from ..probes import (
    ANSWER,
    ARGUMENTS,
    IDS,
    NAMES,
    QUESTION,
    TAG,
    TOOLS,
    after_question,
    answering,
    attempt,
    calling,
    common_end,
    common_start,
    once_for_each,
    until_end,
)
from ..reasoning.markers import thoughts_of
from ..tokenizer import Tokenizer
from ..vocabulary import any_of
from .syntax import ID, INDEX, KEY_AGAIN, KIND, NAME_AGAIN, PLAIN, START, Keywords, Syntax, Tags


class Form(NamedTuple):
    """How a template wants a message with calls."""

    id: str | None = None  # a pattern of `{name}` and `{index}`, where the template takes the name from the id
    as_text: bool = False  # the arguments
    no_content: str | None = ""

    def given(self, message: Json, first: int = 0) -> Json:
        """`first` is the number of calls before these."""
        calls = []
        for index, call in enumerate(message["tool_calls"], first):
            function = call["function"]
            if self.as_text:
                function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
            id = {"id": self.id.format(name=function["name"], index=index)} if self.id else {}
            calls.append(call | id | {"function": function})
        return message | {"content": message["content"] or self.no_content, "tool_calls": calls}


@dataclass(frozen=True)
class Dialect:
    syntax: Syntax = PLAIN
    lists_tools: bool = False  # whether the template does; if not, the first message has to
    form: Form | None = None  # None if the template writes no calls, so that they go in as text


@once_for_each
def dialect_of(tokenizer: Tokenizer) -> Dialect:
    prompt, known = attempt(tokenizer, [QUESTION], TOOLS), bundled("toolcalls.json")
    lists_tools = NAMES[0] in prompt
    form, syntax = next(_written(tokenizer, known["ids"]), (None, None))
    for row in known["syntaxes"]:
        if row["when"] in prompt and lists_tools and (syntax is None or row.get("always")):
            return Dialect(_from_row(row), True, form)
    if syntax is None:
        return Dialect()
    leads = [lead for lead in known["leads"] if lead in tokenizer.markers and syntax.opening.startswith("{")]
    return Dialect(_with_variants(syntax, leads), lists_tools, form)


def _with_variants(syntax: Syntax, leads: list[str]) -> Syntax:
    """Trained models leave out the outer of two opening tags, or a call's id; or they put a marker before bare JSON."""
    openings = [lead + syntax.opening for lead in leads]
    if isinstance(syntax.arguments, Tags) and (inner := re.fullmatch(rf"\s*(?:{TAG})\s*(<[^>]+)", syntax.opening)):
        openings.append(inner[1])
    middles = {re.sub(f"(?:{TAG}){ID}(?={TAG})", "", syntax.middle)} - {syntax.middle}
    return replace(syntax, other_openings=tuple(openings), other_middles=tuple(middles))


def _from_row(row: Json) -> Syntax:
    (opening, *openings), (middle, *middles) = row["openings"], row["middles"]
    keywords = Keywords(**row["keywords"]) if "keywords" in row else None
    return Syntax(opening, middle, row["between"], row["closing"], keywords, tuple(openings), tuple(middles))


def _written(tokenizer: Tokenizer, ids: list[str]) -> Iterator[tuple[Form, Syntax]]:
    thoughts = thoughts_of(tokenizer)
    answered = after_question(attempt(tokenizer, [QUESTION, answering()], TOOLS, False))
    before, _, usual_end = answered.partition(ANSWER)
    if thoughts.closing:
        before = after_question(attempt(tokenizer, [QUESTION], TOOLS))
    markers = (thoughts.opening, thoughts.closing, *thoughts.answer_openings, *thoughts.answer_closings)
    lead = re.compile(rf"(?:\s*{any_of(filter(None, map(str.strip, markers)))})*(?:\s*\n)?")
    for id, as_text, no_content, count in product([None, *ids], (False, True), ("", None), (2, 1)):
        form = Form(id, as_text, no_content)
        turn = after_question(attempt(tokenizer, [QUESTION, form.given(calling(*[ARGUMENTS] * count))], TOOLS, False))
        turn = lead.sub("", turn.removeprefix(common_start(turn, before)), 1)
        calls, last, end = turn.rpartition(str(ARGUMENTS["probe_b"]))
        ended = until_end(end, tokenizer)
        if syntax := _syntax_of(calls + last + (ended if ended != end else _without_end(end, usual_end)), count):
            if isinstance(syntax.arguments, Tags) and "<![CDATA[" in tokenizer.template_source:
                syntax = replace(syntax, arguments=syntax.arguments._replace(cdata=True))
            backwards = form.given(calling(dict(reversed(ARGUMENTS.items()))))
            turn = after_question(attempt(tokenizer, [QUESTION, backwards], TOOLS, False))
            yield form, replace(syntax, sorts=bool(re.search(".*".join(ARGUMENTS), turn, re.DOTALL)))


def _without_end(text: str, usual: str) -> str:
    return text.removesuffix(common_end(text, usual))


def _syntax_of(turn: str, count: int) -> Syntax | None:
    turn = re.sub(r"(?<!\w)[012](?!\w)", INDEX, re.sub("|".join(IDS), ID, turn))
    parts = []
    for name in NAMES[:count]:
        part, found, turn = turn.partition(name)
        if not found:
            return None
        parts.append(part)
        turn = turn.replace(name, NAME_AGAIN)
    opening, *calls = *parts, turn
    syntaxes = [_json_call(call) or _tagged_call(call) or _keyword_call(call) for call in calls]
    first, last = syntaxes[0], syntaxes[-1]
    if first is None or last is None or (first.middle, first.arguments) != (last.middle, last.arguments):
        return None
    between = first.closing if count > 1 else None
    return replace(last, opening=opening if opening.strip() else START, between=between, closing=last.closing.rstrip())


def _json_call(text: str) -> Syntax | None:
    found = re.search(r"\s*".join(map(re.escape, re.findall(r'"\w+"|\w+|\S', json.dumps(ARGUMENTS)))), text)
    return Syntax("", text[: found.start()], None, text[found.end() :]) if found else None


def _around_arguments(text: str) -> list[str] | None:
    """The five texts around two keys and their values."""
    for key in ARGUMENTS:
        before, found, after = text.partition(key)
        text = before + found + after.replace(key, KEY_AGAIN)
    parts = re.split("|".join(f"{key}|{value}" for key, value in ARGUMENTS.items()), text)
    return parts if len(parts) == 5 else None


def _tagged_call(text: str) -> Syntax | None:
    if not (parts := _around_arguments(text)):
        return None
    head, before_text, joint, before_number, tail = parts
    before_key = common_end(head, joint).removeprefix(">")
    words = list(zip(re.split(r"(\w+)", before_text), re.split(r"(\w+)", before_number), strict=False))
    kinds = [word for word, other in words if word != other]
    after_key = "".join(word if word == other else KIND for word, other in words)
    tags = Tags(before_key, after_key, joint.removesuffix(before_key), "".join(kinds))
    if len(kinds) > 1 or not tail.startswith(tags.after_value) or not all(re.search("[<>]", tag) for tag in tags[:3]):
        return None
    return Syntax("", head.removesuffix(before_key), None, tail.removeprefix(tags.after_value), tags)


def _keyword_call(text: str) -> Syntax | None:
    if not (parts := _around_arguments(text)):
        return None
    head, before_text, joint, assign, tail = parts
    quote = before_text.removeprefix(assign)
    separator = joint.removeprefix(quote)
    if not (quote and assign.strip() and separator.strip() and head.strip() and tail.strip()) or separator == joint:
        return None
    return Syntax("", head, None, tail, Keywords(assign, separator, "" if quote in "'\"" else quote))
