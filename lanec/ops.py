"""The language's built-ins, for traced functions. Outside a trace, the interpreter computes them at once."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from lanec.lanes.jit.eager import traced_or_eager
from lanec.lang import traced


def _operation(name: str) -> Callable[..., Any]:
    def operation(*args: Any, **keywords: Any) -> Any:
        return traced_or_eager(lambda: traced.built_in(name, *args, **keywords))

    operation.__name__ = operation.__qualname__ = name
    operation.__doc__ = f"The built-in `{name}` of `docs/language.md`."
    return operation


def cast(x: Any, dtype: Any) -> Any:
    """To `"f32"`, `"f16"`, `"bf16"`, `"i32"` or `"bool"`, or to NumPy's name for one of them."""
    return traced_or_eager(lambda: traced.cast(x, dtype))


def modulate(x: Any, shift: Any, scale: Any) -> Any:
    """`x * (1 + scale) + shift`, as in a diffusion transformer's adaptive norm."""
    return traced_or_eager(lambda: traced.modulate(x, shift, scale))


inf, pi = math.inf, math.pi

exp = _operation("exp")
log = _operation("log")
log1p = _operation("log1p")
sqrt = _operation("sqrt")
rsqrt = _operation("rsqrt")
sin = _operation("sin")
cos = _operation("cos")
tanh = _operation("tanh")
erf = _operation("erf")
abs = _operation("abs")
floor = _operation("floor")
ceil = _operation("ceil")
round = _operation("round")
minimum = _operation("minimum")
maximum = _operation("maximum")
clamp = _operation("clamp")
where = _operation("where")
f32 = _operation("f32")
i32 = _operation("i32")
f16 = _operation("f16")
bf16 = _operation("bf16")

sigmoid = _operation("sigmoid")
silu = _operation("silu")
relu = _operation("relu")
gelu = _operation("gelu")
gelu_tanh = _operation("gelu_tanh")
softplus = _operation("softplus")

sum = _operation("sum")
mean = _operation("mean")
max = _operation("max")
min = _operation("min")
argmax = _operation("argmax")
cumsum = _operation("cumsum")
softmax = _operation("softmax")
rms_norm = _operation("rms_norm")
layer_norm = _operation("layer_norm")

matvec = _operation("matvec")
vecmat = _operation("vecmat")
outer = _operation("outer")

reshape = _operation("reshape")
flatten = _operation("flatten")
unflatten = _operation("unflatten")
transpose = _operation("transpose")
concat = _operation("concat")
stack = _operation("stack")
split = _operation("split")
repeat = _operation("repeat")
take_along = _operation("take_along")
top_k = _operation("top_k")

arange = _operation("arange")
zeros = _operation("zeros")
ones = _operation("ones")
range = _operation("range")
len = _operation("len")

rfft = _operation("rfft")
rope = _operation("rope")
attention = _operation("attention")
