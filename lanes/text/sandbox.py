"""jinja2's sandbox, with limits on a template's time and on the size of what it makes."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar

from jinja2 import Template, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MOST_SECONDS = 5  # of CPU time, in one rendering
MOST_CHARACTERS = 1 << 25  # in its output, and in any one string or list
MOST_BITS = 4096  # in the result of `*` or `**`
WIDEST = 1000  # columns of padding
PADDING = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "tojson", "batch", "slice", "round", "lipsum"}
FIELD_WIDTH = re.compile(r"%[-+ #.]*(\d{1,30})|\{\w*:[^{}\d]{0,4}(\d{1,30})")
Value = TypeVar("Value")


class OverLimit(Exception):
    """A limit was passed. The message follows the words "the template"."""


class Budget:
    def __init__(self) -> None:
        self.written = 0
        self._clock, self._cpu = time.monotonic() + MOST_SECONDS, time.thread_time() + MOST_SECONDS

    def check(self, size: int) -> None:
        if size > MOST_CHARACTERS:
            raise OverLimit(f"makes more than {MOST_CHARACTERS:,} characters")
        if time.monotonic() > self._clock and time.thread_time() > self._cpu:  # the first is far cheaper to read
            raise OverLimit(f"takes more than {MOST_SECONDS} seconds")


_budget: ContextVar[Budget] = ContextVar("budget")


def render_limited(template: Template, names: Mapping[str, Any]) -> str:
    _budget.set(Budget())
    return template.render(names)


def _checked(value: Value) -> Value:
    _budget.get().check(len(value) if isinstance(value, str | bytes | list | tuple) else 0)
    return value


@pass_context  # so that jinja2 works out no output while it compiles
def _written(_: Context, value: object) -> str:
    text, budget = str(value), _budget.get()
    budget.written += len(text)
    budget.check(budget.written)
    return text


def _joined(pieces: Iterable[str]) -> str:
    kept, size, budget = [], 0, _budget.get()
    for piece in pieces:
        kept.append(piece)
        budget.check(size := size + len(piece))
    return "".join(kept)


def _foresee(name: str, args: Iterable[Any]) -> None:
    """Refuses a call that would make far more than it is given. `args` begins with the value that it works on."""
    widths: list[int] = []
    match name, [*args]:
        case "replace", [str(text), str(old), str(new), *_]:
            _budget.get().check(text.count(old) * len(new))
        case "join", [str() | list() as first, str() | list() as second, *_]:
            _budget.get().check(len(first) * len(second))
        case "format" | "%", [str(text), *_]:
            widths = [int(field[1] or field[2]) for field in FIELD_WIDTH.finditer(text)]
        case _, [_, *rest] if name in PADDING:
            widths = [abs(x) if isinstance(x, int) else len(x) for x in rest if isinstance(x, int | str)]
    if max(widths, default=0) > WIDEST:
        raise OverLimit(f"gives `{name}` a width of more than {WIDEST:,}")


def _limited_filter(name: str, work: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(work, "jinja_pass_arg"))

    @wraps(work)
    def limited(*args: Any, **options: Any) -> Any:
        _foresee(name, (*args[first:], *options.values()))
        return _checked(work(*args, **options))

    return limited


class _OwnList(list[Any]):
    """A list that the template wrote out, and so may change."""


class _Checks(NodeTransformer):
    """Adds a check to each iteration of a loop, and to each `~`; and marks the template's own lists."""

    def visit_List(self, node: nodes.List) -> nodes.Node:
        return nodes.Filter(self.generic_visit(node), "own_list", [], [], None, None).set_lineno(node.lineno)

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.body.insert(0, nodes.ExprStmt(_check_of(nodes.Const(None))).set_lineno(node.lineno))
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return _check_of(self.generic_visit(node)).set_lineno(node.lineno)


def _check_of(value: nodes.Node) -> nodes.Filter:
    return nodes.Filter(value, "within_limits", [], [], None, None)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(_joined)

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(optimized=False, finalize=_written, **options)
        self.filters = {name: _limited_filter(name, work) for name, work in {**self.filters, **filters}.items()}
        self.filters |= {"within_limits": _checked, "own_list": _OwnList}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return (isinstance(obj, _OwnList) and attr in ("append", "pop")) or super().is_safe_attribute(obj, attr, value)

    def limited(self, source: str, names: dict[str, Any]) -> Template:
        """A template with checks, for `render_limited`."""
        return self.from_string(_Checks().visit(self.parse(source)).set_environment(self), names)

    def call(self, context: Context, work: Any, /, *args: Any, **options: Any) -> Any:
        method = getattr(work, "__wrapped__", work)  # the sandbox wraps `str.format`
        name = "lipsum" if work is self.globals["lipsum"] else getattr(method, "__name__", "")
        _foresee(name, (getattr(method, "__self__", None), *args, *options.values()))
        return _checked(super().call(context, work, *args, **options))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        match operator, left, right:
            case "*" | "**", int(), int():
                bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
                if bits > MOST_BITS:
                    raise OverLimit(f"makes a number of more than {MOST_BITS:,} bits")
            case ("*", int(count), repeated) | ("*", repeated, int(count)) if hasattr(repeated, "__len__"):
                _budget.get().check(count * len(repeated))
            case "%", str(), _:
                _foresee("%", [left])
        return _checked(super().call_binop(context, operator, left, right))
