"""The tools of one request: its prompt, the constraint on its answer, and the reader of its calls."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from lanec.base.errors import FieldError, Notice

from ..constraints import Constraint, constraint_for
from ..continuation import next_turn
from ..conversation import Messages, Tools
from ..tokenizer import Tokenizer
from .definitions import read_tool_choice, read_tools
from .grammar import call_grammar
from .prompt import listed_tools, template_messages, write_chat
from .reader import CallReader
from .syntax import PLAIN, dialect_of

ToolChoice = str | Mapping[str, Any]


class ToolUse:
    """The arguments are those of OpenAI's chat API. An answer that calls no tool must fit `json_schema`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        tools: Tools,
        tool_choice: ToolChoice = "auto",
        *,
        parallel_tool_calls: bool = True,
        json_schema: Mapping[str, Any] | str | None = None,
    ) -> None:
        functions, (mode, name) = read_tools(() if tools is None else tools), read_tool_choice(tool_choice)
        self._tokenizer, self._schema = tokenizer, json_schema
        self._offered = [] if mode == "none" else functions
        self.callable = [function for function in self._offered if name in (None, function.name)]
        self._required, self._parallel = mode == "required", parallel_tool_calls and name is None
        if self._required and not self.callable:
            raise FieldError("tool_choice", "`tool_choice` asks for a tool that is not in `tools`")
        strict = any(function.strict for function in self.callable)
        self._constrained = self._required or strict or not self._parallel or json_schema is not None
        syntax = dialect_of(tokenizer).syntax if self.callable else PLAIN
        self._syntax = PLAIN if self._constrained and syntax.tags else syntax  # only JSON can be held to a schema
        # Makes one answer's reader. Unlike a method, it keeps no `json_schema` alive while a request waits.
        self.reader = partial(CallReader, self._syntax, {one.name: one.parameters for one in self.callable})

    def prompt(self, messages: Messages, limit: int | None = None, after: Sequence[int] = ()) -> list[int]:
        """The ids of a conversation, or of its next turns `after` earlier ids. More than `limit` raise `TooLong`."""
        dialect, messages, tools = dialect_of(self._tokenizer), template_messages(messages), listed_tools(self._offered)
        write = partial(write_chat, self._tokenizer, dialect, dialect.lead * self._required)
        if after:
            ids = next_turn(self._tokenizer, after, messages, limit, tools, write)
        else:
            ids = self._tokenizer.chat(messages, tools, limit=limit, write=write)
        if tools and not dialect.lists_tools:
            notice = "the chat template has no tool calls that can be read, so the prompt describes the tools"
            warnings.warn(notice, Notice, stacklevel=2)
        return ids

    def constraint(self, vocab_size: int, *, copies: int = 1, quick: bool = False) -> Constraint | None:
        """None if the model may write anything. The arguments are those of `constraint_for`."""
        compiled = partial(constraint_for, self._tokenizer, vocab_size, copies=copies, quick=quick)
        # The schema is compiled alone first, so that a fault in it is not blamed on the tools.
        alone = None if self._schema is None else compiled(json_schema=self._schema)
        if not (self.callable and self._constrained):
            return alone
        grammar = call_grammar(
            self._syntax, self.callable, self._tokenizer, self._required, self._parallel, self._schema
        )
        return compiled(grammar=grammar, force=True, name="tools")
