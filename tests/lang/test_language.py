"""What happens at compile time: values, names, config, paths, roles, and the forms that ops take."""

import math
from pathlib import Path

import numpy as np
import pytest
from lifting import interpreted, lift_text

from lanec.base.errors import Error
from lanec.ir.affine import Symbol, of

CONFIG = {"n": 3, "null": None, "off": False, "if": 1, "rope": {"type": "yarn", "list": [1, {"a": 2}, None]}}


@pytest.fixture
def lifted(tmp_path):
    return lambda text: lift_text(tmp_path, text, CONFIG)


@pytest.fixture
def shown(lifted):
    """The text of a compile-time value, after some statements."""

    def show(expression, above=""):
        with pytest.raises(Error) as failure:
            lifted(f'{above}\nresult = {expression}\nassert false, "<{{result}}>"')
        message = failure.value.diagnostic.message
        assert message.startswith("<"), str(failure.value)
        return message[1:-1]

    return show


@pytest.mark.parametrize(
    "expression",
    [
        *("1 + 2 * 3 - 4", "-2 ** 2", "2 ** -1", "2 ** 3 ** 2", "-7 // 2", "-7 % 3", "7.5 % -2", "6 / 3", "2 * 7 // 4"),
        *("1e-5", ".5 + 5.", "1_000", "0xff", "10 - 3 - 2", "1 if 0 else 2 if 0 else 3", "0 or 5", "2 and 3", "-(-3)"),
        *("not 1 == 2", "not 0 and 0", "1 or 0 and 0", "2 in [1, 2]", "2 not in [1, 2]", "1 < 2", "[1, 2] == [1, 2.0]"),
        *("[1] + [2] * 2", "[1, 2, 3][::-1][0]", "[1, 2, 3][-2:]", "'a' + 'b' * 2", "'b' in 'abc'", "'abc'[1:]"),
        *("'a' < 'b'", "len([1, 2]) + len('abc')", "sum([1, 2])", "max([1, 5, 2])", "abs(-2)", "round(2.5)"),
    ],
)
def test_expressions_read_as_in_python(shown, expression):
    assert shown(expression) == str(eval(expression)).lower()


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        ("i32(10 * 0.25)", "2"),
        ("i32(-2.7)", "-2"),
        ("i32(2 ** 31)", "-2147483648"),
        ("[floor(2.5), ceil(2.5), f32(2), minimum(2, 3), maximum(2, 2.5), clamp(7, 0, 5)]", "[2, 3, 2.0, 2, 2.5, 5]"),
        ("[sigmoid(0), relu(-1), rsqrt(4), where(true, 1, 2), softplus(-inf)]", "[0.5, 0, 0.5, 1, 0.0]"),
        ("[log(0), f16(0.1), pi]", f"[-inf, {float(np.float16(0.1))}, {math.pi}]"),
        ("[true + true, range(5, 0, -2), context, none]", "[2, [5, 3, 1], 16, none]"),
        ("zeros([2, 3]).shape", "[2, 3]"),
        ("[zeros([2]) == none, exp != none]", "[false, true]"),
        ('"a.{1 + 1}.{*}.{"x" if true else "y"}\\n # b"', "a.2.{*}.x\\n # b"),
        ("[config.n, config.rope.type, config.rope.list[1].a, config.if, config['n']]", "[3, yarn, 2, 1, 3]"),
        ("['n' in config, 'null' in config, 'type' in config.rope]", "[true, false, true]"),
        ("[config.absent ?? 1, config.null ?? 2, config.off ?? 3, none ?? 4]", "[1, 2, false, 4]"),
        ("[config.absent.deep ?? 1, config.absent * 2 ?? 2, sqrt(config.absent) ?? 3]", "[1, 2, 3]"),
        ("[config.a ?? config.b ?? 5, config.n ?? config.b, config.a or 1 ?? 2, 0 ?? 1 or 2]", "[5, 3, 2, 0]"),
        ("1 if config.a ?? true else missing", "1"),
    ],
)
def test_compile_time_values(shown, expression, text):
    assert shown(expression) == text


