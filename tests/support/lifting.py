"""Lifts program text, and runs it on the interpreter."""

import numpy as np
from case_kit import CONTEXT

from lanec.ir.interpreter import Constants, interpret
from lanec.lang.lifter import lift


def lift_text(folder, text, config=None):
    path = folder / "main.step"
    path.write_text(text, encoding="utf-8")
    return lift(path, config or {}, CONTEXT)


def interpreted(graphs, weights=None):
    """`run(step, args)`, for one sequence."""

    def load(tensor):
        for source in tensor.sources:
            if "{*}" in source:
                return np.stack([weights[source.replace("{*}", str(at))] for at in range(tensor.shape[0])])
            if source in weights:
                return weights[source]
        raise KeyError(tensor.sources)

    constants, state = Constants(load), {}
    return lambda step, args=(): interpret(graphs[step], [np.asarray(arg) for arg in args], constants, state)
