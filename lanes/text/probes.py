"""A chat template's ways are learnt by having it write small conversations. These are the tools for that."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import wraps
from itertools import product, takewhile
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

from lanec.base.errors import Error
from lanec.base.json_values import Json

from .conversation import Messages, Runaway, Tools

if TYPE_CHECKING:
    from .tokenizer import Tokenizer

Learnt = TypeVar("Learnt")
TAG = r"<[^<>\s]*>|\[/?[A-Z_]+\]"
PIECE = re.compile(f"{TAG}|.", re.DOTALL)  # a tag is never cut in two

NAMES, IDS = ("probe_tool", "probe_other"), ("probeid01", "probeid02")
ARGUMENTS = {"probe_a": "probe_text", "probe_b": 731}
ANSWER, THOUGHT = "probe_answer", "probe_thought"
QUESTION = {"role": "user", "content": "probe_question"}
PROPERTIES = {key: {"type": kind, "description": "x"} for key, kind in (("probe_a", "string"), ("probe_b", "integer"))}
PARAMETERS = {"type": "object", "properties": PROPERTIES}
TOOLS = [{"type": "function", "function": {"name": x, "description": "x", "parameters": PARAMETERS}} for x in NAMES]


def once_for_each(learn: Callable[[Tokenizer], Learnt]) -> Callable[[Tokenizer], Learnt]:
    known: WeakKeyDictionary[Tokenizer, Learnt] = WeakKeyDictionary()

    @wraps(learn)
    def remembered(tokenizer: Tokenizer) -> Learnt:
        if tokenizer not in known:
            known[tokenizer] = learn(tokenizer)
        return known[tokenizer]

    return remembered


def attempt(tokenizer: Tokenizer, messages: Messages, tools: Tools = None, answer: bool = True, **names: Any) -> str:
    """The conversation as text, or "" if the template refuses it. Some work only with tools, or with thoughts."""
    thoughtful = [{"reasoning_content": "", **one} if one["role"] == "assistant" else one for one in messages]
    for turns, listed in product([messages, thoughtful], [tools] if tools else [None, TOOLS]):
        try:
            return tokenizer.render(turns, listed, answer, names)
        except Runaway:
            raise  # each further probe would take as long
        except Error:
            continue
    return ""


def answering(content: Any = ANSWER, **more: Any) -> Json:
    return {"role": "assistant", "content": content, **more}


def calling(*arguments: Any, ids: tuple[str, ...] = IDS) -> Json:
    """An assistant's message with a call for each of `arguments`."""
    functions = ({"name": name, "arguments": given} for name, given in zip(NAMES, arguments, strict=False))
    calls = [{"id": id, "type": "function", "function": one} for id, one in zip(ids, functions, strict=False)]
    return answering("", tool_calls=calls)


def after_question(text: str) -> str:
    return text.rpartition(QUESTION["content"])[2]


def until_end(text: str, tokenizer: Tokenizer) -> str:
    """As much of the text as a model would give: what comes before an end token."""
    for token in tokenizer.end_tokens:
        if end := tokenizer.token_bytes(token, None).decode(errors="replace"):
            text = text.partition(end)[0]
    return text


def common_start(a: str, b: str) -> str:
    return "".join(_common(PIECE.findall(a), PIECE.findall(b)))


def common_end(a: str, b: str) -> str:
    return "".join(_common(PIECE.findall(a)[::-1], PIECE.findall(b)[::-1])[::-1])


def _common(a: list[str], b: list[str]) -> list[str]:
    return [piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))]
