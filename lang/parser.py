"""Text to a syntax tree, through the Lark grammar."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from lark import Lark, Transformer, UnexpectedToken, v_args

from lanec.base.errors import Span

from . import syntax as s
from .limits import MAX_INTEGER_BITS, MAX_NESTING, MAX_STRING
from .syntax import Node, joined, mistake, source_text
from .tokens import Page, Word, too_deep, words
from .unexpected import unexpected

N = TypeVar("N", bound=Node)

CONSTANTS = {"true": True, "false": False, "none": None, "...": ...}
FIELD = re.compile(r"\{([^{}]*)\}|\{")


def parse(text: str, file: str) -> list[Node]:
    """A file's statements. `text` has `\\n` line ends."""
    return _parse(Page(text.rstrip(), file), "program")


@cache
def _grammar() -> Lark:
    grammar = Path(__file__).with_name("grammar.lark").read_text(encoding="utf-8")
    return Lark(
        grammar, parser="lalr", lexer="basic", start=["program", "expr"], keep_all_tokens=True, transformer=_Tree()
    )


def _parse(page: Page, start: str) -> Any:
    parser: Any = _grammar().parse_interactive(page.text, start)
    result, previous = None, page.end()
    for word in [*words(parser.lexer_thread.lex(parser.parser_state), page), page.end()]:
        try:
            result = parser.feed_token(word)
        except UnexpectedToken:
            raise unexpected(word, previous, parser.accepts()) from None
        previous = word
    return result


def _nodes(children: tuple[Any, ...]) -> list[Any]:
    return [child for child in children if child is not None and not isinstance(child, Word)]


def _above(node: N, *parts: Node | None) -> N:
    node.height = 1 + max((part.height for part in parts if part), default=0)
    if node.height > MAX_NESTING:
        raise too_deep(node.span)
    return node


def _extent(children: tuple[Any, ...]) -> Span:
    return joined(children[0].span, children[-1].span)


def _span_over(first: Node, middle: Span, last: Span) -> Span:
    """The span from `first` to `last`; from `middle` where the expression has gone on to another line."""
    return joined(first.span if first.span.line == middle.line else middle, last)


def _refuse_repeats(named: list[Any], what: str) -> None:
    seen = set()
    for node in named:
        if node.name in seen:
            raise mistake(node.span, f"the {what} `{node.name}` is given twice", "remove or rename one")
        seen.add(node.name)


def _check_param(kind: str, param: s.Param) -> None:
    if kind == "step" and param.default:
        raise mistake(param.span, "a step's parameter cannot have a default", "its value comes at run time")
    if kind != "step" and (param.dims is not None or param.dtype):
        hint = f"write just `{param.name}`; a function takes any value"
        raise mistake(param.span, "only a step's parameter has a shape or a type", hint)


