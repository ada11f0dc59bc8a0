"""Fuzzes `.step` programs and their configs: from the parser to the interpreter, and through the passes to C text."""

import contextlib
import json
import math
import re
from collections import defaultdict
from functools import cache

import numpy as np
from cases import CASES
from plans import job_for, planned
from random_branches import random_branches
from random_programs import random_decode, random_steps

from lanec import PASSES
from lanec.base.errors import Error
from lanec.codegen.cpu.emit import emit
from lanec.ir.affine import evaluate
from lanec.ir.graph import NUMPY_TYPES
from lanec.ir.interpreter import Constants, interpret, row_counts
from lanec.lang.library import BUILT_IN, function_names
from lanec.lang.lifter import lift
from lanec.lang.sources import BUNDLED, bundled_program
from tests.fuzz.runner import ROOT

MOST_OPS, MOST_ELEMENTS = 1500, 10**5  # in a program that is planned, and in a tensor that is interpreted

WORD = re.compile(r'"[^"\n]*"|\d+\.?\d*(?:e-?\d+)?|\w+|\s+|//|\*\*|\?\?|[=!<>:]=|.')
NUMBERS = [
    *("0", "1", "2", "3", "4", "7", "(-1)", "(-2)", "0.5", "0.0", "(-0.0)", "inf", "(-inf)", "(inf - inf)", "1e-45"),
    *("1e39", "1e308", "65536", "2147483647", "2147483648", "(-2147483648)", "(2 ** 63)", "(2 ** 70)", "(-(2 ** 127))"),
    *("true", "false", "0x_", "1_", "1e", "1.e5", "٣"),
]
VALUES = [
    *("0", "1", "2", "-1", "3", "0.5", "true", "none", "'a'", "''", "[]", "[[]]", "[1, 2]", "[2, -1]", "[T, 2]"),
    *("config", "exp", "T", "(T // 2)", "(T - 3)", "n", "x", "x", "m", "m", "c", "rows", "rows", "ids", "x[:0]"),
    *("[x, x]", "[rows, rows]", "[n, 1]", "(x > 0)", "t", "w", "cache", "context", "pair"),
]
STRINGS = ['""', '"/"', '"."', '"{*}"', '"{config}"', '"{"', '"a.{*}.{*}"', '"*/ \\"', '"%s %n"', '"é"', '"%0"']
MARKS = [*"()[]{},:=\n.\"'#", ":=", "...", "??", "if", "else", "fn", "for", "in", "return", "tensor", "step", "not"]
OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "@", "<", ">=", "==", "!=", "and", "or", "in", "??"]
FUNCTIONS = function_names()
SIZES = ["0", "1", "1", "2", "3", "4", "4", "17", "65536", "2147483647"]
SETTINGS = [
    *(0, 1, 2, 3, 7, -1, 10**5, 2**31, 2**64, 10**400, 0.0, 0.5, 2.0, -1.5, 1e308, math.inf, math.nan, True, False),
    *(None, "", "8", "{x}", "\0", "\ud800", "a" * 5000, [], [0], [[1], 2], [None], ["a"] * 3, [{}], {}, {"a": None}),
]
FILES = ["main.step", "a.step", "b.step", "./a.step", "", ".", "..", "a.step/x", "nn.step", "loop.step", "x" * 300]
NESTS = [
    *("({})", "[{}]", "-{}", "not {}", "exp({})", "{}[none]", "x[{}]", "2 ** {}", "1 if 0 else {}", "none ?? {}"),
    *("f({})", "[{0}, {0}]", "({0} + {0})", "{}.shape", "sum([{}])", "({} // 2 * 3 + T)", "maximum({}, T)"),
]


@cache
def models():
    """A program, and a config that it takes."""
    configs = [json.loads(path.read_text()) for path in sorted(ROOT.glob("tests/programs/*goldens/*/config.json"))]
    examples = [(path, {"block": 8, "taps": 3, "codebooks": 2}) for path in sorted(ROOT.glob("examples/*.step"))]
    return [(bundled_program(config["model_type"]), config) for config in configs] + examples * 3


def with_other_bytes(random, text):
    data = bytearray(text.encode(random.choice(["utf-8"] * 6 + ["utf-8-sig", "utf-16", "utf-32"])))
    for _ in range(random.randint(1, 3)):
        at, start = random.randrange(len(data) + 1), random.randrange(len(data) + 1)
        odd = random.choice("\r\t\f\x1a\x85\xa0\u200b\u2028\ufeff²٣é").encode()
        new = random.choice([b"", random.randbytes(1), odd, data[start : start + 20]])
        data[at : at + random.choice([0, 1, 1, 5, 1000])] = new
    return bytes(data)