@pytest.mark.parametrize(
    ("above", "expression", "text"),
    [
        ("for i in range(3) { last = i * 2 }\nif true { y = 1 }", "[i, last, y]", "[2, 4, 1]"),
        ("a, b = 1, 2\na, b = b, a\n(c, d) = [a, b]", "[c, d]", "[2, 1]"),
        ("t = 0\nfor a, b in [[1, 2], [3, 4]] { t = t + a * b }", "t", "14"),
        ("if false { x = 1 }\nelse if true\n{\n x = 2\n} else { x = 3 }", "x", "2"),
        ("x = 1\nfn f() { return x }\nx = 2", "f()", "1"),
        ("x = 1\nfn f() { x = x + 1\n return x }", "[f(), f(), x]", "[2, 2, 1]"),
        ("fn f() { return exp(0) }\nfn exp(x) { return 7 }", "[f(), exp(0), sigmoid(0)]", "[1.0, 7, 0.5]"),
        ("fn f(x) { return x + 1 }\nfn f(x) { return f(f(x)) }", "f(0)", "2"),
        ("fn adder(n) {\n fn add(x) { return x + n }\n n = 0\n return add\n}", "adder(2)(3)", "5"),
        ("fn on(f, x) { return f(x) }\nfn g(x) { return on(abs, x) }", "on(g, -1)", "1"),
        ("fn f(a, b = 2, c = a + b) { return a, b, c }", "[f(1), f(c = 0, a = 5)]", "[[1, 2, 3], [5, 2, 0]]"),
        ("fn f() { for i in range(9) { if i == 2 { return i } } }\nfn g() { return }", "[f(), g()]", "[2, none]"),
        ("for layer in [1] { step, from = layer, 2 }\ntensor = 3", "[step, from, tensor]", "[1, 2, 3]"),
        ("x = [1,  # one\n\n 2,\n]\ny = (1 +\n 2)\nassert true, '{missing}'", "[x, y]", "[[1, 2], 3]"),
    ],
)
def test_names_and_functions(shown, above, expression, text):
    assert shown(expression, above) == text


def test_defaults_are_listed_once(lifted):
    text = "fn f(s = none) { return s ?? config.a ?? [2] }\nx = f(), f(), f(1), config.n ?? 0\nr = config.rope\n"
    defaults = lifted(text + "y = r.factor ?? r").defaults
    assert [(span.line, span.column, key, value) for span, key, value in defaults] == [
        (1, 25, "s", (2,)),
        (1, 30, "config.a", (2,)),
        (4, 5, "config.rope.factor", "config.rope"),
    ]


MODEL = """
tensor table[4]
tensor unused[2] = 1
tensor n[]: i32
folded = exp(table)
spare = log(table)
layer inner(name, x) {
  tensor weight[4]
  tensor other[4] from ["a.b", "/whole.path"]
  tensor many[2, 4] from "e.{*}.w"
  tensor memory[4] = table * 2
  y = silu(x * weight + memory)
  return y
}
layer outer(name, x) {
  return inner("in", x)
}
step first(n) {
  x = table
  x = outer("model.0", folded * n)
  return x
}
step second() {
  layer again(name) {
    tensor memory[4] = table * 2
    memory := memory + 1
  }
  again("model.0.in")
  n := 1
}
"""


def test_paths_roles_and_sources(lifted):
    result = lifted(MODEL)
    first, second = result.graphs["first"], result.graphs["second"]
    assert {x.name: (x.role, x.sources) for x in first.declared} == {
        "table": ("constant", ("table",)),
        "unused": ("constant", ()),
        "n": ("state", ()),
        "model.0.in.weight": ("constant", ("model.0.in.weight",)),
        "model.0.in.other": ("constant", ("model.0.in.a.b", "whole.path")),
        "model.0.in.many": ("constant", ("model.0.in.e.{*}.w",)),
        "model.0.in.memory": ("state", ()),
    }
    assert result.named == {x.name for x in first.declared}
    assert [x.name for x in second.declared] == ["table", "unused", "n", "model.0.in.memory"]
    assert first.tensors["model.0.in.memory"] is second.tensors["model.0.in.memory"]
    assert first.tensors["model.0.in.memory"].initial.op in second.ops
    assert first.tensors["unused"].initial.shape == (2,)
    assert first.params[0].name != "n" and first.of_role("parameter") == list(first.params)
    assert second.outputs == ()


def test_a_graph_holds_the_top_level_ops_that_it_needs(lifted):
    graphs = lifted(MODEL).graphs
    assert {op.origin.name for op in graphs["first"].ops} >= {"folded", "y"}
    assert not {op.origin.name for op in graphs["second"].ops} & {"folded", "spare"}
    assert graphs["first"].bindings["folded"].role == "constant"


