"""The grammar, in llguidance's Lark, of tool calls that must be right."""

from __future__ import annotations

from collections.abc import Sequence

from lanec.base.json_values import Json

from ..constraints import JSON_LAYOUT, json_rule
from ..lark import SPACE, Lark
from .definitions import Function
from .schemas import Schema
from .syntax import ID, INDEX, KEY_AGAIN, KIND, NAME_AGAIN, START, Keywords, Syntax, Tags

HOLES = {ID: "/[a-zA-Z0-9]{9}/", INDEX: "/[0-9]{1,3}/", KIND: "/[a-z]{1,8}/", START: '""'}
ANY_KEY = "/[A-Za-z0-9_]{1,64}/"


def call_rules(lark: Lark, syntax: Syntax, functions: Sequence[Function], parallel: bool) -> list[str]:
    """Defines `calls`; `words_free`, which is any text; and `text_or_calls`, in which calls may follow that."""
    rules, firsts, calls = _text_rules(lark, syntax.arguments), [], []
    for index, function in enumerate(functions):
        rule, head = f"arguments{index}", function.name + syntax.middle.replace(NAME_AGAIN, function.name)
        if syntax.arguments:
            rules += _argument_rules(lark, syntax.arguments, function, rule, syntax.sorts)
        else:
            rules.append(f"{rule}: {_json({**function.parameters, 'type': 'object'}, function)}")
        # The lexer never backs up, so the opening and the name are one terminal: another may start as they do.
        firsts.append(f"{lark.literal(syntax.opening.lstrip() + head, HOLES)} {rule}")
        calls.append(f"{lark.literal(head, HOLES)} {rule}")
    more = f"({lark.literal(syntax.between, HOLES)} call)*" if parallel and syntax.between else ""
    openings = [opening.lstrip() for opening in syntax.openings if opening != START]
    return [
        *rules,
        f"call: {' | '.join(calls)}",
        f"later: {more} {lark.literal(syntax.closing, HOLES) or HOLES[START]}",
        f"calls: {SPACE * syntax.opening[0].isspace()} ({' | '.join(firsts)}) later",
        *lark.up_to("words", openings or [syntax.middle], HOLES),
        "text_or_calls: words_free" + " | words call later" * bool(openings),
    ]


def _json(schema: Json, function: Function) -> str:
    """Without `strict`, keywords that llguidance lacks are passed over."""
    return json_rule({**schema, "x-guidance": JSON_LAYOUT | {"lenient": not function.strict}})


def _text_rules(lark: Lark, style: Tags | Keywords | None) -> list[str]:
    """Defines `bare`: a string without escapes, and what ends it."""
    ending = style.after_value.partition(KEY_AGAIN)[0].lstrip() if isinstance(style, Tags) else style and style.quote
    return lark.up_to("bare", [ending]) if ending else []


def _argument_rules(lark: Lark, style: Tags | Keywords, function: Function, name: str, sorts: bool) -> list[str]:
    """The arguments come in one order. Rule `name`_i has those from i on, and `name`_i_more, where one has
    come already."""
    schema = Schema(function.parameters, function.parameters)
    separator = style.separator if isinstance(style, Keywords) else ""
    keys = list(dict.fromkeys([*schema.properties, *schema.required]))
    keys = sorted(keys, key=str.lower) if sorts else keys
    if not keys and all(option.get("additionalProperties", True) for option in schema.options):
        first, later = (_argument(lark, style, x, None, schema.of_key(""), function) for x in ("", separator))
        return [f"{name}: ({first} ({later})*)?" if not (isinstance(style, Tags) and style.nests) else f'{name}: ""']
    rules = [f"{name}: {name}_0", f'{name}_{len(keys)}: ""', f'{name}_{len(keys)}_more: ""']
    for index, key in enumerate(keys):
        for suffix, before in (("", ""), ("_more", separator)):
            argument = _argument(lark, style, before, key, schema.of_key(key), function)
            skipped = "" if key in schema.required else f" | {name}_{index + 1}{suffix}"
            rules.append(f"{name}_{index}{suffix}: {argument} {name}_{index + 1}_more{skipped}")
    return rules


def _argument(
    lark: Lark, style: Tags | Keywords, before: str, key: str | None, schema: Schema, function: Function
) -> str:
    """A value is JSON, unless it is a string that can be held to its schema as the model would write it."""
    named, holes = (key, HOLES) if key is not None else (KEY_AGAIN, HOLES | {KEY_AGAIN: ANY_KEY})
    if isinstance(style, Tags):
        head = style.before_key + named + style.after_key
        start, end = head.replace(KIND, style.text_kind), style.after_value.replace(KEY_AGAIN, named)
        after_bare, after_json = end[len(style.after_value.partition(KEY_AGAIN)[0]) :], end
    else:
        head = before + named + style.assign
        start, end, after_bare, after_json = head + style.quote, style.quote, "", ""
    if end and schema.takes_any_text:
        null = isinstance(style, Keywords) and "null" in schema.kinds
        bare = f"{lark.literal(start, holes)} bare {lark.literal(after_bare)}"
        return f'({bare} | {lark.literal(head, holes)} "null")' if null else bare
    if end and schema.texts:
        return f"({' | '.join(lark.literal(start + text + end, holes) for text in schema.texts)})"
    is_flag = schema.given.get("type") == "boolean" and not schema.given.keys() & {"enum", "const"}
    value = '("true" | "false" | "True" | "False")' if is_flag else _json(schema.alone(), function)
    return f"{lark.literal(head, holes)} {value} {lark.literal(after_json)}"
