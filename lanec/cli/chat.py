"""The chat that `lanec run` starts on a terminal, and how it shows an answer."""

import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from time import perf_counter
from typing import Any

from lanec.base.errors import Error
from lanec.base.units import counted
from lanec.lanes.engine.generation import Generation
from lanec.tools.chat import Chat

from .output import say, stream

CUT_SHORT = {"length": "stopped at the limit of `-n`", "context": "stopped because the context is full"}
HELP = """Enter sends a message. Alt-Enter, or \\ before Enter, starts a new line. Pasted text keeps its lines.
Up and Down bring back earlier messages, and Ctrl-R searches them.
Ctrl-C stops an answer.
/clear  starts afresh
/help   shows this
/exit   leaves, as Ctrl-D does"""


def converse(chat: Chat, options: dict[str, Any]) -> None:
    say("Type a message, or /help. Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D leaves.")
    for message in _messages():
        match message.strip():
            case "/exit":
                return
            case "/clear":
                chat.clear()
            case "/help":
                say(HELP)
            case "":
                pass
            case _:
                _answer(chat, message, options)


def _answer(chat: Chat, message: str, options: dict[str, Any]) -> None:
    try:
        with chat.answer(message, **options) as (generation, pieces):
            began = perf_counter()
            show_answer(pieces)
        report(generation, perf_counter() - began)
    except KeyboardInterrupt:
        say("")
    except Error as error:
        say(f"error: {error}")


def show_answer(pieces: Iterable[tuple[str, str]]) -> None:
    """Pieces are pairs of reasoning and text. The reasoning goes to stderr, dimmed, and the text to stdout."""
    pieces, first = iter(pieces), ""

    def thought() -> Iterator[str]:
        nonlocal first
        for reasoning, first in pieces:
            yield reasoning
            if first:
                return

    def text() -> Iterator[str]:
        for reasoning, words in pieces:
            _dimmed(reasoning)  # a model with channels may think again
            yield words

    thoughts = filter(None, thought())
    if start := next(thoughts, None):
        stream(chain([start], thoughts), _dimmed)
    stream(filter(None, chain([first], text())))


def _dimmed(text: str) -> None:
    if text:
        say(f"\x1b[2m{text}\x1b[22m" if sys.stderr is not None and sys.stderr.isatty() else text, end="")


def report(generation: Generation, seconds: float) -> None:
    """The rate of new tokens counts all the time after the prompt, printing too."""
    parts = [f"{counted(generation.prompt_tokens, 'prompt token')}", f"{len(generation.tokens):,} new"]
    if generation.prefill_seconds:
        parts[0] += f" at {generation.prompt_tokens / generation.prefill_seconds:,.1f}/s"
    if generation.decode_seconds:
        parts[1] += f" at {generation.decode_steps / (seconds - generation.prefill_seconds):,.1f}/s"
    if generation.finish in CUT_SHORT:
        parts.append(CUT_SHORT[generation.finish])
    say(f"[{'; '.join(parts)}]")


def _messages() -> Iterator[str]:
    read = _editor() if any(stream and stream.isatty() for stream in (sys.stdout, sys.stderr)) else _unedited
    while True:
        try:
            yield read()
        except EOFError:
            return


def _unedited() -> str:
    """With all output redirected, there is no screen to edit on."""
    say("> ", end="")
    try:
        return input()
    except UnicodeDecodeError:
        say(f"error: that line is not {sys.stdin.encoding} text\n  = set LANG to match the terminal")
        return ""


def _editor() -> Callable[[], str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.filters import is_searching
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
    from prompt_toolkit.output import create_output

    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.char_before_cursor == "\\":
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    output = create_output(always_prefer_tty=True)
    return PromptSession[str]("> ", multiline=True, key_bindings=keys, output=output).prompt
