"""The error for a word that the grammar does not expect: what could have come, and the likely slip."""

from __future__ import annotations

from lanec.base.errors import Error

from .syntax import mistake, source_text
from .tokens import Word

# What a syntax error says could have come, in this order.
EXPECTED = {"COMMA": "`,`", "RPAR": "`)`", "RSQB": "`]`", "LBRACE": "`{`", "ELSE": "`else`"}
EXPECTED_ALONE = {"IN": "`in`", "LPAR": "`(`", "LSQB": "`[`"}
HABITS = {
    "def": "a function starts with `fn`",
    "elif": "write `else if`",
    "import": 'another file is brought in with `use "file.step"`',
    "is": "compare with `==` or `!=`, as in `x == none`",
    "lambda": "define the function with `fn`, and pass its name",
    "let": "a name is bound with `x = …` alone",
    "while": "loops run at compile time: `for i in range(n) { … }`",
}


def unexpected(word: Word, previous: Word, accepted: set[str]) -> Error:
    found = {"NEWLINE": "the end of the line", "$END": "the end of the text"}.get(word.type)
    message = f"expected {_in_words(accepted)}, but found {found or f'`{source_text(word.span)}`'}"
    return mistake(word.span, message, _way_out(word, previous, accepted))


def _in_words(accepted: set[str]) -> str:
    if "RETURN" in accepted:
        return "a statement"
    if "NUMBER" in accepted:
        return "a value"
    if "NAME" in accepted:
        return "a name"
    options = [text for kind, text in EXPECTED.items() if kind in accepted]
    if "NEWLINE" in accepted:
        options = ["the end of the line"]
    if "STAR" in accepted:
        options.insert(0, "an operator")
    elif "NEWLINE" not in accepted and "RPAR" not in accepted:
        options += [text for kind, text in EXPECTED_ALONE.items() if kind in accepted]
    return " or ".join(options)


def _way_out(word: Word, previous: Word, accepted: set[str]) -> str:
    if habit := HABITS.get(previous.value) or HABITS.get(word.value):
        return habit
    if previous == "replace" and "LPAR" in accepted:
        return "write `replace fn` or `replace layer`; a step is replaced by a later one of its name"
    if previous == "instance" and "STRING" in accepted:
        return 'an instance is named by a string: `instance "pass{i}" { … }`'
    if word == "=" and previous.value in ("+", "-", "*", "/", "&", "|", "^", "<<", ">>"):
        return f"write `x = x {previous} …`, or `x := x {previous} …` for a declared tensor"
    if word == previous.value and word in ("&", "|"):
        return "logic is written `and`, `or` and `not`"
    if word.type == "FROM" and "NEWLINE" in accepted:
        return "`from` and `= …` exclude each other, and only a `tensor` takes them"
    if word.type == "FOR" and "RSQB" in accepted:
        return "build a list in a loop: `xs = xs + [x]`"
    if word.type == "NEWLINE" and "NUMBER" in accepted:
        return "a line continues only inside `( )` or `[ ]`"
    if "LBRACE" in accepted:
        return "compare with `==`" if word == "=" else "a block stands between `{` and `}`"
    if accepted == {"LSQB"}:
        return "a tensor has its sizes in brackets: `tensor t[4, 8]`, or `tensor t[]` for a scalar"
    if "RETURN" in accepted:
        return "a statement is a binding, a write, a call, or starts with a word such as `tensor`, `fn` or `for`"
    return "look for something missing or left over just before this"
