"""A chat's messages, and what a template writes after an answer, found without the messages that came before it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lanec.base.errors import Error

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | None
Writer = Callable[[Messages, Tools], str]  # renders a chat as text
VARIABLES = "chat_template_kwargs"  # they travel in the last message, so that their text stays text as its does
MESSAGE_FORM = 'give a list such as [{"role": "user", "content": "Hello"}]'
QUESTION, ANSWER = "probequestion", "probeanswer"
WHOLE_CHAT = "give the whole conversation to a new sequence"


class Runaway(Error):
    """A chat template has passed a limit of its sandbox."""


def check_messages(messages: Messages) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise Error("a chat needs a list of at least one message", MESSAGE_FORM)
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise Error(f"message {index} has no `role`", MESSAGE_FORM)
        if not isinstance(message.get("content"), str | list) and not message.get("tool_calls"):
            raise Error(f"message {index} has no text as its `content`", MESSAGE_FORM)


def from_answer(render: Writer, ends: Sequence[str], messages: Messages, tools: Tools) -> str:
    """The conversation from ANSWER on, which stands for the answer so far. `ends` are the end tokens' texts."""
    check_messages(messages)
    question: dict[str, Any] = {"role": "user", "content": QUESTION}
    earlier = [question, {"role": "assistant", "content": ANSWER}]
    if messages[0]["role"] == "tool":
        _, found, after = render([question, _calls_for(messages), *messages], tools).partition(ANSWER)
        if places := [after.index(end) for end in ends if end and end in after]:
            return ANSWER + after[min(places) :]  # the model has written the whole call, up to an end token
        if found:
            raise Error("the chat template ends a tool call with no end token, so it cannot be continued", WHOLE_CHAT)
    before, found, after = render([*earlier, *messages], tools).partition(ANSWER)
    if not found:
        raise Error("the chat template leaves out earlier answers, so a chat cannot be continued", WHOLE_CHAT)
    instructs = any(message["role"] in ("system", "developer") for message in messages)
    if instructs and not render([*earlier, question], tools).startswith(before):
        raise Error("the chat template moves a system message to the start, which the sequence has passed", WHOLE_CHAT)
    return found + after


def _calls_for(messages: Messages) -> dict[str, Any]:
    """The turn that asked for these results. Some templates name the tool again in its result."""
    results = [message for message in messages if message["role"] == "tool"]
    calls = [
        {
            "id": result.get("tool_call_id", "probeid01"),
            "type": "function",
            "function": {"name": result.get("name", "tool"), "arguments": {"a": ANSWER}},
        }
        for result in results
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}
