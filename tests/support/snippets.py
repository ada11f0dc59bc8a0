"""Programs from one-line bodies, over a fixed set of weights."""

import numpy as np
from case_kit import normal
from random_values import Program

SHAPES = {
    "w": (320, 320),
    "u": (320, 320),
    "joint": (640, 320),
    "stack": (3, 320, 320),
    "g": (320,),
    "table": (11, 320),
}
WEIGHTS = {
    name: (normal(name, *shape) / (18 if name != "g" else 1)).astype(np.float32) for name, shape in SHAPES.items()
}
DECLARED = "".join(f"tensor {name}{list(shape)}\n" for name, shape in SHAPES.items())
ARGUMENTS = [normal("x", 320).astype(np.float32), normal("y", 320).astype(np.float32), np.int32(2)]


def snippets(*bodies):
    """Step `run0` has the first body, and so on. Each sees `x[320]`, `y[320]` and `n`, and is called twice."""
    text = DECLARED
    for number, body in enumerate(bodies):
        text += f"layer body{number}(name, x, y, n) {{\n" + body.replace("; ", "\n") + "\n}\n"
        text += f'step run{number}(x[320]: f32, y[320]: f32, n) {{ return body{number}("{number}", x, y, n) }}\n'
    return Program(64, text, WEIGHTS, [(f"run{number}", ARGUMENTS) for number in range(len(bodies))] * 2)
