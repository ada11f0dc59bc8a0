"""The syntax tree."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple, dataclass_transform

from lanec.base.errors import Error, Origin, Span


@dataclass_transform(eq_default=False, field_specifiers=(field,))
class _Record:
    """Each subclass is a dataclass."""

    def __init_subclass__(cls) -> None:
        dataclass(cls, eq=False)


class Node(_Record):
    span: Span
    height: int = field(default=1, kw_only=True)  # how deep the expressions inside it nest


class Constant(Node):
    value: Any


class Name(Node):
    name: str


class Text(Node):
    """A string: its fixed pieces, and the expressions between them."""

    parts: list[str | Node]


class Items(Node):
    items: list[Node]


class Unary(Node):
    operator: str
    operand: Node


class Link(NamedTuple):
    span: Span  # of the chain up to and with this operand
    operator: str
    operand: Node


class Chain(Node):
    """Binary operators of one precedence, applied from the left."""

    first: Node
    links: list[Link]


class Fallback(Node):
    """`a ?? b ?? c`."""

    options: list[Node]


class Conditional(Node):
    chosen: Node
    condition: Node
    otherwise: Node


class Slice(Node):
    bounds: list[Node | None]  # start, stop and step


class Attribute(Node):
    name: str


class Keyword(Node):
    name: str
    value: Node


class Arguments(Node):
    positional: list[Node]
    keywords: list[Keyword]


class Subscript(Node):
    items: list[Node]


class Postfix(Node):
    """`base.a[i](x)`. Each trailer's span starts at the base."""

    base: Node
    trailers: list[Attribute | Arguments | Subscript]


class Use(Node):
    file: Node


class Bind(Node):
    targets: list[Name]
    value: Node


class Write(Node):
    target: Name
    index: list[Node]
    value: Node


class Declare(Node):
    name: str
    dims: list[Node]
    dtype: Name | None
    source: Node | None
    initial: Node | None
    init: Node | None


class Loop(Node):
    targets: list[Name]
    over: Node
    body: list[Node]


class Branch(Node):
    arms: list[tuple[Node, list[Node]]]  # a condition and its block
    otherwise: list[Node]


class Assert(Node):
    condition: Node
    message: Node | None


class Return(Node):
    value: Node | None


class Param(Node):
    name: str
    dims: list[Node] | None
    dtype: Name | None
    default: Node | None


class Define(Node):
    kind: str  # "fn", "layer" or "step"
    name: str
    params: list[Param]
    body: list[Node]


class Replace(Node):
    function: Define
    within: Node | None


class Instance(Node):
    name: Node
    body: list[Node]


def joined(first: Span, last: Span) -> Span:
    """The span from the start of `first` to the end of `last`, or of the line if `last` is on a later one."""
    end = last.column + last.width if last.line == first.line else len(first.text) + 1
    return first._replace(width=end - first.column)


def source_text(span: Span, most: int = 60) -> str:
    """The text that a span covers, cut short for a message."""
    start = span.column - 1
    return span.text[start : start + min(span.width, most)] + "…" * (span.width > most)


def mistake(span: Span, message: str, hint: str) -> Error:
    return Error(message, hint, Origin(span))
