"""What a function's code can read from outside itself, on any of its branches."""

from __future__ import annotations

import dis
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import dropwhile
from types import CodeType
from typing import NamedTuple, TypeAlias

ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
FORMATTING = (("__repr__",), ("__str__",), ("__format__",))
OPAQUE = {"LOAD_BUILD_CLASS": "defines a class", "MATCH_CLASS": "matches on a class"}


class Item(NamedTuple):
    key: int | str


Path: TypeAlias = tuple[str | Item, ...]  # `.a["b"].c`


class Read(NamedTuple):
    """A path from a `global`, a `cell` or a `module`; or from `any` value, such as a local.

    What it leads to may be used in any way. Code that is `opaque` reads in ways that no path describes.
    """

    root: str
    name: str = ""
    path: Path = ()


@lru_cache(maxsize=4096)
def reads_of(code: CodeType) -> frozenset[Read]:
    return frozenset(_reads(code, set(code.co_freevars)))


def from_first_attribute(path: Path) -> Path:
    return tuple(dropwhile(lambda step: isinstance(step, Item), path))


def _reads(code: CodeType, cells: set[str]) -> Iterator[Read]:
    """`cells` are those of the outermost function that this code sees."""
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG" or x.is_jump_target]
    if code.co_exceptiontable:
        yield Read("catches")
    at = 0
    while at < len(instructions):
        name, value = instructions[at].opname, instructions[at].argval
        root = "global" if name == "LOAD_GLOBAL" else "cell" if name == "LOAD_DEREF" and value in cells else ""
        at += 1
        if root or name in (*ATTRIBUTES, "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            path, at = _path(instructions, at)
            yield Read(root, value, path) if root else Read("any", "", (value, *path))
        elif name == "IMPORT_NAME":
            relative = instructions[at - 3].argval != 0
            yield Read("opaque", "has a relative import") if relative else Read("module", value)
        elif name.startswith("FORMAT_"):
            yield from (Read("any", "", path) for path in FORMATTING)
        elif name in OPAQUE:
            yield Read("opaque", OPAQUE[name])
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _reads(inner, cells & set(inner.co_freevars))


def _path(instructions: Sequence[dis.Instruction], at: int) -> tuple[Path, int]:
    """The steps from here, and where they end. After a jump they might start from another value."""
    steps: list[str | Item] = []
    while at + 1 < len(instructions) and not (this := instructions[at]).is_jump_target:
        subscripts = instructions[at + 1].opname == "BINARY_SUBSCR" and not instructions[at + 1].is_jump_target
        if this.opname in ATTRIBUTES:
            steps.append(this.argval)
            at += 1
        elif this.opname == "LOAD_CONST" and type(this.argval) in (int, str) and subscripts:
            steps.append(Item(this.argval))
            at += 2
        else:
            break
    return tuple(steps), at