def with_other_words(random, text):
    """Most often a word gives way to one of its own kind, so that the program still parses."""
    words = WORD.findall(re.sub(r"(?m)^#.*\n", "", text))
    names = [word for word in words if word.isidentifier()]
    places = [at for at, word in enumerate(words) if word[0].isalnum() or word[0] == '"' or word in OPERATORS]
    for at in random.choices(places, k=random.choice([1, 1, 1, 2, 3])):
        word = words[at] or "x"
        if random.random() < 0.15:
            like = random.choice([MARKS, OPERATORS, words, [""]])
        elif word in FUNCTIONS or word in OPERATORS:
            like = FUNCTIONS if word in FUNCTIONS else OPERATORS
        elif word.isidentifier():
            like = random.choice([names, NUMBERS, VALUES, [random.choice(NESTS).format(word)]])
        else:
            like = STRINGS if word[0] == '"' else NUMBERS
        words[at] = random.choice(like)
    return "".join(words)


def with_other_lines(random, text):
    lines = text.split("\n")
    moved = random.choice(lines)
    if random.random() < 0.6:
        lines.remove(moved)
    if random.random() < 0.7:
        lines.insert(random.randint(0, len(lines)), moved)
    return "\n".join(lines)


def mutated(random, text):
    return random.choice([with_other_bytes, with_other_lines, *[with_other_words] * 4])(random, text)


def mutated_model(random):
    """A file beside the program takes the place of its bundled namesake, so the libraries are mutated too."""
    path, config = random.choice(models())
    files = {"main.step": path.read_text()}
    name, text = "main.step", files["main.step"]
    while (used := re.findall(r'^use "(.*)"', text, re.MULTILINE)) and random.random() < 0.4:
        name = random.choice(used)
        text = files[name] = (BUNDLED / name).read_text()
    return files | {name: mutated(random, text)}, config


def odd_config(random):
    path, config = random.choice(models())
    text, config = path.read_text(), json.loads(json.dumps(config))
    for _ in range(random.randint(1, 2)):
        part = random.choice([config, config, *(value for value in config.values() if isinstance(value, dict))])
        key = random.choice([*part, *re.findall(r"config\.(\w+)", text), "rope_scaling"])
        part[key] = json.loads(json.dumps(random.choice(SETTINGS)))
    return {"main.step": text}, config


def mutated_test(random):
    seed = random.randrange(10**6)
    make = random.choice(
        [lambda: random.choice(CASES), lambda: random_steps(seed, 1, 6), lambda: random_decode(seed, 8)]
    )
    return {"main.step": mutated(random, (random_branches(seed) if seed % 7 == 0 else make()).text)}, {}


def expression(random, depth, names):
    def part():
        if depth and random.random() < 0.25:
            return expression(random, depth - 1, names)
        return random.choice(random.choice([VALUES, VALUES, NUMBERS[:-5], names, names]))

    def subscript():
        forms = ["{}", "{}", ":", "...", "{}:", ":{}", "::{}", "{}:{}:-1"]
        return ", ".join(random.choice(forms).format(part(), part()) for _ in range(random.randint(1, 2)))

    kind = random.random()
    if kind < 0.25:
        return f"({part()} {random.choice(OPERATORS)} {part()})"
    if kind < 0.45:
        return f"({part()})[{subscript()}]"
    if kind < 0.5:
        option = random.choice(["pos", "scale", "window", "length", "sink", "score"])
        queries, keys = random.choice(["m", "c", "rows"]), random.choice(["cache", "c", "rows"])
        return f"attention({queries}, {keys}, {keys}, {option} = {'pair' if option == 'score' else part()})"
    name = random.choice(FUNCTIONS)
    params = getattr(BUILT_IN.get(name), "params", "abc"[: random.randint(1, 3)])
    least = len(params) - len(getattr(BUILT_IN.get(name), "optional", ()))
    return f"{name}({', '.join(part() for _ in range(random.randint(least, len(params))))})"


def in_a_step(random, lines):
    """`lines`, where each of `VALUES` is bound. A quarter of the programs have odd sizes."""
    a, b, c = (random.choice(SIZES) for _ in "abc") if random.random() < 0.25 else "324"
    shapes = {"x": c, "m": f"{b}, {c}", "c": f"{a}, {b}, {c}"}
    head = f"tensor t[{a}, {c}]\ntensor w[{c}, {c}]\ntensor cache[context, {b}, {c}]\nfn f(x) {{ return x }}\n"
    head += f"fn pair(s, h, i, j) {{ return {random.choice(['s', '1', 'h', 's + w[h, i - j]', 's / (i // j)'])} }}\n"
    if random.random() < 0.5:
        params = ", ".join(f"{name}[{shape}]: f32" for name, shape in shapes.items())
        head += f"step s(n, {params}, rows[T, {b}, {c}]: f32, ids[T]) {{\n"
    else:
        head += "step decode(n, pos) {\nT = 2\nids = n + arange(T)\n"
        head += "".join(f"{name} = ones([{shape}]) * n\n" for name, shape in shapes.items())
        head += "rows = stack([m, m])\ncache[pos] := m\n"
    return head + "\n".join(lines) + "\n}"


