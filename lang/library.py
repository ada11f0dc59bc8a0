"""The table of the built-ins that are written in Python. `prelude.step` composes the others from them."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from lanec.base.errors import Error

from . import attention, convolution, einsum, elementwise, matmul, reductions, shapes
from .emitter import Emitter
from .sources import PRELUDE
from .values import RUN_TIME, Config, Routine, Value, describe


@dataclass(eq=False)
class Builtin(Routine):
    run: Callable[..., Value]  # takes the `Emitter`, then the arguments by name

    def default(self, param: str) -> Value:
        return inspect.signature(self.run).parameters[param].default


class _TakesAnyKeyword(Builtin):
    def by_name(self, positional: list[Value], keywords: dict[str, Value]) -> dict[str, Value]:
        return super().by_name(positional, {}) | {"values": keywords}

    @property
    def signature(self) -> str:
        return f"{self.name}({', '.join(self.params)}, key = value, …)"


class _TakesOperands(Builtin):
    def match(self, positional: list[Value], keywords: dict[str, Value]) -> dict[str, Value]:
        fixed = len(self.params)
        return super().match(positional[:fixed], keywords) | {"operands": positional[fixed:]}

    @property
    def signature(self) -> str:
        return f"{self.name}({', '.join(self.params)}, a, b, …)"


def _defaults(b: Emitter, config: Value, values: dict[str, Value]) -> None:
    """Fills in keys that a config leaves out. The first default stands, so a file's own beat those of files it uses."""
    if not isinstance(config, Config):
        raise Error(f"`defaults` takes `config` or a part of it, but got {describe(config)}", DEFAULTS.usage)
    for key, value in values.items():
        if isinstance(value, RUN_TIME):
            raise Error(f"the default of `{key}` is {describe(value)}", "a config holds only compile-time values")
        config.defaults.setdefault(key, value)


def _builtin(name: str, run: Callable[..., Value]) -> Builtin:
    _, *params = inspect.signature(run).parameters.values()
    optional = frozenset(param.name for param in params if param.default is not param.empty)
    return Builtin(name, tuple(param.name for param in params), optional, run)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{fn: partial(elementwise.of_float, fn) for fn in elementwise.OF_FLOATS},
    **{fn: partial(elementwise.rounding, fn) for fn in elementwise.ROUNDINGS},
    **{fn: partial(elementwise.extreme, fn) for fn in ("minimum", "maximum")},
    "abs": elementwise.absolute,
    "where": elementwise.where,
    "f32": elementwise.to_f32,
    "i32": elementwise.to_i32,
    "i64": elementwise.to_i64,
    **{fn: partial(reductions.reduction, fn) for fn in reductions.REDUCTIONS},
    "cumsum": reductions.cumsum,
    "top_k": reductions.top_k,
    "take_along": reductions.take_along,
    "rfft": reductions.rfft,
    "matvec": matmul.matvec,
    "vecmat": matmul.vecmat,
    **{f"conv{rank}d": partial(convolution.convolution, rank) for rank in (1, 2)},
    **{f"max_pool{rank}d": partial(convolution.max_pool, rank) for rank in (1, 2)},
    **{f"avg_pool{rank}d": partial(convolution.average_pool, rank) for rank in (1, 2)},
    "reshape": shapes.reshape,
    "flatten": shapes.flatten,
    "unflatten": shapes.unflatten,
    "transpose": shapes.transpose,
    "concat": shapes.concat,
    "stack": shapes.stack,
    "split": shapes.split,
    "repeat": shapes.repeat,
    "zeros": partial(shapes.full, 0.0),
    "ones": partial(shapes.full, 1.0),
    "arange": shapes.arange,
    "range": shapes.integers,
    "len": shapes.length,
    "longer_than": shapes.longer_than,
    "attention": attention.attention,
    "_per_row": attention.per_row,  # a leading `_` keeps a name for the prelude alone
}

BUILT_IN: dict[str, Value] = {
    "inf": math.inf,
    "pi": math.pi,
    **{name: _builtin(name, run) for name, run in _FUNCTIONS.items()},
    "einsum": _TakesOperands("einsum", ("subscripts",), frozenset(), einsum.einsum),
}
DEFAULTS: Builtin = _TakesAnyKeyword("defaults", ("config",), frozenset(), _defaults)


def function_names() -> list[str]:
    """The names of the built-ins that a program can call, the prelude's too, found without loading the parser."""
    composed = re.findall(r"^fn (\w+)", PRELUDE.read_text(encoding="utf-8"), re.MULTILINE)
    written = (name for name, value in BUILT_IN.items() if isinstance(value, Builtin))
    return [name for name in (*written, *composed) if not name.startswith("_")]
