"""Run-time `if`: what it means, and that a call which does not take a branch does not do its work."""

from pathlib import Path

import numpy as np
import pytest
from agreement import TOLERANCES, assert_right, lane_for
from branch_programs import ROUTED, mixture_of_depths
from cuda_rig import EVERYTHING
from goldens import golden_config
from lifting import interpreted, lift_text
from plans import job_for, lifted, noted, planned
from random_branches import random_branches, switched_off

import lanec
from lanec.ir.passes.arm_writes import read_after_other_arms
from lanec.lanes.backends.cpu.native import interface
from lanec.tools.explain import explain
from lanec.tools.outline import outline

# A body of `step s(n)`, and its results for n = 0, 1, 2, 3 in turn.
MEANINGS = {
    "bindings": ("a, b = 1, 2; if n > 1 { a = 10 * n } else { b = 0.5 }; return a + b", [1.5, 1.5, 22, 32]),
    "a chain": (
        "if n == 0 { a = 5 } else if false { a = 0 } else if n < 3 { a = 6 } else { a = n }; return a",
        [5, 6, 6, 3],
    ),
    "a chain that ends early": (
        "a = 0; if n == 0 { a = 5 } else if true { a = 6 } else { a = x }; return a",
        [5, 6, 6, 6],
    ),
    "lists": ('p = ["a", 1]; if n % 2 { p = ["a", n] }; return len(p[0]) + p[1]', [2, 2, 2, 4]),
    "an arm's own names": (
        'if n > 0 { h = [1, 2]; for i in h { n = n + i } } else { h = "x" }; return n',
        [0, 4, 5, 6],
    ),
    "an expression": ("return 6 // n if n else -1", [-1, 6, 3, 2]),
    "returns in a loop": ("for i in range(3) { if n <= i { return 10 * i } }; return -1", [0, 10, 20, -1]),
    "a nested return": ("if n > 0 { if n == 2 { return 0 }; n = 10 * n }; return n + 1", [1, 11, 0, 31]),
    "every arm returns": ("if n < 2 { return 1 } else { return 2 }; return undefined", [1, 1, 2, 2]),
    "writes": ("tensor t[]; if n % 2 { t := t + n } else if n { t := 10 * t }; return t", [0, 1, 10, 13]),
    "a write after a return": (
        "tensor t[]; fn f() { if n == 1 { return }; t := t + 1 }; f(); t := t * 2; return t",
        [2, 4, 10, 22],
    ),
    "rows of a cache": ("tensor t[2] = 1; if n < 2 { t[n] := n + 5 }; return sum(t)", [6, 11, 11, 11]),
    "checks": ('a = 0; if n == 1 { assert n > 0, "no"; a = i32([7, 8])[n] }; return a', [0, 8, 0, 0]),
    "one state in both arms": (
        "layer c(name, by) { tensor t[]; t := t + by; return t }; "
        'if n % 2 { a = c("c", 1) } else { a = c("c", 10) }; return a',
        [10, 11, 21, 22],
    ),
    "in a score": (
        "fn f(s, h, i, j) { if j > n { return -inf }; return s }; k = f32(arange(4))[:, none, none]; "
        "return attention(zeros([1, 1]), k, k, score = f)[0, 0]",
        [0, 0.5, 1, 1.5],
    ),
}


def step_of(body):
    return f"step s(n) {{\n{body.replace('; ', chr(10))}\n}}\n"


@pytest.mark.parametrize("name", MEANINGS)
def test_meaning(name, tmp_path):
    body, results = MEANINGS[name]
    run = interpreted(lift_text(tmp_path, step_of(body)).graphs)
    assert [run("s", [n])[0] for n in range(4)] == results


def test_a_check_fails_in_a_branch_that_is_taken(tmp_path):
    run = interpreted(lift_text(tmp_path, step_of("if n > 1 { return i32([7, 8, 9])[n] }; return 0")).graphs)
    assert run("s", [2]) == [9]
    with pytest.raises(lanec.Error, match="index 3 is outside"):
        run("s", [3])


def test_the_interpreter_reads_no_weights_of_a_branch_that_is_not_taken(tmp_path):
    run = interpreted(lift_text(tmp_path, step_of("tensor absent[]; return absent * n if n else 2")).graphs, {})
    assert run("s", [0]) == [2]


@pytest.mark.parametrize("target", ["numpy", pytest.param("cpu", marks=pytest.mark.slow)])
def test_a_mixture_of_depths_is_the_model_on_the_routed_tokens_alone(target, tmp_path):
    program, wanted = mixture_of_depths()
    lane = lane_for(tmp_path, program, target=target)
    assert not lane.backend.notices
    np.testing.assert_allclose(lane.sequence().prefill(program.tokens, all_logits=True), wanted, atol=2e-5)


@pytest.mark.slow
def test_only_the_rows_that_take_a_branch_are_multiplied(tmp_path):
    program, _ = mixture_of_depths()
    lane, ffi, rows = lane_for(tmp_path, program, target="cpu", threads=1), interface(), []
    real = lane.backend._matrices[0].format

    @ffi.callback(ffi.typeof(real.multiply))
    def multiply(*arguments):
        rows.append(arguments[5])
        real.multiply(*arguments)

    counting = ffi.new("lc_format *", real[0])
    counting.multiply = multiply
    for matrix in lane.backend._matrices:
        matrix.format = counting
    sequence, taken = lane.sequence(), [token for token in program.tokens if token in ROUTED]
    sequence.prefill(program.tokens, all_logits=True)
    assert set(rows) == {len(taken)}
    rows.clear()
    sequence.decode(0)
    assert not rows
    sequence.decode(ROUTED[0])
    assert set(rows) == {1}


