"""The assistant's next turn in a chat: its prompt, the constraint on it, and the reader of what it writes."""

from __future__ import annotations

import secrets
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from lanec.base.errors import FieldError, Notice
from lanec.base.json_values import Json, check_nesting

from .constraints import Constraint, constraint_for, json_rule
from .continuation import next_turn
from .conversation import VARIABLES, Messages, Tools
from .history import checked_messages, fitted
from .image_marks import with_image_parts, with_image_places
from .lark import Lark
from .reader import TurnReader
from .reasoning.effort import check_effort, switches_of
from .reasoning.markers import Place, Thoughts, thoughts_of
from .tokenizer import Tokenizer
from .tool_calls.definitions import read_tool_choice, read_tools
from .tool_calls.dialect import dialect_of
from .tool_calls.grammar import call_rules
from .tool_calls.prompt import listed_tools, with_tools
from .tool_calls.syntax import PLAIN

ToolChoice = str | Mapping[str, Any]
OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")


class Turn:
    """The arguments are those of the chat API. An answer that calls no tool must fit `json_schema`. With `guided`, the
    caller has a constraint of its own, which starts at the first token.

    Call `prompt` first. Without that, the turn is a plain completion, in which nothing is reasoning.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        tools: Tools,
        tool_choice: ToolChoice = "auto",
        *,
        parallel_tool_calls: bool = True,
        json_schema: Mapping[str, Any] | str | None = None,
        reasoning_effort: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        guided: bool = False,
    ) -> None:
        functions, (mode, names) = read_tools(() if tools is None else tools), read_tool_choice(tool_choice)
        check_effort(reasoning_effort)
        self._tokenizer, self._schema, self._effort = tokenizer, json_schema, reasoning_effort
        self._variables = _checked_variables(chat_template_kwargs)
        self._continues, self._guided = continue_final_message, guided
        self.has_tools = tools is not None
        self._offered = [] if mode == "none" else functions
        self.callable = [function for function in self._offered if names is None or function.name in names]
        self._required, self._parallel = mode in ("required", "named"), parallel_tool_calls and mode != "named"
        if self._required and not self.callable:
            raise FieldError("tool_choice", "`tool_choice` asks for a tool that is not in `tools`")
        strict = any(function.strict for function in self.callable) or len(self.callable) < len(self._offered)
        self._constrained = self._required or strict or not self._parallel or json_schema is not None
        self._syntax = dialect_of(tokenizer).syntax if self.callable else PLAIN
        self._thoughts, self._place = Thoughts(), Place.MID_ANSWER

    @property
    def reader(self) -> Callable[[], TurnReader]:
        """Makes one answer's reader. Unlike a method, it keeps no `json_schema` alive while a request waits."""
        schemas = {function.name: function.parameters for function in self.callable}
        return partial(TurnReader, self._thoughts, self._place, self._syntax, schemas, self._constrained)

    @property
    def is_plain(self) -> bool:
        """Whether all that the model writes is the answer's text."""
        return not (self.callable or self._thoughts.closing or self._thoughts.answer_openings)

    def prompt(
        self, messages: Messages, limit: int | None = None, after: Sequence[int] = (), parts: bool = False
    ) -> list[int]:
        """The ids of a conversation, or of its next turns `after` earlier ids. More than `limit` raise `TooLong`.
        With `parts`, the template is given lists of content parts as they are."""
        messages, tools = checked_messages(messages, parts), listed_tools(self._offered)
        if self._continues and (messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1] or after):
            cause = "the last message must be the assistant's, without tool calls, in a whole conversation"
            raise FieldError.unusable("continue_final_message", cause)
        messages[-1][VARIABLES] = self._variables
        if after:
            ids = next_turn(self._tokenizer, after, messages, limit, tools, self.write)
        else:
            ids = self._tokenizer.chat(messages, tools, limit=limit, write=self.write)
        if tools and not dialect_of(self._tokenizer).lists_tools:
            notice = "the chat template does not list tools, so the prompt describes the tools"
            warnings.warn(notice, Notice, stacklevel=2)
        return ids

    def write(self, messages: Messages, tools: Tools) -> str:
        """A `Writer` of checked messages, so the markers that it adds count as the template's do."""
        last = dict(messages[-1])
        variables = last.pop(VARIABLES, self._variables)
        return self._write([*messages[:-1], last], tools, variables)

    def _write(self, messages: Messages, tools: Tools, variables: Json) -> str:
        text, self._place = (self._continued if self._continues else self._opened)(messages, tools, variables)
        self._thoughts = thoughts_of(self._tokenizer)
        return text

    def constraint(self, vocab_size: int, *, copies: int = 1, quick: bool = False) -> Constraint | None:
        """None if the model may write anything. The arguments are those of `constraint_for`."""
        compiled = partial(constraint_for, self._tokenizer, vocab_size, copies=copies, quick=quick)
        # The schema is compiled alone first, so that a fault in it is not blamed on the tools.
        alone = None if self._schema is None else compiled(json_schema=self._schema)
        calls = bool(self.callable and self._constrained)
        if not calls and (alone is None or not self._thoughts.closing or self._place is Place.MID_ANSWER):
            return alone
        lark, thoughts, place = Lark(self._tokenizer), self._thoughts, self._place
        rules = call_rules(lark, self._syntax, self.callable, self._parallel) if calls else []
        if self._required:
            answer = "calls"
        elif self._schema is None:  # on channels, a call is a message of its own
            answer = "calls | " + (lark.answer(thoughts, place, "words_free") if thoughts.channels else "text_or_calls")
        else:
            answer = "calls | " * calls + lark.answer(thoughts, place, "shaped")
            rules.append(f"shaped: {json_rule(self._schema)}")
        grammar = lark.turn(thoughts, place, [f"answer: {answer}", *rules])
        return compiled(grammar=grammar, force=True, name="tools" if calls else "json_schema")

    def _render(self, messages: Messages, tools: Tools, variables: Json, answer: bool = True) -> str:
        if not messages:
            raise FieldError.unusable("continue_final_message", "no message comes before the assistant's")
        tokenizer = self._tokenizer
        variables = (switches_of(tokenizer).variables(self._effort) if self._effort else {}) | variables
        turns, listed = with_tools(tokenizer, fitted(tokenizer, messages), tools)
        text = tokenizer.render(list(map(with_image_parts, turns)), listed, answer, variables)
        return with_image_places(tokenizer, text)

    def _opened(self, messages: Messages, tools: Tools, variables: Json) -> tuple[str, Place]:
        """Where no thought is wanted, and the template has no way to say so, the prompt ends with an empty one."""
        text, thoughts = self._render(messages, tools, variables), thoughts_of(self._tokenizer)
        place, switches = thoughts.place_after(text), self._effort == "none" and switches_of(self._tokenizer)
        unwanted = switches and variables.keys().isdisjoint([*switches.off, *switches.levels])
        if place is Place.START and switches and unwanted and thoughts.in_template and not switches.can_stop:
            text, place = text + thoughts.opening, Place.THOUGHT if thoughts.opening else place
        if place is Place.THOUGHT and (unwanted or self._guided):
            text, place = text + thoughts.closing, Place.AFTER_THOUGHT
        if self._guided and thoughts.channels:
            return text + "".join(thoughts.answer_openings[:1]), Place.MID_ANSWER
        return text, Place.MID_ANSWER if self._guided and place is Place.AFTER_THOUGHT else place

    def _continued(self, messages: Messages, tools: Tools, variables: Json) -> tuple[str, Place]:
        *earlier, last = messages
        thoughts, content, thought = thoughts_of(self._tokenizer), last["content"], last.get("reasoning_content", "")
        if not isinstance(content, str):
            raise FieldError.unusable("continue_final_message", "the last message's `content` must be a string")
        opening = thoughts.opening.strip()
        begun = bool(opening) and content.lstrip().startswith(opening) and thoughts.closing.strip() not in content
        if begun or (opening and thought and not content):
            text = self._render(earlier, tools, variables)
            if thoughts.place_after(text) is Place.THOUGHT:
                text = text.rstrip().removesuffix(opening)
            written = content.lstrip() if begun else thoughts.opening + thought
            return text + written, Place.THOUGHT if written.strip() == opening else Place.MID_THOUGHT
        if not content:
            return self._opened(earlier, tools, variables)
        end = secrets.token_hex(8)  # templates trim a message, and a last space matters here
        marked = [*earlier, {**last, "content": content + end}]
        text, found, _ = self._render(marked, tools, variables, answer=False).partition(end)
        if not found:
            raise FieldError.unusable("continue_final_message", "the chat template leaves that message out")
        if thoughts.place_after(head := text.removesuffix(content.lstrip())) is Place.THOUGHT:
            text = head + thoughts.closing + content
        return text, Place.MID_ANSWER


def _checked_variables(given: object) -> Json:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise FieldError.unusable("chat_template_kwargs", "it must be an object, of variables by name")
    for name in given.keys() & OWN_VARIABLES:
        raise FieldError.unusable("chat_template_kwargs", f"`{name}` comes from the request itself")
    check_nesting(given, "`chat_template_kwargs`")
    return dict(given)
