"""The grammar, in llguidance's Lark, of tool calls that must be right."""

from __future__ import annotations

import json
from collections.abc import Sequence

from ..constraints import JSON_LAYOUT, json_rule
from ..lark import Lark
from .definitions import Function
from .syntax import ID, Syntax

HOLES = {ID: "/[a-zA-Z0-9]{9}/"}


def call_rules(lark: Lark, syntax: Syntax, functions: Sequence[Function], parallel: bool) -> list[str]:
    """Defines `calls`, and `text_or_calls`: any text, which calls may follow."""
    opening, middle, between, closing = (
        lark.literal(text, HOLES) for text in (syntax.opening, syntax.middle, syntax.between or "", syntax.closing)
    )
    choices = (f"{json.dumps(function.name)} {middle} arguments{index}" for index, function in enumerate(functions))
    return [
        *(f"arguments{index}: {arguments_rule(function)}" for index, function in enumerate(functions)),
        f"call: {' | '.join(choices)}",
        f"opened: call {f'({between} call)*' if parallel and between else ''} {closing}",
        f"calls: {opening} opened",
        *lark.up_to("words", syntax.opening, HOLES),
        "text_or_calls: words_free | words opened",
    ]


def arguments_rule(function: Function) -> str:
    """Without `strict`, keywords that llguidance lacks are passed over."""
    layout = JSON_LAYOUT | {"lenient": not function.strict}
    return json_rule({**function.parameters, "type": "object", "x-guidance": layout})
