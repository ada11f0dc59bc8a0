"""Each graph pass: the ops without it and with it, and the near misses that it must leave alone."""

import subprocess
import sys

import numpy as np
import pytest
from lifting import interpreted
from plans import job_for, lifted, noted
from snippets import ARGUMENTS, WEIGHTS, snippets

import lanec
from lanec.ir.pipeline import PIPELINE, Program, program_after

STATE = "tensor s[320]; "
MATRIX = "tensor m[320, 320]; new = m / 2 + outer(x, y); "

# The pass, a body, its ops without the pass, and with it.
REWRITES = [
    ("dead_code", "unused = exp(w @ x); return -x", "product exp neg", "neg"),
    ("identities", "return --(x * 1 + 0)", "mul add neg neg", ""),
    ("identities", "return transpose(transpose(outer(x, y)))", "mul transpose transpose", "mul"),
    ("identities", "return concat([x, y])[320:][:8]", "concat slice slice", "slice"),
    ("common", "return x * y + y * x", "mul mul add", "mul add"),
    ("common", "return table[n] * table[n]", "check lookup check lookup mul", "check lookup mul"),
    ("spelt_products", "return sum(w * x)", "mul sum", "product"),
    ("spelt_products", "return sum(w * x[:, none], axis = 0)", "mul sum", "product"),
    ("scaled_products", "return (w * y) @ x", "mul matvec", "mul product"),
    ("scaled_products", "return transpose(w * y) @ x", "mul transpose matvec", "transpose product mul"),
    ("split_products", "a, b = split(joint @ x, 2); return a * b", "product slice slice mul", "product product mul"),
    (
        "stored_values",
        MATRIX + "z = new @ x; m := new; return z",
        "div mul add matvec write",
        "div mul add write matvec",
    ),
]

# The pass, a body that it must not change, and the reason that `explain` gives, if any.
NEAR_MISSES = [
    ("dead_code", 'assert n > 0, "positive"; return x', None),
    ("dead_code", STATE + "s := exp(x); return y", None),
    ("identities", "return 0 - x, 1 / x, x * 0", None),
    ("identities", "return concat([x, y])[316:324]", None),
    ("common", "return (x - y) * (y - x)", None),
    ("common", STATE + "a = exp(s); s := x; return a + exp(s)", None),
    ("spelt_products", "terms = w * x; return sum(terms), terms[0]", "its terms are read elsewhere"),
    ("spelt_products", "return sum(w * x, axis = 0)", None),
    ("spelt_products", "return max(w * x)", None),
    ("scaled_products", "return (w * outer(x, y)) @ x", "varies along both of its axes"),
    ("scaled_products", "return (w + y) @ x", None),
    ("split_products", "z = joint @ x; return z[:320], z", "it is also read whole"),
    ("split_products", "z = joint @ x; return z[:400], z[240:]", "its slices overlap"),
    ("stored_values", MATRIX + "z = new @ x + m @ y; m := new; return z", "old contents are still needed"),
    ("stored_values", MATRIX + "z = matvec(w, new); m := new; return z", "more than one sum"),
]


