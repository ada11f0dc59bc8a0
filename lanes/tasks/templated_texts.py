"""Texts that go through a template before a decoder embeds or reranks them."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from lanec.base.errors import Error

from ..text.conversation import Messages, Tools
from ..text.limits import TooLong, within

if TYPE_CHECKING:
    from ..text.tokenizer import Tokenizer

CHAT = "chat"  # as `pooling.template`: the tokenizer's chat template
FIELD = re.compile(r"\{(query|document|prompt)\}")
PROBES = ("\ue000", "\ue001")  # characters for private use, which no template holds


class TextTemplate:
    """The prompt is a system message. A pair has the roles `query` and `document`, and a single text has `user`."""

    def __init__(self, tokenizer: Tokenizer, template: object, prompt: str, is_pair: bool) -> None:
        if not isinstance(template, str):
            raise Error(f"`pooling.template` cannot be {type(template).__name__}", f"give `{CHAT}`, or a text")
        self._tokenizer, self._template, self._prompt = tokenizer, template, prompt
        self._roles = ("query", "document") if is_pair else ("user",)
        written = self._write(self._messages(PROBES), None)
        if not all(probe in written for probe in PROBES[: len(self._roles)]):
            hint = "set `pooling.template` to a text with `{query}` and `{document}`"
            raise Error("this model's template leaves out the text that it is given", hint)
        if prompt and template != CHAT and "{prompt}" not in template:
            raise Error("this model's template has no place for a prompt", "put `{prompt}` into `pooling.template`")

    def ids(self, texts: tuple[str, ...], limit: int) -> list[int]:
        """Raises `TooLong`. Only the template writes markers, as in a chat."""
        return within(self._tokenizer.written(self._write, self._messages(texts), None, limit), limit)

    def cut_ids(self, texts: tuple[str, ...], limit: int, kept: Callable[[int], slice]) -> list[int]:
        """The longest texts that fit with all of the template. The longer is cut first, to `kept(characters)`."""
        best, low, high = self.ids(("",) * len(texts), limit), 0, max(map(len, texts))
        while low < high:
            middle = min((low + high + 1) // 2, 2 * low + 4 * limit)  # so that little of a huge text is read
            try:
                best, low = self.ids(tuple(text[kept(middle)] for text in texts), limit), middle
            except TooLong:
                high = middle - 1
        return best

    def _messages(self, texts: tuple[str, ...]) -> Messages:
        turns = [("system", self._prompt)] * bool(self._prompt) + list(zip(self._roles, texts, strict=False))
        return [{"role": role, "content": content} for role, content in turns]

    def _write(self, messages: Messages, tools: Tools) -> str:
        if self._template == CHAT:
            return self._tokenizer.render(messages, answer=False)
        fields = {{"system": "prompt", "user": "document"}.get(m["role"], m["role"]): m["content"] for m in messages}
        return FIELD.sub(lambda found: fields.get(found[1], ""), self._template)