@v_args(inline=True)
class _Tree(Transformer):
    """A method for each rule of the grammar. Each gets the rule's words and finished nodes."""

    def program(self, *children: Any) -> list[Node]:
        return _nodes(children)

    block = dims = program

    def dtype(self, _: Word, node: Node) -> Node:
        return node

    source = default = within = init = dtype

    def use(self, _: Word, file: Node) -> Node:
        return s.Use(file.span, file)

    def bind(self, left: Node, _: Word, value: Node) -> Node:
        targets = []
        for target in left.items if isinstance(left, s.Items) and left.items else [left]:
            text = source_text(target.span)
            if isinstance(target, s.Postfix) and isinstance(target.trailers[-1], s.Subscript):
                hint = f"to write a declared tensor in place, use `{text} := …`"
                raise mistake(target.span, f"`=` binds a name, and cannot write `{text}`", hint)
            if not isinstance(target, s.Name):
                raise mistake(target.span, f"cannot bind `{text}`", "only names stand to the left of `=`")
            targets.append(target)
        return s.Bind(left.span, targets, value)

    def write(self, left: Node, _: Word, value: Node) -> Node:
        match left:
            case s.Name():
                return s.Write(left.span, left, [], value)
            case s.Postfix(base=s.Name() as target, trailers=[s.Subscript(items=index)]):
                return s.Write(left.span, target, index, value)
        hint = "write a declared tensor with at most one subscript: `t := …` or `t[i, j] := …`"
        raise mistake(left.span, f"cannot write to `{source_text(left.span)}`", hint)

    def declare(self, _: Word, name: s.Name, dims: list[Node], dtype: s.Name | None, *clauses: Node | None) -> Node:
        source, initial, init = clauses
        if initial and init:
            hint = "`= …` fixes its value, and `init` is where a weight's training starts: keep one"
            raise mistake(init.span, f"`{name.name}` has both `= …` and `init`", hint)
        if source and initial:
            raise mistake(initial.span, f"`{name.name}` has both `from` and `= …`", "they exclude each other: keep one")
        return s.Declare(name.span, name.name, dims, dtype, source, initial, init)

    def loop(self, *children: Any) -> Node:
        *targets, over, body = _nodes(children)
        return s.Loop(joined(children[0].span, over.span), targets, over, body)

    def branch(self, *children: Any) -> Node:
        parts = _nodes(children)
        otherwise = parts.pop() if len(parts) % 2 else []
        return s.Branch(children[0].span, list(zip(parts[::2], parts[1::2], strict=True)), otherwise)

    def check(self, _: Word, condition: Node, *message: Any) -> Node:
        return s.Assert(condition.span, condition, message[-1] if message else None)

    def give(self, *children: Any) -> Node:
        return s.Return(_extent(children), children[1] if len(children) > 1 else None)

    def define(self, kind: Word, name: s.Name, *children: Any) -> s.Define:
        *params, body = _nodes(children)
        _refuse_repeats(params, "parameter")
        for param in params:
            _check_param(kind, param)
        if kind == "layer" and not params:
            hint = f"write `layer {name.name}(name, …)`; the name is added to the path"
            raise mistake(name.span, "a layer takes its name as its first parameter", hint)
        return s.Define(name.span, kind.value, name.name, params, body)

    def replace(self, _: Word, kind: Word, name: s.Name, *children: Any) -> Node:
        *params, within, body = children
        return s.Replace(name.span, self.define(kind, name, *params, body), within)

    def instance(self, _: Word, name: Node, body: list[Node]) -> Node:
        return s.Instance(name.span, name, body)

    def perform(self, call: Node) -> Node:
        if not (isinstance(call, s.Postfix) and isinstance(call.trailers[-1], s.Arguments)):
            hint = "bind it with `x = …` or `return` it; a line continues only inside `( )` or `[ ]`"
            raise mistake(call.span, "this value is not used", hint)
        return call

    def param(self, name: s.Name, dims: list[Node] | None, dtype: s.Name | None, default: Node | None) -> Node:
        return s.Param(name.span, name.name, dims, dtype, default)

    def conditional(self, *children: Any) -> Node:
        return _above(s.Conditional(_extent(children), *children[::2]), *children[::2])

    def fallback(self, *children: Any) -> Node:
        return _above(s.Fallback(_extent(children), list(children[::2])), *children[::2])

    def unary(self, operator: Word, operand: Node) -> Node:
        return _above(s.Unary(joined(operator.span, operand.span), operator.value, operand), operand)

    def sum(self, first: Node, *rest: Any) -> Node:
        links = [
            s.Link(_span_over(first, operator.span, operand.span), operator.value, operand)
            for operator, operand in zip(rest[::2], rest[1::2], strict=True)
        ]
        return _above(s.Chain(joined(first.span, rest[-1].span), first, links), first, *rest[1::2])

    either = both = bit_or = bit_xor = bit_and = shift = product = power = sum

    def comparison(self, *children: Any) -> Node:
        if len(children) > 3:
            a, first, b, second, c = (source_text(child.span) for child in children[:5])
            raise mistake(
                _extent(children), "comparisons do not chain", f"write `{a} {first} {b} and {b} {second} {c}`"
            )
        return self.sum(*children)

    def not_in(self, *children: Word) -> Word:
        word = Word("NOT_IN", "not in")
        word.span = _extent(children)
        return word

    def postfix(self, base: Node, *trailers: Any) -> Node:
        for trailer in trailers:
            trailer.span = _span_over(base, trailer.span, trailer.span)
        node = s.Postfix(joined(base.span, trailers[-1].span), base, list(trailers))
        return _above(node, base, *trailers)

    def attribute(self, dot: Word, name: Word) -> Node:
        return s.Attribute(joined(dot.span, name.span), name.value)

    def arguments(self, *children: Any) -> Node:
        node = s.Arguments(_extent(children), [], [])
        for argument in _nodes(children):
            node.height = max(node.height, argument.height)
            if isinstance(argument, s.Keyword):
                node.keywords.append(argument)
            elif node.keywords:
                raise mistake(argument.span, "an argument without a name follows one with a name", "move it forward")
            else:
                node.positional.append(argument)
        _refuse_repeats(node.keywords, "argument")
        return node

    def keyword(self, name: s.Name, _: Word, value: Node) -> Node:
        return s.Keyword(name.span, name.name, value, height=value.height)

    def subscript(self, *children: Any) -> Node:
        items = _nodes(children)
        return s.Subscript(_extent(children), items, height=max(item.height for item in items))

    def slice(self, *children: Any) -> Node:
        bounds: list[Node | None] = [None, None, None]
        colons = 0
        for child in children:
            if isinstance(child, Word):
                colons += 1
            else:
                bounds[colons] = child
        return _above(s.Slice(_extent(children), bounds), *bounds)

    def constant(self, word: Word) -> Node:
        return s.Constant(word.span, CONSTANTS[word.value])

    def number(self, word: Word) -> Node:
        text = word.value.lower().replace("_", "")
        base = 16 if text.startswith("0x") else 10
        if base == 10 and not text.isdigit():
            return s.Constant(word.span, float(text))
        digits = text.removeprefix("0x").lstrip("0") or "0"
        if len(digits) > MAX_INTEGER_BITS or int(digits, base).bit_length() > MAX_INTEGER_BITS:
            raise mistake(
                word.span, "this integer is too large", f"the limit is {MAX_INTEGER_BITS} bits; write a float"
            )
        return s.Constant(word.span, int(digits, base))

    def items(self, *children: Any) -> Node:
        items = _nodes(children)
        return _above(s.Items(_extent(children), items), *items)

    values = items

    def group(self, *children: Any) -> Node:
        if len(children) != 3:
            return self.items(*children)
        children[1].span = _extent(children)
        return children[1]

    def name(self, word: Word) -> Node:
        if len(word) > MAX_STRING:
            raise mistake(word.span, "this name is too long", f"the limit is {MAX_STRING:,} characters")
        return s.Name(word.span, word.value)

    def string(self, word: Word) -> Node:
        text, done = word.value[1:-1], 0
        parts: list[str | Node] = []
        for field in FIELD.finditer(text):
            if field[1] == "*":
                continue
            span = word.span._replace(column=word.span.column + 1 + field.start(), width=len(field[0]))
            if not (field[1] or "").strip():
                raise mistake(
                    span, "`{` in a string must hold an expression", 'as in "layers.{i}"; there are no escapes'
                )
            inside = span._replace(column=span.column + 1)
            parts += [text[done : field.start()], _parse(Page(field[1], span.file, inside), "expr")]
            done = field.end()
        node = s.Text(word.span, [*parts, text[done:]])
        return _above(node, *(part for part in parts if isinstance(part, Node)))
