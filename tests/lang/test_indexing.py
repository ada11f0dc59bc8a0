"""Seeded random subscripts, read and written, against NumPy."""

import itertools
import random

import numpy as np
import pytest
from lifting import interpreted, lift_text

X = np.arange(120, dtype=np.int32).reshape(3, 4, 2, 5)
ARGS = {"n": np.int32(1), "a": np.int32([1, 0, 1]), "b": np.int32([[0], [1]])}
ITEMS = ["0", "-1", ":", ":", "1:", "::-1", ":-1:2", "none", "...", "n", "a", "b", "[0, -1, 0]"]
PARAMS = "x[3, 4, 2, 5], n, a[3], b[2, 1]"


def subscripts(seed, count):
    rng, found = random.Random(seed), []
    while len(found) < count:
        items = rng.choices(ITEMS, k=rng.randint(1, 5))
        if items.count("...") < 2 and sum(item not in ("none", "...") for item in items) <= X.ndim:
            text = ", ".join(items)
            found.append((text, eval(f"np.s_[{text}]", {"np": np, "none": None, **ARGS})))
    return found


def test_reads(tmp_path):
    chosen = subscripts(0, 600)
    text = f"step s({PARAMS}) {{ return {', '.join(f'x[{text}]' for text, _ in chosen)} }}"
    results = interpreted(lift_text(tmp_path, text).graphs)("s", [X, *ARGS.values()])
    for (text, index), result in zip(chosen, results, strict=True):
        np.testing.assert_array_equal(result, X[index], text, strict=True)


def test_writes(tmp_path):
    chosen = subscripts(1, 400)
    steps = [
        f"step s{at}({PARAMS}) {{\n t := 0\n t[{text}] := x[::-1, ::-1][{text}]\n return t\n}}"
        for at, (text, _) in enumerate(chosen)
    ]
    run = interpreted(lift_text(tmp_path, "\n".join(["tensor t[3, 4, 2, 5]: i32", *steps])).graphs)
    for at, (text, index) in enumerate(chosen):
        expected = np.zeros_like(X)
        expected[index] = X[::-1, ::-1][index]
        np.testing.assert_array_equal(run(f"s{at}", [X, *ARGS.values()])[0], expected, text)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_of_rows(tmp_path, step):
    ends = ["", "0", "1", "3", "-1", "-2", "-5", "T // 2", "T - 1", "T"]
    slices = [f"x[{start}:{stop}:{step}]" for start, stop in itertools.product(ends, ends)]
    run = interpreted(lift_text(tmp_path, f"step s(x[T]) {{ return {', '.join(slices)} }}").graphs)
    for rows in range(1, 8):
        x = np.arange(rows, dtype=np.int32)
        for text, result in zip(slices, run("s", [x]), strict=True):
            np.testing.assert_array_equal(result, eval(text, {"x": x, "T": rows}), f"{text} of {rows} rows")
