"""Long programs lift; programs past a limit are refused; nothing exhausts Python's stack."""

import tracemalloc

import numpy as np
import pytest
from lifting import interpreted, lift_text

from lanec.base.errors import Error, suggest
from lanec.lang import emitter, pace
from lanec.lang.sources import source_of
from lanec.lang.statements import Runner
from lanec.lang.steps import run_step

N = 2000


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (" + ".join(["x"] * N), 2 * N),
        (" ?? ".join(["config.a"] * N + ["x"]), 2),
        (" and ".join(["x > 0"] * N), True),
        ("x" + "[none][0]" * N, 2),
        ("(" * 60 + "x" + " + 1)" * 60, 62),
    ],
    ids=["sum", "defaults", "and", "subscripts", "brackets"],
)
def test_long_expressions(tmp_path, expression, expected):
    assert interpreted(lift_text(tmp_path, f"step s(x) {{ return {expression} }}").graphs)("s", [2]) == [expected]


def test_a_long_chain_of_else_if(tmp_path):
    arms = " else ".join(f"if n == {at} {{ return {at} }}" for at in range(1000))
    assert interpreted(lift_text(tmp_path, f"n = 999\nstep s() {{ {arms} }}").graphs)("s") == [999]


def test_a_loop_of_a_million_iterations(tmp_path):
    assert lift_text(tmp_path, "for i in range(1000000) { }\nassert i == 999999").graphs == {}


def nested(body):
    """Forty functions, each of which runs `body` with `g` as the one before."""
    return f"f = exp\nfor i in range(40) {{\n g = f\n fn f(x, a = 0, b = 0, c = 0) {{\n{body}\n}}\n}}\ny = f(0)"


