"""The syntax tree."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lanec.base.errors import Error, Origin, Span


@dataclass(slots=True, eq=False)
class Node:
    span: Span
    height: int = field(default=1, kw_only=True)  # how deep the expressions inside it nest


@dataclass(slots=True, eq=False)
class Constant(Node):
    value: Any


@dataclass(slots=True, eq=False)
class Name(Node):
    name: str


@dataclass(slots=True, eq=False)
class Text(Node):
    """A string: its fixed pieces, and the expressions between them."""

    parts: list[str | Node]


@dataclass(slots=True, eq=False)
class Items(Node):
    items: list[Node]


@dataclass(slots=True, eq=False)
class Unary(Node):
    operator: str
    operand: Node


class Link(NamedTuple):
    span: Span  # of the chain up to and with this operand
    operator: str
    operand: Node


@dataclass(slots=True, eq=False)
class Chain(Node):
    """Binary operators of one precedence, applied from the left."""

    first: Node
    links: list[Link]


@dataclass(slots=True, eq=False)
class Fallback(Node):
    """`a ?? b ?? c`."""

    options: list[Node]


@dataclass(slots=True, eq=False)
class Conditional(Node):
    chosen: Node
    condition: Node
    otherwise: Node


@dataclass(slots=True, eq=False)
class Slice(Node):
    bounds: list[Node | None]  # start, stop and step


@dataclass(slots=True, eq=False)
class Attribute(Node):
    name: str


@dataclass(slots=True, eq=False)
class Keyword(Node):
    name: str
    value: Node


@dataclass(slots=True, eq=False)
class Arguments(Node):
    positional: list[Node]
    keywords: list[Keyword]


@dataclass(slots=True, eq=False)
class Subscript(Node):
    items: list[Node]


@dataclass(slots=True, eq=False)
class Postfix(Node):
    """`base.a[i](x)`. Each trailer's span starts at the base."""

    base: Node
    trailers: list[Attribute | Arguments | Subscript]


@dataclass(slots=True, eq=False)
class Use(Node):
    file: Node


@dataclass(slots=True, eq=False)
class Bind(Node):
    targets: list[Name]
    value: Node


@dataclass(slots=True, eq=False)
class Write(Node):
    target: Name
    index: list[Node]
    value: Node


@dataclass(slots=True, eq=False)
class Declare(Node):
    name: str
    dims: list[Node]
    dtype: Name | None
    source: Node | None
    initial: Node | None


@dataclass(slots=True, eq=False)
class Loop(Node):
    targets: list[Name]
    over: Node
    body: list[Node]


@dataclass(slots=True, eq=False)
class Branch(Node):
    arms: list[tuple[Node, list[Node]]]  # a condition and its block
    otherwise: list[Node]


@dataclass(slots=True, eq=False)
class Assert(Node):
    condition: Node
    message: Node | None


@dataclass(slots=True, eq=False)
class Return(Node):
    value: Node | None


@dataclass(slots=True, eq=False)
class Perform(Node):
    """A call that stands alone, for its writes."""

    call: Node


@dataclass(slots=True, eq=False)
class Param(Node):
    name: str
    dims: list[Node] | None
    dtype: Name | None
    default: Node | None


@dataclass(slots=True, eq=False)
class Define(Node):
    kind: str  # "fn", "layer" or "step"
    name: str
    params: list[Param]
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