def optimised(folder, body, without=(), **capabilities):
    """The graph and the job, once the graph is seen to mean what the program did."""
    job, graphs = job_for(without, **capabilities), lifted(folder, snippets(body).text)
    graph = program_after("target", Program({"run0": graphs["run0"]}), job).steps["run0"]
    before, after = interpreted(graphs, WEIGHTS), interpreted({"run0": graph}, WEIGHTS)
    for _ in range(2):
        for ours, theirs in zip(after("run0", ARGUMENTS), before("run0", ARGUMENTS), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    return graph, job


def ops_of(graph, hidden=("reshape", "broadcast", "copy")):
    return " ".join(op.label for op in graph.ops if op.output.role != "constant" and op.kind not in hidden)


@pytest.mark.parametrize(("name", "body", "before", "after"), REWRITES)
def test_a_rewrite(name, body, before, after, tmp_path):
    assert ops_of(optimised(tmp_path, body, [name])[0]) == before
    graph, job = optimised(tmp_path, body)
    assert ops_of(graph) == after
    assert noted(job, name, "matched")


@pytest.mark.parametrize(("name", "body", "reason"), NEAR_MISSES)
def test_a_near_miss(name, body, reason, tmp_path):
    graph, job = optimised(tmp_path, body)
    assert ops_of(graph) == ops_of(optimised(tmp_path, body, [name])[0])
    assert not noted(job, name, "matched")
    assert reason is None or reason in noted(job, name, "missed")


def test_every_pass_has_a_test():
    names = [each.name for each in PIPELINE]
    below = {"products", "lower", "long_sums", "fold", "copies"}
    below |= {"position_axis", "spelt_attention", "sweeps"}  # in test_caches.py
    for table in (REWRITES, NEAR_MISSES):
        assert {row[0] for row in table} | below == set(names[names.index("caches") + 1 : names.index("target")])


def test_the_passes_that_users_can_name_stay():
    released = "dead_code identities common spelt_products scaled_products split_products stored_values fold"
    released += " elementwise dead_rows strips epilogues prologues pack chains waves memory"
    assert set(lanec.PASSES) >= set(released.split())


def test_importing_lanec_or_its_command_line_imports_no_pipeline():
    code = "import sys, lanec, lanec.cli.app; sys.exit('lanec.ir.pipeline' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_matmuls_take_constant_and_gathered_matrices(tmp_path):
    graph, _ = optimised(tmp_path, "return w @ x, x @ stack[n], table[n], outer(x, y) @ x")
    assert ops_of(graph) == "product check product check lookup mul matvec"


def test_a_matrix_that_is_rearranged_at_run_time_is_announced(tmp_path):
    graph, job = optimised(tmp_path, "return stack[:, n] @ x")
    assert ops_of(graph) == "check gather matvec"
    assert "read as plain f32" in noted(job, "products", "slow")


def test_only_the_fused_op_that_a_target_lacks_is_lowered(tmp_path):
    graph, job = optimised(tmp_path, "return stack[n] @ x, table[n]", ops=job_for().target.ops - {"product"})
    assert ops_of(graph) == "check gather matvec check lookup"
    assert "has no `product`" in noted(job, "lower", "slow")


@pytest.mark.parametrize(
    ("body", "ops"),
    [
        ("return sum(repeat(x, 128))", "sum sum"),
        ("return sum(repeat(x, 103))", "slice slice sum sum sum add"),
        ("return sum(repeat(x, 102)), max(repeat(x, 128))", "sum max"),
        ("return repeat(x, 128) @ repeat(y, 128)", "transpose matvec sum"),
    ],
)
def test_only_long_sums_are_taken_in_blocks(body, ops, tmp_path):
    assert ops_of(optimised(tmp_path, body)[0]) == ops


def test_folding_leaves_no_arithmetic_on_constants(tmp_path):
    def constant_ops(body, without=()):
        graph, _ = optimised(tmp_path, body, without)
        return [op.label for op in graph.ops if op.output.role == "constant" and op.kind != "literal"]

    assert constant_ops("return x * exp(w @ g)", ["fold"]) == ["matvec", "exp"]
    assert constant_ops("return x * exp(w @ g)") == []
    assert constant_ops("return n + arange(320)") == ["iota"]  # cheaper to count than to load


@pytest.mark.parametrize(
    ("body", "ops"),
    [
        (STATE + "old = s; s := x; return old + s", "copy write add"),
        (STATE + "old = s * 2; s := x; return old + s", "mul write add"),
        (STATE + "s := x; return w @ s + s", "write product add"),
    ],
)
def test_state_is_copied_only_where_it_must_be(body, ops, tmp_path):
    assert ops_of(optimised(tmp_path, body)[0], hidden=()) == f"{ops} copy"  # the last is the result's
