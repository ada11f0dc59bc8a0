"""Renders chat templates. They come with the weights, so they run in a sandbox."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from lanec.base.errors import Error
from lanec.weights.text_files import bundled

from .conversation import Messages, Runaway, Tools, check_messages
from .sandbox import OverLimit, Sandbox, render_limited

SKIP_TEMPLATE = "a plain prompt (`--raw`) does not use the template"


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 - jinja2 declares it as an instance variable

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def raise_exception(message: str) -> NoReturn:
    raise Error(f"the chat template refuses these messages: {message}", SKIP_TEMPLATE)


def strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def tojson(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Unlike jinja2's own filter, this leaves HTML characters and the order of keys alone."""
    return json.dumps(list(value) if isinstance(value, Iterator) else value, ensure_ascii=ensure_ascii, **layout)


@lru_cache(maxsize=8)
def compiled(source: str) -> Template:
    extensions = [GenerationTag, loopcontrols]
    sandbox = Sandbox({"tojson": tojson}, trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    return sandbox.limited(source, {"raise_exception": raise_exception, "strftime_now": strftime_now})


def render(source: str, messages: Messages, names: Mapping[str, Any], tools: Tools = None, answer: bool = True) -> str:
    check_messages(messages)
    given = {"messages": list(messages), "tools": tools, "add_generation_prompt": answer}
    for row in bundled("toolcalls.json")["variables"]:
        if row["when"] in source:
            names = {row["tools"]: tojson(tools or [], indent=2), row["date"]: strftime_now("%b %d %Y"), **names}
    try:
        return render_limited(compiled(source), {"documents": None, **names, **given})
    except Error:
        raise
    except OverLimit as fault:
        raise Runaway(f"the chat template {fault}", SKIP_TEMPLATE) from None
    except TemplateSyntaxError as fault:
        raise Error(f"line {fault.lineno} of the chat template is invalid: {fault.message}", SKIP_TEMPLATE) from None
    except Exception as fault:  # a template is a program, and can fail in any way
        raise Error(f"the chat template failed: {type(fault).__name__}: {fault}", SKIP_TEMPLATE) from None
