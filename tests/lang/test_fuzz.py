"""Seeded random programs: each gives graphs or an `Error`, and a graph computes the shapes that it states."""

import contextlib
import random
import re
from collections import defaultdict

import numpy as np
from cases import CASES
from lifting import lift_text

from lanec.ir.affine import evaluate
from lanec.ir.errors import Error
from lanec.ir.interpreter import Constants, interpret, row_counts
from lanec.lang.library import BUILT_IN
from lanec.lang.sources import PRELUDE

WORD = re.compile(r'"[^"\n]*"|\w+|\s+|.')
VALUES = [
    *("0", "1", "2", "-1", "3", "0.5", "inf", "2 ** 70", "true", "none", "'a'", "[]", "[1, 2]", "[2, -1]", "[T, 2]"),
    *("config", "exp", "T", "(T // 2)", "(T - 3)", "n", "x", "x", "m", "m", "c", "rows", "rows", "ids", "x[:0]"),
    *("[x, x]", "[rows, rows]", "(x > 0)", "t"),
]
MARKS = [*"()[]{},:=\n.\"'#", ":=", "...", "??", "if", "else", "fn", "for", "in", "return", "tensor", "step", "not"]
OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "@", "<", "==", "and", "or", "in", "??"]
FUNCTIONS = [*BUILT_IN, *re.findall(r"^fn (\w+)", PRELUDE.read_text(), re.MULTILINE)]
PARAMS = "n, x[4]: f32, m[2, 4]: f32, c[3, 2, 4]: f32, rows[T, 2, 4]: f32, ids[T]"


def mutated(rng):
    words = WORD.findall(rng.choice(CASES).text)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(words))
        words[at : at + rng.randint(0, 1)] = [
            rng.choice(rng.choice([VALUES, MARKS, OPERATORS, FUNCTIONS, words, [""]]))
        ]
    return "".join(words)


def expression(rng, depth):
    def part():
        return expression(rng, depth - 1) if depth and rng.random() < 0.3 else rng.choice(VALUES)

    def subscript():
        return ", ".join(
            rng.choice([part(), ":", "...", f"{part()}:", f"::{part()}"]) for _ in range(rng.randint(1, 2))
        )

    kind = rng.random()
    if kind < 0.2:
        return f"({part()} {rng.choice(OPERATORS)} {part()})"
    if kind < 0.4:
        return f"({part()})[{subscript()}]"
    name = rng.choice(FUNCTIONS)
    most = len(getattr(BUILT_IN.get(name), "params", "abc"))
    return f"{name}({', '.join(part() for _ in range(rng.randint(1, most)))})"


def generated(rng):
    statement = rng.choice(["return {}", "return {}", "t[{1}] := {0}"]).format(expression(rng, 2), rng.choice(VALUES))
    return f"tensor t[3, 4]\nstep s({PARAMS}) {{\n  {statement}\n}}"


def lifts(folder, text):
    try:
        graphs = lift_text(folder, text).graphs
    except Error as error:
        assert error.diagnostic.origin and error.diagnostic.hint and str(error)
        return False
    for graph in graphs.values():
        if all(x.row_size < 10**5 for x in graph.tensors.values()):
            run_on_zeros(graph)
    return True


def run_on_zeros(graph):
    def zeros(tensor):
        return np.zeros(
            [evaluate(size, defaultdict(lambda: 4)) for size in tensor.shape], tensor.dtype.replace("32", "4")
        )

    def watch(tensor, array):
        assert array.shape == tuple(evaluate(size, counts) for size in tensor.shape), tensor.op

    args = [zeros(param) for param in graph.params]
    counts = row_counts(graph.params, args)
    with contextlib.suppress(Error):
        interpret(graph, args, Constants(zeros), {}, watch)


def fuzz(folder, make, seeds):
    lifted = 0
    for seed in seeds:
        text = make(random.Random(seed))
        try:
            lifted += lifts(folder, text)
        except Exception as error:
            error.add_note(f"seed {seed}:\n{text}")
            raise
    return lifted


def test_mutated_programs(tmp_path):
    assert fuzz(tmp_path, mutated, range(500)) > 10


def test_built_ins_on_arguments_of_every_kind(tmp_path):
    assert fuzz(tmp_path, generated, range(2000)) > 200
