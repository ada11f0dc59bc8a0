"""The Pygments lexer and the TextMate grammar keep in step with the Lark grammar."""

import json
import re
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
from pygments.token import Error, Keyword, Name, String

from lanec.lang.parser import _grammar, parse
from lanec.lang.sources import BUNDLED, PRELUDE
from lanec.tools.highlighting import StepLexer
from lanec.tools.keywords import keywords

ROOT = Path(__file__).parents[2]
TEXTMATE = json.loads((ROOT / "editors/vscode/syntaxes/step.tmLanguage.json").read_text())
EVERY_KEYWORD = """
use "nn.step"
tensor a[2] from ["a", "b"] init -1
replace fn relu(x) in "p" { return none }
layer f(name) { instance "i" { assert true and not false or a } }
step s() { for i in [] { if i { } else { } } }
"""


def kinds(text):
    return [(kind, value) for kind, value in StepLexer().get_tokens(text) if value.strip()]


def textmate_keywords(text):
    """The grammar's rules for code are plain matches, which Python's `re` reads as Oniguruma does."""
    rules = TEXTMATE["repository"]["code"]["patterns"]
    pattern = "|".join(f"(?P<r{n}>{rule['match']})" for n, rule in enumerate(rules)).replace(r"[\p{L}_]", r"[^\W\d]")
    found = ((rules[int(x.lastgroup[1:])].get("name", "keyword.other"), x[0]) for x in re.finditer(pattern, text))
    return {
        word.split()[0] for name, word in found if name.startswith(("keyword.other", "keyword.con", "constant.lang"))
    }


def pygments_keywords(text):
    return {value for kind, value in kinds(text) if kind in Keyword}


@pytest.mark.parametrize("marked", [pygments_keywords, textmate_keywords])
def test_the_keywords_are_those_of_the_parser(marked):
    words = {x.pattern.value for x in _grammar().terminals if x.pattern.type == "str" and x.pattern.value.isalpha()}
    assert parse(EVERY_KEYWORD, "all.step") and marked(EVERY_KEYWORD) == words == set(keywords().all)
    for word in keywords().soft:
        text = f"for {word} in xs {{ y = {word} * config.{word} - {word} if {word}_x else f({word}) }}"
        assert parse(text, "soft.step") and marked(text) == {"for", "in", "if", "else"}


def test_strings_have_fields_and_no_program_has_a_stray_character():
    assert kinds('"a#{f(i)}{*}"') == [
        *[(String.Double, '"'), (String.Double, "a#"), (String.Interpol, "{"), (Name, "f")],
        *kinds("(i)"),
        *[(String.Interpol, "}"), (String.Escape, "{*}"), (String.Double, '"')],
    ]
    assert (Keyword, "return") in kinds('x = "half {typed\nreturn x')
    for path in [PRELUDE, *BUNDLED.glob("*.step")]:
        assert Error not in dict(kinds(path.read_text())), path


def test_pygments_is_told_of_the_lexer():
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["pygments.lexers"]
    assert EntryPoint("step", points["step"], "pygments.lexers").load() is StepLexer