def guards_of(compiled):
    """For each matmul, attention and scan, the line of the branch whose rows it runs on."""
    launches = (x for wave in compiled.plan.steps["decode"].waves for x in wave)
    heavy = (x for x in launches if x.label.startswith(("matmul", "attention", "scan")))
    return [x.guard and x.guard.origin.span.line for x in heavy]


@pytest.mark.parametrize(
    ("body", "lines"),
    [
        ("if token > 1 { x = a @ x }; return b @ x", [4, None]),
        ("if token > 1 { x = a @ x } else { x = b @ x }; return x", [4, 4]),
        ("if token > 1 { x = a @ x; if x[0] > 0 { x = b @ x } }; return x", [4, 5]),
        ("if token > 1 { return x }; x = a @ x; if x[0] > 0 { return x }; return b @ x", [4, 6]),
        ("y = a @ x; if token > 1 { x = a @ x }; return x, y", [None]),  # one matmul, which all rows need
        ("tensor h[32]; if token > 1 { h := h / 2 + a @ x }; return x", [5, 5]),
        ("tensor h[32]; if token > 1 { h := tanh(a @ h + x) }; return x", [5]),  # in a loop over time
    ],
)
def test_which_kernels_are_guarded(body, lines, tmp_path):
    head = "tensor a[32, 32]\ntensor b[32, 32]\nstep decode(token, pos) { x = sin(token * arange(32))\n"
    assert guards_of(planned(lifted(tmp_path, head + body.replace("; ", "\n") + "\n}"))) == lines


def test_a_cache_that_several_arms_write_stays_append_only(tmp_path):
    text = """use "attention.step"
layer mix(name, x, pos, window = none) { return attend(x[none], x[none], x[none], pos, window = window) }
layer fill(name, x, pos) {
  tensor keys[context, 1, 32]
  tensor values[context, 1, 32]
  keys[pos] := -x
  values[pos] := x / 2
}
step decode(token, pos) {
  x = sin(token * arange(32))
  for i in range(2) {
    if token % 3 == i { x = mix(i, x, pos) } else if token > 4 { x = mix(i, -x, pos, 3) } else { fill(i, x, pos) }
  }
  return x
}"""
    graphs, job = lifted(tmp_path, text), job_for()
    assert not planned(graphs, job).plan.steps["decode"].loops
    assert planned(graphs, job_for(["arm_writes"])).plan.steps["decode"].loops
    ours, theirs = interpreted({"decode": read_after_other_arms(graphs["decode"], job)}), interpreted(graphs)
    for pos, token in enumerate([3, 1, 2, 5, 4, 6, 8, 7, 3]):
        np.testing.assert_array_equal(ours("decode", [token, pos]), theirs("decode", [token, pos]))


def test_early_exits_take_no_more_memory_with_depth(tmp_path):
    def row_bytes(depth):
        loop = f"for i in range({depth}) {{\nx = a @ x\nif x[0] > 0 {{ return b @ x }}\n}}\nreturn b @ -x"
        text = "tensor a[32, 32]\ntensor b[4096, 32]\n" + step_of(f"x = sin(n * arange(32)); {loop}")
        return planned(lifted(tmp_path, text)).plan.steps["s"].row_bytes[0]

    assert row_bytes(24) < row_bytes(6) + 4 * 4096


def test_what_cannot_be_skipped_is_reported(tmp_path):
    text = "tensor a[32, 32]\ntensor h[32]\n"
    text += "step decode(token, pos) { if h[0] < 1 { h := h + a @ sin(token * arange(32)) } }"
    planned(lifted(tmp_path, text), job := job_for())
    assert "this is not skipped" in noted(job, "branches", "slow")
    planned(lifted(tmp_path, text), job := job_for(fusions=frozenset()))
    assert "computes both sides" in noted(job, "branches", "slow")


def test_explain_shows_the_rows_of_a_bundled_block_in_a_branch(tmp_path):
    path = Path(__file__).parents[2] / "examples" / "depths.step"
    assert path.read_text() in (path.parents[1] / "docs" / "models.md").read_text()
    found = explain(outline(path, weights="random", config=golden_config("llama")))
    kernels = [x for wave in found["steps"]["decode"]["schedule"] for x in wave["kernels"]]
    rows = {x["rows"] for x in kernels if x["weight_bytes"] and "_proj" in x["path"] and "layers.1" in x["path"]}
    assert rows == {f"all, if {path}:6", f"logits, if {path}:6"} and not found["slow"]


@pytest.mark.parametrize("seed", range(100, 106))
def test_no_wave_has_a_hazard(seed, tmp_path):
    program = random_branches(seed)
    planned(lifted(tmp_path, program.text, program.context), job_for(switched_off(seed)), list(TOLERANCES)[seed % 3])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40) if EVERYTHING else (1, 3, 10, 11))
def test_random_programs_on_the_cpu(seed, tmp_path):
    assert_right(tmp_path, random_branches(seed, seed % 8 >= 6), list(TOLERANCES)[seed % 3], without=switched_off(seed))