DEEP = "calls, blocks and expressions nest too deeply here"
ONE = "ones([1, 1, 1])"
REFUSED = {
    "signs": ("x = " + "-" * N + "1", "this nests too deeply"),
    "nots": ("x = " + "not " * N + "1", "this nests too deeply"),
    "powers": ("x = " + "1 ** " * N + "1", "this nests too deeply"),
    "conditionals": ("x = " + "1 if 0 else " * N + "1", "this nests too deeply"),
    "calls in calls": ("x = " + "exp(" * N + "1" + ")" * N, "this nests too deeply"),
    "blocks": ("if true {\n" * N + "}\n" * N, "this nests too deeply"),
    "blocks in calls": (nested("if true {\n" * 50 + "g(x)" + "}" * 50), DEEP),
    "arguments in calls": (nested("return " + "abs(" * 50 + "g(x)" + ")" * 50), DEEP),
    "scores in scores": (nested(f"x = - -attention({ONE}, {ONE}, {ONE}, score = g)"), DEEP),
    "a name": ("a" * 1001 + " = 1", "this name is too long"),
    "digits": ("x = " + "9" * 10**5, "this integer is too large"),
    "squares": ("x = 3\nfor i in range(99) { x = x * x }", "this integer is too large"),
    "a doubling list": ("x = range(999)\nfor i in range(99) { x = [x, x] }", "a list or loop of"),
    "a repeated string": ("x = 'a' * 10 ** 30", "this string is too long"),
    "a huge range": ("x = range(10 ** 30)", "a list or loop of"),
    "doubling rows": ("step s(x[T]) { for i in range(99) { x = concat([x, x]) } }", "the row count `"),
    "many row counts": (
        "step s(x[T]) { ns = []\nfor i in range(2, 999) { ns = ns + [T // i] }\ny = split(x, ns) }",
        "this row count is too involved",
    ),
    "slices of rows": ("step s(x[T]) { for i in range(999) { x = x[2:] } }", "this row count is too involved"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(tmp_path, name):
    text, message = REFUSED[name]
    with pytest.raises(Error) as failure:
        lift_text(tmp_path, text)
    assert failure.value.diagnostic.message.startswith(message)
    assert len(str(failure.value)) < 2000


@pytest.mark.parametrize(
    "text",
    [
        "for i in range(9999) { for j in range(9999) { } }",
        nested("return g(x) + g(x)"),
        f"xs = range(500)\nfor i in range(500) {{ {', '.join('a' * 500)} = xs }}",
    ],
    ids=["loops", "calls", "names"],
)
def test_total_work_is_bounded(tmp_path, monkeypatch, text):
    monkeypatch.setattr(emitter, "MAX_WORK", 200_000)  # the real bound takes seconds to reach
    with pytest.raises(Error, match="this program takes too much work to unroll"):
        lift_text(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("for i in range(9999) { for j in range(9999) { } }", "too much work"),
        ("for i in range(999999) { for j in range(999999) { } }", "too much work"),
        ("step s(x) { for i in range(999999) { x = x + 1 } }", "too many ops"),
    ],
)
def test_a_runaway_loop_is_refused_early(text, message, tmp_path, monkeypatch):
    monkeypatch.setattr(pace, "SAMPLE_WORK", 10_000)
    (tmp_path / "main.step").write_text(text)
    runner = Runner({})
    with pytest.raises(Error, match=message):
        for step in runner.load(source_of(tmp_path / "main.step")).steps.values():
            run_step(runner, step)
    assert runner.emitter.work < emitter.MAX_WORK / 30


@pytest.mark.parametrize(
    "body",
    [
        "for i in range(1000) { if i < 2 { for j in range(2000) { } } }",
        "for i in range(1000) { for j in range(100) { }\n if i == 20 { return } }",
        "for i in range(150) { for j in range(150 - i) { } }",
    ],
    ids=["a costly start", "a return", "ever cheaper iterations"],
)
def test_a_loop_that_will_fit_is_not_refused(body, tmp_path, monkeypatch):
    monkeypatch.setattr(pace, "SAMPLE_WORK", 400)
    monkeypatch.setattr(emitter, "MAX_WORK", 45_000)
    assert lift_text(tmp_path, f"step s() {{ {body} }}").graphs


def test_arithmetic_on_a_row_count_wraps_however_far_it_goes(tmp_path):
    text = "step s(x[T]) { v = T\n for i in range(65) { v = v + v + v }\n return v }"
    assert interpreted(lift_text(tmp_path, text).graphs)("s", [[0, 0]]) == [(2 * 3**65 + 2**31) % 2**32 - 2**31]


def test_functions_take_no_memory_for_the_names_above_them(tmp_path):
    text = "".join(f"fn f{at}() {{ }}\n" for at in range(1000))
    lift_text(tmp_path, text)  # so that the next lift finds it parsed
    tracemalloc.start()
    lift_text(tmp_path, text)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 << 20  # a copy of the names for each would take 13 MB


def test_ops_are_bounded_for_each_step(tmp_path, monkeypatch):
    monkeypatch.setattr(emitter, "MAX_OPS", 100)
    step = "step {}(x) {{ for i in range({}) {{ x = -x }} }}\n".format
    assert len(lift_text(tmp_path, step("a", 100) + step("b", 100)).graphs) == 2
    with pytest.raises(Error, match="this step has too many ops"):
        lift_text(tmp_path, step("a", 101))


def test_use_nests_only_so_deep(tmp_path):
    for at in range(20):
        (tmp_path / f"{at}.step").write_text(f'use "{at + 1}.step"')
    with pytest.raises(Error, match="`use` nests too deeply here"):
        lift_text(tmp_path, 'use "0.step"')


def test_a_suggestion_is_found_among_many_names():
    known = [f"layers.{layer}.experts.{expert}.up.weight" for layer in range(40) for expert in range(64)]
    assert suggest("layers.21.expert.12.up.weight", known) == "did you mean `layers.21.experts.12.up.weight`?"


def test_a_config_that_is_not_json(tmp_path):
    with pytest.raises(Error, match=r"`config\.a` is a Python `set`"):
        lift_text(tmp_path, "x = config.a", {"a": {1}})


def test_a_tensor_that_memory_cannot_hold(tmp_path):
    text = "step s(x[T]) { return x[:, none] + zeros([2147483647]) }"  # a petabyte
    with pytest.raises(Error, match=r"no memory for a tensor f32\[T, 2147483647\]\n.*main.step:1"):
        interpreted(lift_text(tmp_path, text).graphs)("s", [np.zeros(2**17, np.int32)])


@pytest.mark.parametrize(("heads", "features"), [(0, 4), (2, 0)])
def test_attention_with_an_empty_result(tmp_path, heads, features):
    call = f"attention(ones([{heads}, 4]) * n, ones([3, 1, 4]), ones([3, 1, {features}]), score = f)"
    text = f"fn f(s, head, i, j) {{ return [s, -s][head % 2] }}\nstep s(n) {{ return {call} }}"
    assert interpreted(lift_text(tmp_path, text).graphs)("s", [1])[0].shape == (heads, features)
