"""Regular expressions for the parts of a call, in text that is still coming."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from ..probes import common_end
from .syntax import ID, INDEX, KIND, NAME_AGAIN, Keywords, Syntax, Tags

WORD = r"[\w.-]++"
HOLES = {ID: r"[\w.:-]*+", INDEX: r"\d++", NAME_AGAIN: WORD, KIND: r"(\w++)"}
NAME_KEYS, ARGUMENT_KEYS = ("name", "tool_name"), ("arguments", "parameters", "args")
FIRST_KEYS = (*NAME_KEYS, *ARGUMENT_KEYS, "type", "id", "tool_call_id")
IN_OBJECT = re.compile(rf'(.*?)\[?\s*(\{{[^{{}}]*"(?:{"|".join(NAME_KEYS)})":\s*")', re.DOTALL)


class Pattern(NamedTuple):
    whole: re.Pattern[str]
    begun: re.Pattern[str]  # matches an ending of the text that may yet become `whole`


class Head(NamedTuple):
    """What comes before a call's arguments; or before its JSON object, whose keys may come in any order."""

    syntax: Syntax
    pattern: Pattern
    usual: re.Pattern[str] | None = None  # such an object up to its arguments, if the name comes first


def atoms(literal: str) -> list[str]:
    """Models are loose about whitespace, so it is ignored."""
    return [HOLES.get(letter) or re.escape(letter) for letter in literal if not letter.isspace()]


def whole(steps: list[str]) -> str:
    return r"\s*+".join(steps)


def begun(steps: list[str]) -> str:
    return steps[0] + "".join(rf"\s*+(?:{step}|\Z)" for step in steps[1:]) + r"\s*+\Z"


def either(ways: Iterable[list[str]], then: str = "") -> Pattern:
    """`then` is a lookahead."""
    ways = list(ways)
    wholes = "|".join(map(whole, ways))
    return Pattern(re.compile(rf"(?:{wholes})\s*+{then}" if then else wholes), re.compile("|".join(map(begun, ways))))


@lru_cache(maxsize=256)
def tag_pattern(tag: str, then: str = "") -> Pattern:
    return either([atoms(tag)], then)


@lru_cache(maxsize=64)
def heads_of(syntax: Syntax, first: bool, exact: bool) -> list[Head]:
    """With `exact`, only what a grammar would have forced."""
    openings = list(syntax.openings)
    if not first and syntax.between:
        again = common_end(syntax.opening, syntax.between)
        openings.append(again if again.strip() else syntax.between)
    heads, openings = [], list(dict.fromkeys(openings))
    for opening in openings:
        if not exact and syntax.arguments is None and (found := IN_OBJECT.fullmatch(opening)):
            usual = re.compile(whole([*atoms(found[2]), f"({WORD})", *atoms(syntax.middle), ""]))
            lead = atoms(found[1])
            starts = ([*lead, *bracket, *atoms(f'{{"{key}":')] for key in FIRST_KEYS for bracket in ([r"\["], []))
            heads.append(Head(syntax, either(starts), usual))
            continue
        then = {Tags: r"(?=\S)", Keywords: ""}.get(type(syntax.arguments), r"(?=\{)")
        middles = (syntax.middle, *syntax.other_middles)
        heads.append(Head(syntax, either(([*atoms(opening), f"({WORD})", *atoms(x)] for x in middles), then)))
    return heads
