"""The built-in that asks how long the sequence is."""

from __future__ import annotations

from lanec.ir.graph import Tensor
from lanec.ir.lengths import flag_name

from .emitter import Emitter
from .values import Value, integer


def longer_than(b: Emitter, n: Value) -> Value:
    threshold = integer(n, "the length in `longer_than`")
    if not 0 < threshold < b.context:
        return threshold < b.context
    flag = b.length_flags.setdefault(threshold, Tensor(flag_name(threshold), (), "i32", "state", origin=b.origin))
    return b.map("ne", flag, b.literal(0, "i32"))