def test_origins_and_bindings(lifted):
    graph = lifted(MODEL).graphs["first"]
    assert set(graph.bindings) == {"folded", "x", "model.0.in.y", "model.0.in.return", "model.0.return"}
    assert graph.bindings["x"] is graph.bindings["model.0.in.y"] is graph.outputs[0]
    span, calls, path, name, *_ = graph.outputs[0].origin
    assert (span.line, span.text[span.column - 1 :][: span.width]) == (12, "silu(x * weight + memory)")
    assert [(call.function, call.site.line) for call in calls] == [("outer", 20), ("inner", 16)]
    assert (path, name) == ("model.0.in", "y")


def test_what_reads_state_is_an_activation_even_if_a_later_step_is_the_writer(lifted):
    graphs = lifted("tensor t[]\nnext = t + 1\nstep read() { return next * 2 }\nstep write() { t := next }").graphs
    assert graphs["read"].outputs[0].role == "activation"
    run = interpreted(graphs)
    assert [run("read"), run("write"), run("read")] == [[2], [], [4]]


def test_a_constant_may_be_declared_twice(lifted):
    graph = lifted("layer f(name) {\n tensor w[2]\n return w\n}\nstep s() { return f('a'), f('a') }").graphs["s"]
    assert graph.outputs == (graph.declared[0],) * 2


def test_a_top_level_check_runs_in_every_step(lifted):
    graphs = lifted("tensor w[2]\nassert w > 0, 'w must be positive'\nstep s() { }").graphs
    with pytest.raises(Error, match="w must be positive"):
        interpreted(graphs, {"w": np.float32([1, -1])})("s")


def test_parameters(lifted):
    graph = lifted("N = 3\nstep s(a, b: f32, c[N, 2]: f32, d[T], e[T, N]: i32, f[T // 4]) { }").graphs["s"]
    rows = of(Symbol("T"))
    assert [(x.shape, x.dtype) for x in graph.params] == [
        *(((), "i32"), ((), "f32"), ((3, 2), "f32")),
        *(((rows,), "i32"), ((rows, 3), "i32"), ((rows // 4,), "i32")),
    ]


def test_a_later_step_replaces_an_earlier_one_and_may_call_it(lifted):
    graphs = lifted("step s(x[T]) { return x * T }\nstep s(y[R]) { return s(y[1:]) + 1 }").graphs
    np.testing.assert_array_equal(interpreted(graphs)("s", [[1, 2, 3]]), [[5, 7]])


def test_a_step_does_not_hide_a_tensor(lifted):
    graphs = lifted("tensor embed[2] = 3\nstep embed() { return embed }\nstep s() { return embed }").graphs
    assert graphs["s"].outputs == graphs["embed"].outputs == graphs["s"].declared


def test_a_file_without_steps(lifted):
    assert lifted("").graphs == lifted('use "nn.step"').graphs == {}


def test_the_chosen_experts_may_be_larger_than_an_activation(lifted):
    text = "tensor w[8, 32768, 32768]\nstep s(ids[4], x[32768]: f32) { return vecmat(x, w[ids]) }"
    assert lifted(text).graphs["s"].outputs[0].shape == (4, 32768)


@pytest.mark.parametrize(
    ("expression", "labels"),
    [
        ("w @ x", "matvec"),
        ("m @ w", "transpose matvec"),
        ("matvec(w[ids], x)", "check gather matvec"),
        ("w[1]", "slice reshape"),
        ("x ** 2", "mul"),
        ("n // 2", "floordiv"),
        ("repeat(x, 2)", "reshape broadcast reshape"),
        ("rms_norm(x, 0.1)", "mul sum div add sqrt div mul"),
        ("silu(x)", "neg exp add div"),
        ("top_k(x, 2)", "top_k gather"),
        ("take_along(m, ids[none])", "reshape check iota reshape gather"),
    ],
)
def test_the_forms_that_back_ends_rely_on(lifted, expression, labels):
    text = f"tensor w[4, 4]\nstep s(x[4]: f32, m[2, 4]: f32, ids[3], n) {{ return {expression} }}"
    assert " ".join(op.label for op in lifted(text).graphs["s"].ops if op.kind != "literal") == labels


def test_a_cache_is_written_at_pos_itself(lifted):
    graph = lifted("tensor keys[context, 2]\nstep decode(token, pos) { keys[pos] := token }").graphs["decode"]
    assert graph.ops[-1].inputs[2:] == (graph.params[1],)


def test_the_manuals_first_example(tmp_path):
    example = (Path(__file__).parents[2] / "docs/language.md").read_text(encoding="utf-8").split("```")[1]
    graph = lift_text(tmp_path, example, {"hidden_size": 8, "num_attention_heads": 2, "vocab_size": 5}).graphs["decode"]
    assert graph.tensors["smooth.average"].role == "state" and graph.outputs[0].shape == (5,)
