"""The language's keywords, read from its grammar."""

from __future__ import annotations

import re
from functools import cache
from typing import NamedTuple

from lanec.lang.sources import PRELUDE

WORD = re.compile(r'"([a-z]+)"')


class Keywords(NamedTuple):
    all: list[str]
    soft: list[str]  # they can also be names
    constants: list[str]


@cache
def keywords() -> Keywords:
    lines = PRELUDE.with_name("grammar.lark").read_text(encoding="utf-8").splitlines()
    soft = [word for line in lines if line.startswith("name:") for word in WORD.findall(line)]
    constants = [word for line in lines if line.endswith("-> constant") for word in WORD.findall(line)]
    return Keywords(sorted({word for line in lines for word in WORD.findall(line)}), sorted(soft), sorted(constants))
