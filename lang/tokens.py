"""Text to words: each with its place, with brackets matched and only the line ends that close a statement."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from lark import Token, UnexpectedCharacters

from lanec.base.errors import Error, Span

from .limits import MAX_NESTING
from .syntax import mistake

CLOSERS = {"(": ")", "[": "]", "{": "}"}
UNDECODED = "\N{REPLACEMENT CHARACTER}"
STRAY_HINTS = {
    "!": "logic is written `and`, `or` and `not`",
    ";": "put each statement on its own line",
    "\\": "a line continues only inside `( )` or `[ ]`",
    "?": "write `a if c else b` for a choice, and `a ?? b` for a default",
    "“”‘’`": 'strings stand between plain quotes: "text"',
}


class Word(Token):
    """A token that knows its place."""

    span: Span


class Page:
    """The text being read: a whole file, or the expression between a string's braces."""

    def __init__(self, text: str, file: str, inside: Span | None = None) -> None:
        self.text, self.file, self.inside = text, file, inside
        self.lines = text.split("\n")

    def span(self, line: int, column: int, width: int) -> Span:
        if self.inside:
            return self.inside._replace(column=self.inside.column + column - 1, width=width)
        return Span(self.file, line, column, width, self.lines[line - 1])

    def end(self) -> Word:
        word = Word("$END", "")
        word.span = self.span(len(self.lines), len(self.lines[-1]) + 1, 1)
        return word


def words(tokens: Iterable[Token], page: Page) -> list[Word]:
    """The whole page is matched first: an unclosed bracket would otherwise be blamed on the line after it."""
    kept: list[Word] = []
    opened: list[Word] = []
    for word in _placed(tokens, page):
        if word.type == "NEWLINE" and opened and opened[-1] != "{":
            continue
        if word.type in ("ELSE", "LBRACE", "NEWLINE") and kept and kept[-1].type == "NEWLINE":
            line_end = kept.pop()
            word = line_end if word.type == "NEWLINE" else word
        if kept and kept[-1].type == "DOT" and word.isidentifier():
            word.type = "NAME"  # a config key may be written like a keyword
        _match(word, opened)
        kept.append(word)
    if opened:
        raise _unclosed(opened[-1])
    return kept


def _placed(tokens: Iterable[Token], page: Page) -> Iterator[Word]:
    try:
        for token in tokens:
            assert token.line and token.column
            word = Word(token.type, token.value)
            word.span = page.span(token.line, token.column, len(token))
            if UNDECODED in word:
                raise _stray(UNDECODED, word.span)
            yield word
    except UnexpectedCharacters as error:
        raise _stray(error.char, page.span(error.line, error.column, 1)) from None


def _match(word: Word, opened: list[Word]) -> None:
    if word.value in CLOSERS:
        opened.append(word)
        if len(opened) > MAX_NESTING:
            raise too_deep(word.span)
    elif word.value in (")", "]", "}"):
        if not any(CLOSERS[opener.value] == word for opener in opened):
            hint = f"`{opened[-1]}` is closed by `{CLOSERS[opened[-1].value]}`" if opened else "remove it"
            raise mistake(word.span, f"this `{word}` closes nothing", hint)
        if CLOSERS[opened[-1].value] != word:
            raise _unclosed(opened[-1])
        opened.pop()


def too_deep(span: Span) -> Error:
    return mistake(span, "this nests too deeply", f"the limit is {MAX_NESTING} levels; give the inner parts names")


def _unclosed(opener: Word) -> Error:
    return mistake(opener.span, f"this `{opener}` is never closed", f"add the `{CLOSERS[opener.value]}` that ends it")


def _stray(character: str, span: Span) -> Error:
    if character == UNDECODED:
        return mistake(span, "this is not UTF-8 text", "save the file as UTF-8")
    if character in "\"'":
        return mistake(span, "this string is never closed", f"end it with `{character}` on the same line")
    shown = f"`{character}`" if character.isprintable() else f"the character U+{ord(character):04X}"
    hint = next((hint for group, hint in STRAY_HINTS.items() if character in group), "remove it")
    return mistake(span, f"{shown} is not part of the language", hint)
