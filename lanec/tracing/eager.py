"""An operation outside any trace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lanec.ir.interpreter import Constants, interpret
from lanec.lang.trace.recording import Recording, current
from lanec.lang.trace.traced import Traced

from .structure import flatten


def traced_or_eager(operation: Callable[[], Any]) -> Any:
    if current.recording:
        return operation()
    recording = Recording()
    try:
        leaves, rebuild = flatten(operation(), lambda x: isinstance(x, Traced))
    finally:
        recording.close()
    values = interpret(recording.graph([x.tensor for x in leaves]), (), Constants(np.asarray), {})
    return rebuild(np.array(value, x.dtype) for value, x in zip(values, leaves, strict=True))
