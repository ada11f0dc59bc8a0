"""The language's built-ins, for traced functions. Outside a trace, the interpreter computes them at once."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lanec.lang.library import function_names
from lanec.lang.trace import traced_built_ins
from lanec.tracing.eager import traced_or_eager


def _operation(name: str) -> Callable[..., Any]:
    def operation(*args: Any, **keywords: Any) -> Any:
        return traced_or_eager(lambda: traced_built_ins.built_in(name, *args, **keywords))

    operation.__name__ = operation.__qualname__ = name
    operation.__doc__ = f"The built-in `{name}` of `docs/language.md`."
    return operation


def cast(x: Any, dtype: Any) -> Any:
    """To `"f32"`, `"f16"`, `"bf16"`, `"i32"` or `"bool"`, or to one of NumPy's types."""
    return traced_or_eager(lambda: traced_built_ins.convert(x, dtype))


def modulate(x: Any, shift: Any, scale: Any) -> Any:
    """`x * (1 + scale) + shift`, as in a diffusion transformer's adaptive norm."""
    return traced_or_eager(lambda: traced_built_ins.modulate(x, shift, scale))


inf, pi = math.inf, math.pi

# `longer_than` asks about a sequence, which a trace does not have.
globals().update({name: _operation(name) for name in function_names() if name != "longer_than"})

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Any]: ...
