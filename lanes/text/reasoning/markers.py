"""Learns how a model marks its reasoning, by having its chat template write some."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import TYPE_CHECKING

from lanec.base.json_values import Json
from lanec.weights.text_files import bundled

from ..probes import (
    ANSWER,
    ARGUMENTS,
    IDS,
    QUESTION,
    TAG,
    THOUGHT,
    TOOLS,
    after_question,
    answering,
    attempt,
    calling,
    common_start,
    once_for_each,
    until_end,
)
from .effort import switches_of

if TYPE_CHECKING:
    from ..tokenizer import Tokenizer

AS_PART, INLINE = "as a part of the content", "in the content"  # the other ways in which a template takes a thought


class Place(Enum):
    """Where a prompt leaves the assistant's turn."""

    START = auto()  # a thought may begin
    THOUGHT = auto()  # one has just been opened
    MID_THOUGHT = auto()
    AFTER_THOUGHT = auto()
    MID_ANSWER = auto()


@dataclass(frozen=True)
class Thoughts:
    """A turn is: opening THOUGHT closing, an answer's opening, ANSWER, an answer's closing. Each may be absent."""

    opening: str = ""  # with the whitespace that the template writes
    closing: str = ""
    answer_openings: tuple[str, ...] = ()
    answer_closings: tuple[str, ...] = ()
    channels: bool = False  # whether `closing` starts a new message, and so can end an answer too
    field: str | None = None  # how the template takes an earlier thought: a message's key, AS_PART or INLINE
    in_template: bool = True  # if not, only the vocabulary has the markers

    def place_after(self, prompt: str) -> Place:
        ending = prompt.rstrip()
        if self.opening and ending.endswith(self.opening.strip()):
            return Place.THOUGHT
        closed = self.closing and ending.endswith(self.closing.strip())
        if closed and (not self.channels or ending.removesuffix(self.closing.strip()).endswith(self.opening.strip())):
            return Place.AFTER_THOUGHT
        return Place.START

    def given_to(self, message: Json, thought: str) -> Json:
        """The assistant's message, with its thought where the template looks for it."""
        if self.field == AS_PART:
            text = [{"type": "text", "text": message["content"]}] * bool(message["content"])
            return message | {"content": [{"type": "thinking", "thinking": thought}, *text]}
        if self.field == INLINE:
            return message | {"content": self.opening + thought + self.closing + message["content"]}
        return message | {self.field or "reasoning_content": thought}


@once_for_each
def thoughts_of(tokenizer: Tokenizer) -> Thoughts:
    """A row of programs/reasoning.json comes first, then what the template writes, then a known pair of markers."""
    if not tokenizer.has_template:
        return Thoughts()
    known, source = bundled("reasoning.json"), tokenizer.template_source
    found = next(_written(tokenizer), Thoughts())
    if row := next((row for row in known["markers"] if row["when"] in source), None):
        given: Json = {key: tuple(x) if isinstance(x, list) else x for key, x in row.items() if key != "when"}
        return Thoughts(**given, field=found.field)
    if found.opening:
        return found
    for opening, closing in known["pairs"]:
        if closing in source or opening.strip() in source or closing in tokenizer.markers:
            pair = Thoughts(opening, closing, field=found.field, in_template=closing in source or opening in source)
            if found.field:
                return pair
            inline = replace(pair, field=INLINE)
            return inline if _keeps_only_the_newest(tokenizer, inline) else pair
    return found


def _keeps_only_the_newest(tokenizer: Tokenizer, way: Thoughts) -> bool:
    """Whether the template writes a thought that led to a call, and drops it once the user has spoken again."""
    result = {"role": "tool", "tool_call_id": IDS[0], "content": "x"}
    turns = [QUESTION, way.given_to(calling(ARGUMENTS), THOUGHT), result]
    later = attempt(tokenizer, [*turns, answering(), QUESTION], TOOLS)
    return THOUGHT in attempt(tokenizer, turns, TOOLS) and ANSWER in later and THOUGHT not in later


def _written(tokenizer: Tokenizer) -> Iterator[Thoughts]:
    """Some templates write a thought only before a call, or only while reasoning is switched on."""
    source, on = tokenizer.template_source, switches_of(tokenizer).variables("high")
    fields = [field for field in bundled("reasoning.json")["fields"] if field in source]
    for field in [*fields, *[AS_PART] * ("thinking" in source)]:
        way = Thoughts(field=field)
        answered, called = (
            after_question(attempt(tokenizer, [QUESTION, way.given_to(message, THOUGHT)], tools, False, **on))
            for message, tools in ((answering(), None), (calling(ARGUMENTS), TOOLS))
        )
        # A template that knows no parts prints their list.
        if THOUGHT in answered + called and f"'{THOUGHT}'" not in answered + called:
            yield _around(tokenizer, way, answered, called)


def _around(tokenizer: Tokenizer, way: Thoughts, answered: str, called: str) -> Thoughts:
    """`answered` and `called` are turns with a thought, and then an answer or a call."""
    switches = switches_of(tokenizer)
    on, off = (after_question(attempt(tokenizer, [QUESTION], **switches.variables(x))) for x in ("high", "none"))
    before, _, after = (answered if THOUGHT in answered else called).partition(THOUGHT)
    header = on.removeprefix(after_question(attempt(tokenizer, [QUESTION], None, False))).strip()
    opening = before.removeprefix(on) if before.startswith(on) else ""
    if not opening.strip():  # the prompt opens it
        last = re.search(rf"(?:{TAG})[^<\[]*\Z", before)
        differing = before.removeprefix(common_start(before, off))
        opening = differing if len(differing.strip()) > len(last[0] if last else "") else last[0] if last else ""
    before_answer, _, ending = answered.rpartition(THOUGHT)[2].partition(ANSWER)
    channels = bool(header) and header in before_answer and THOUGHT in answered
    if THOUGHT not in answered:
        first = re.match(rf"\s*(?:{TAG})", after)
        closing, answer_opening = first[0] if first else "", before_answer.removeprefix(common_start(before_answer, on))
    else:
        closing = common_start(before_answer, called.partition(THOUGHT)[2])
        if channels:
            closing = "".join(before_answer.partition(header)[:2])
        elif not closing.strip() or not before_answer.removeprefix(closing).strip():
            closing = before_answer
        answer_opening = before_answer.removeprefix(closing)
    if not (opening.strip() and closing.strip()):
        return way
    whole = until_end(ending, tokenizer)
    whole *= channels or whole != ending  # without an end token, nothing tells the answer's closing from the turn's
    shared = common_start(whole, called.partition(THOUGHT + before_answer)[2])  # calls may come between its parts
    openings, closings = (
        tuple(filter(None, map(str.strip, texts))) for texts in ([answer_opening], [shared, whole.removeprefix(shared)])
    )
    return Thoughts(opening, closing, openings, closings, channels, way.field)
