"""The grammar, in llguidance's Lark, of an answer whose tool calls must be right."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..constraints import JSON_LAYOUT, json_rule
from ..tokenizer import Tokenizer
from .definitions import Function
from .syntax import ID, PIECE, Syntax


def call_grammar(
    syntax: Syntax,
    functions: Sequence[Function],
    tokenizer: Tokenizer,
    required: bool,
    parallel: bool,
    schema: Mapping[str, Any] | str | None,
) -> str:
    """Unless calls are `required`, the answer may be JSON that fits `schema` instead, or with none, any text."""
    markers = {text: token for text, token in tokenizer.markers.items() if token not in tokenizer.end_tokens}
    opening, middle, between, closing = (
        literal(text, markers) for text in (syntax.opening, syntax.middle, syntax.between or "", syntax.closing)
    )
    choices = (f"{json.dumps(function.name)} {middle} arguments{index}" for index, function in enumerate(functions))
    rules = [f"arguments{index}: {arguments_rule(function)}" for index, function in enumerate(functions)]
    rules += [
        f"call: {' | '.join(choices)}",
        f"calls: call {f'({between} call)*' if parallel and between else ''} {closing}",
    ]
    if required:
        rules += [f"start: {opening} calls"]
    elif schema is not None:
        rules += [f"start: {opening} calls | shaped", f"shaped: {json_rule(schema)}"]
    else:
        rules += after_any_text(syntax.opening, markers)
    return "\n".join(["%llguidance {}", *rules])


def after_any_text(opening: str, markers: Mapping[str, int]) -> list[str]:
    """The first tag of the opening commits the model to a call; if it has no tag, all of it does."""
    first = PIECE.findall(opening)[0]
    trigger = first if len(first) > 1 else opening
    rest = f"{literal(opening.removeprefix(trigger), markers)} calls"
    others = ",".join(str(token) for text, token in markers.items() if text != trigger)
    rules = [r"TEXT: /(.|\n)*/", f"marked: (TEXT <[{others}]>)*" if others else 'marked: ""']
    if trigger in markers:
        return [*rules, f"start: marked TEXT ({literal(trigger, markers)} {rest})?"]
    return [*rules, f"head[lazy]: TEXT {json.dumps(trigger)}", f"start: marked (TEXT | head {rest})"]


def arguments_rule(function: Function) -> str:
    """Without `strict`, keywords that llguidance lacks are passed over."""
    layout = JSON_LAYOUT | {"lenient": not function.strict}
    return json_rule({**function.parameters, "type": "object", "x-guidance": layout})


def literal(text: str, markers: Mapping[str, int]) -> str:
    """Markers are written as their own tokens, as the model learnt them."""
    special = {marker: f"<[{token}]>" for marker, token in markers.items() if marker in text} | {ID: "/[a-zA-Z0-9]{9}/"}
    parts = re.split(f"({'|'.join(map(re.escape, sorted(special, key=len, reverse=True)))})", text)
    return " ".join(special.get(part) or json.dumps(part, ensure_ascii=False) for part in parts if part)