def generated(random):
    names, lines = ["x", "m", "rows"], []
    for number in range(random.choice([1, 1, 2, 3])):
        forms = [*["{v} = {0}"] * 6, "t[{1}] := {0}", "cache[{1}] := {0}", "assert {0}", "tensor u{v}[{1}] = {0}"]
        form = random.choice(forms)
        lines.append(form.format(expression(random, 2, names), random.choice(VALUES), v=f"v{number}"))
        names += [f"v{number}"] * 3 * form.startswith("{v}")
    return {"main.step": in_a_step(random, [*lines, f"return {names[-1]}"])}, {}


def nested(random):
    """In the text, or by a loop that feeds a value back."""
    forms, times = random.sample(NESTS, random.randint(1, 2)), random.choice([3, 11, 30, 63, 65, 300])
    text = random.choice(VALUES)
    if random.random() < 0.5:
        again = random.choice([forms[0].format("v"), expression(random, 1, ["v"])])
        return {
            "main.step": in_a_step(random, [f"v = {text}", f"for i in range({times}) {{ v = {again} }}", "return v"])
        }, {}
    for _ in range(times):
        text = random.choice(forms).format(text) if len(text) < 2000 else text
    return {"main.step": in_a_step(random, [f"return {text}"])}, {}


def tangled(random):
    """Files that use each other, and functions that are handed themselves."""

    def line():
        f, g, h = random.choices(["f", "g", "s"], k=3)
        kind, default = random.choice(["fn", "layer", "step"]), random.choice(["", f" = {g}", f" = {g}(1)"])
        forms = [
            f'use "{random.choice(FILES)}"',
            f"{kind} {f}(a, b{default}) {{ return {h}(a, {g}) }}",
            f"fn {f}(a, b = 1) {{ return {random.choice(['a(a, b)', 'b(b, b)', 'b(a, b) + b(a, b)', 'a', g])} }}",
            f"for i in range({random.choice([2, 50, 1000])}) {{ {g} = {f}\nfn {f}(a, b = 1) {{ return {g}(a, b) }} }}",
            f"step s(a, b) {{ return {f}({g}, {h}) }}",
            f"v = {f}({g}, {h})",
        ]
        return random.choice(forms)

    start = "fn f(a, b = 1) { return a }\ng, s = f, f\n"
    return {name: start + "\n".join(line() for _ in range(random.randint(0, 4))) for name in FILES[:3]}, {}


MAKERS = {mutated_model: 3, odd_config: 1, mutated_test: 4, generated: 14, nested: 2, tangled: 1}


def check_shapes(graph, rows):
    """The interpreter computes the shapes that the graph states."""

    def zeros(tensor):
        return np.zeros([evaluate(size, defaultdict(lambda: rows)) for size in tensor.shape], NUMPY_TYPES[tensor.dtype])

    def watch(tensor, array):
        assert array.shape == tuple(evaluate(size, counts) for size in tensor.shape), tensor.op

    sizes = ([evaluate(size, defaultdict(lambda: rows)) for size in x.shape] for x in graph.tensors.values())
    if all(math.prod(max(size, 1) for size in shape) < MOST_ELEMENTS for shape in sizes):
        args = [zeros(param) for param in graph.params]
        counts = row_counts(graph.params, args)
        with contextlib.suppress(Error):
            interpret(graph, args, Constants(zeros), {}, watch)


def case(random, scratch):
    files, config = random.choices(list(MAKERS), list(MAKERS.values()))[0](random)
    for name, text in files.items():
        (scratch / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    (scratch / "loop.step").symlink_to("loop.step")
    try:
        graphs = lift(scratch / "main.step", config, random.choice([16, 16, 16, 1, 100, 2**20])).graphs
    except Error as error:
        assert error.diagnostic.hint and len(str(error).encode()) < 10_000
        raise
    if graphs and sum(len(graph.ops) for graph in graphs.values()) <= MOST_OPS:
        for graph in graphs.values():
            check_shapes(graph, random.choice([1, 2, 4, 5]))
        without = random.sample(PASSES, random.choice([0, 0, 0, 3]))
        emit(planned(graphs, job_for(without), random.choice(["f32", "f16", "q8_0"])).codes)
