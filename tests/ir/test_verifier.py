"""Each check of the verifier finds a fault that is planted for it. The whole suite runs with it on."""

from dataclasses import replace

import pytest
from plans import job_for, lifted

from lanec.ir import pipeline
from lanec.ir.builder import moved
from lanec.ir.graph import Op, Tensor
from lanec.ir.kernels.kernel import LOGITS_ROWS
from lanec.ir.pipeline import Program, program_after, step_faults

PROGRAM = """
tensor keys[context, 1, 8]
tensor total[8]
fn capped(s, head, query, key) {
  return tanh(s)
}
step f(x[8], pos) {
  y = exp(x)
  total := total + y
  z = cumsum(total)
  total := z * y
  return attention(z[none], keys, keys, pos, score = capped), y
}
"""


@pytest.fixture
def after(tmp_path):
    def step(name):
        found = program_after(name, Program(lifted(tmp_path, PROGRAM)), job_for(["chains"])).steps["f"]
        assert not step_faults(found)
        return found

    return step


def assert_found(step, words):
    assert any(words in fault for fault in step_faults(step)), step_faults(step)


def labelled(graph, label):
    return [op for op in graph.all_ops() if op.label == label]


@pytest.mark.parametrize(
    ("label", "field", "value", "words"),
    [
        ("exp", "shape", (9,), "should give f32[8]"),
        ("exp", "dtype", "i32", "should give f32[8]"),
        ("exp", "dtype", "i32", "`add` does not take f32, i32"),
        ("exp", "role", "constant", "should have activation"),
        ("exp", "name", "x", "`x` names two tensors"),
        ("exp", "op", None, "is not the op that its output names"),
        ("exp", "state", Tensor("other", (8,), "f32", "state"), "gives a version of state, but writes none"),
        ("write", "state", None, "does not give a version of the state"),
        ("tanh", "shape", (2,), "= tanh(score)`, which should give f32[]"),
    ],
)
def test_a_wrong_output(label, field, value, words, after):
    graph = after("target")
    setattr(labelled(graph, label)[0].output, field, value)
    assert_found(graph, words)


def test_ops_out_of_order_or_missing(after):
    graph = after("target")
    assert_found(replace(graph, ops=graph.ops[::-1]), "before it is defined")
    assert_found(replace(graph, ops=graph.ops[:-1]), "is never defined")
    assert_found(replace(graph, declared=()), "uses `total` before it is defined")


def test_a_write_to_an_old_version(after):
    graph = after("target")
    first, second = labelled(graph, "write")
    stale = moved(second, (first.target, second.value))
    assert_found(replace(graph, ops=tuple(stale if op is second else op for op in graph.ops)), "already overwritten")


def test_kernels_out_of_order_missing_or_twice(after):
    step = after("chains")
    assert_found(replace(step, kernels=step.kernels[1:]), "before it is written")
    assert_found(replace(step, kernels=step.kernels[::-1]), "uses `total` out of the program's order")
    assert_found(replace(step, kernels=step.kernels[:-1]), "no kernel writes the result")
    assert_found(replace(step, kernels=[replace(step.kernels[0]), *step.kernels]), "two kernels write")


def test_a_kernel_that_reads_rows_which_were_skipped(after):
    step = after("chains")
    first, *rest = step.kernels
    assert_found(replace(step, kernels=[replace(first, rows=LOGITS_ROWS), *rest]), "rows that are never computed")


def test_an_access_that_does_not_fit(after):
    step = after("chains")
    first, *rest = step.kernels
    (stage,) = first.stages
    for wrong in ({"at": ()}, {"dtype": "i32"}, {"slot": 7}):
        broken = stage._replace(nest=stage.nest._replace(out=stage.nest.out._replace(**wrong)))
        assert_found(replace(step, kernels=[replace(first, stages=(broken,)), *rest]), "does not fit its operand")


def test_wrong_waves(after):
    step = after("waves")
    first, second, *rest = step.waves
    assert_found(replace(step, waves=[first + second, *rest]), "in wave 0, one kernel writes")
    assert_found(replace(step, waves=[first, *rest]), "do not hold each kernel once")


def test_a_wrong_memory_plan(after):
    step = after("memory")
    for offset, words in [(0, "which is still needed"), (1 << 20, "outside its arena")]:
        assert_found(replace(step, offsets=dict.fromkeys(step.offsets, offset)), words)


def test_the_pass_at_fault_is_named_and_users_pay_nothing(tmp_path, monkeypatch):
    faulty = pipeline.each("reverse", lambda graph, job: replace(graph, ops=graph.ops[::-1]))
    monkeypatch.setattr(pipeline, "PIPELINE", [faulty])
    program = Program(lifted(tmp_path, PROGRAM))
    with pytest.raises(AssertionError, match="step `f` is invalid after the pass `reverse`"):
        program_after("reverse", program, job_for())
    monkeypatch.delenv("LANEC_VERIFY")
    monkeypatch.setattr(pipeline, "step_faults", lambda step: pytest.fail("it was verified"))
    program_after("reverse", program, job_for())


def test_a_primitive_can_be_defined_in_any_module_and_is_frozen():
    class Scaled(Op):
        kind = "scaled"
        x: Tensor
        others: tuple[Tensor, ...]
        by: float

    x, y = (Tensor(name, (), "f32", "parameter") for name in "xy")
    op = Scaled(x, (y, y), by=2.0).with_inputs([y, x])
    assert (op.x, op.others, op.inputs, op.attrs, repr(op)) == (y, (x,), (y, x), {"by": 2.0}, "scaled(y, x, by=2.0)")
    with pytest.raises(AttributeError, match="build another op"):
        op.by = 3.0
    with pytest.raises(TypeError, match="follows an attribute"):
        type("Wrong", (Scaled,), {"__annotations__": {"late": Tensor}})
