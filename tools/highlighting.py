"""The Pygments lexer. `pyproject.toml` registers it, so Sphinx, MkDocs and `pygmentize` find it as `step`."""

from __future__ import annotations

from typing import Any, ClassVar

from pygments.lexer import RegexLexer, include, words
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Whitespace

from lanec.lang.library import function_names

from .keywords import keywords

ALL, SOFT, CONSTANTS = keywords()
NAME = r"[^\W\d]\w*"
# A soft keyword is a name unless an operand follows it: `for layer in …`, `step * 2`.
OPENS = r"""\b(?=\s*["']|[ \t]+(?!(?:in|if|else|and|or|not)\b)[\w\[(]|[ \t]+-[\w.])"""


class StepLexer(RegexLexer):
    name = "lanec step"
    aliases: ClassVar[Any] = ["step", "lanec"]
    filenames: ClassVar[Any] = ["*.step"]

    tokens: ClassVar[Any] = {
        "root": [
            (r"#.*", Comment.Single),
            (r'"', String.Double, "double"),
            (r"'", String.Single, "single"),
            (r"[{}]", Punctuation),
            include("code"),
        ],
        "code": [
            (r"\s+", Whitespace),
            (r"0[xX][0-9a-fA-F_]+|(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][+-]?\d+)?", Number),
            (r"\.\.\.", Keyword.Constant),
            (rf"(?<=\.){NAME}", Name.Attribute),
            (rf"((?<=\bfn )|(?<=\blayer )|(?<=\bstep )){NAME}(?=\()", Name.Function),
            (words(CONSTANTS, suffix=r"\b"), Keyword.Constant),
            (words(SOFT, suffix=OPENS), Keyword),
            (words(sorted({*ALL} - {*SOFT}), suffix=r"\b"), Keyword),
            (words([*function_names(), "defaults"], suffix=r"(?=\()"), Name.Builtin),
            (
                words(("config", "draft_config", "context", "inf", "pi", "f32", "i32", "i64"), suffix=r"\b"),
                Name.Builtin,
            ),
            (NAME, Name),
            (r":=|\?\?|[-+*/%@&|^~<>=]|!=", Operator),
            (r"[()\[\],:.]", Punctuation),
        ],
        "double": [(r'"|$', String.Double, "#pop"), (r'[^"{\n]+', String.Double), include("fields")],
        "single": [(r"'|$", String.Single, "#pop"), (r"[^'{\n]+", String.Single), include("fields")],
        "fields": [(r"\{\*\}", String.Escape), (r"\{", String.Interpol, "field")],
        "field": [(r"\}|$", String.Interpol, "#pop"), (r""""[^"}\n]*"|'[^'}\n]*'""", String), include("code")],
    }
