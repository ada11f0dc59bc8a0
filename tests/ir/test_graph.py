"""The builder, and what a `StepGraph` can tell."""

import pytest
from lifting import lift_text

from lanec.base.errors import Error
from lanec.ir.affine import Symbol, of
from lanec.ir.builder import Builder, assign_roles, check_shape
from lanec.ir.graph import Range, Tensor
from lanec.lang.attention import attention
from lanec.lang.emitter import Emitter

T = of(Symbol("T"))
PROGRAM = """
tensor gain[8]
tensor latent[context, 1, 8]
tensor flat[context, 8]
tensor first[context, 1, 4]
tensor second[context, 1, 4]
tensor scaled[context, 1, 8]
tensor memory[3, 1, 8]
tensor total[8]
step decode(token, pos) {
  row = token * exp(gain)
  latent[pos] := row
  flat[pos] := row
  first[pos] := row[:4]
  second[pos] := row[4:]
  scaled[pos] := row
  total := row
  q = total[none]
  a = attention(q, latent, latent[..., :6], pos)
  b = attention(q, unflatten(flat, [1, 8]), concat([first, second]), pos)
  c = attention(q, memory, memory)
  d = attention(q, scaled * 2, scaled * 2, pos)
  return a, b, c, d
}
"""


@pytest.fixture
def graph(tmp_path):
    return lift_text(tmp_path, PROGRAM).graphs["decode"]


def parameter(shape, dtype="f32"):
    return Tensor("x", shape, dtype, "parameter")


def test_roles(graph):
    assert [x.name for x in graph.of_role("parameter")] == ["token", "pos"]
    assert [x.name for x in graph.of_role("state")] == ["latent", "flat", "first", "second", "scaled", "total"]
    assert graph.readers("gain")[0].output in graph.of_role("constant")
    assert graph.bindings["row"] in graph.of_role("activation")
    with pytest.raises(Error, match="there is no role `weight`"):
        graph.of_role("weight")


def test_readers_follow_versions(graph):
    assert [op.kind for op in graph.readers("latent")] == ["write", "slice", "attention"]
    assert [op.kind for op in graph.readers("total")] == ["reshape"]  # a whole write reads nothing
    with pytest.raises(Error, match="did you mean `latent`"):
        graph.readers("latnet")


def test_caches_are_state_that_attention_reads_through_views(graph):
    assert graph.caches() == {"latent", "flat", "first", "second"}


def test_a_cache_read_only_through_slices(tmp_path):
    text = """
        tensor kv[context, 1, 8]
        step s(n) {
          kv[n] := n
          return attention(ones([1, 4]), kv[..., :4], kv[..., 4:])
        }
    """
    assert lift_text(tmp_path, text).graphs["s"].caches() == {"kv"}


def test_a_graph_prints_each_op_with_its_line(graph):
    lines = str(graph).splitlines()
    assert lines[0] == "step decode(token: i32[], pos: i32[])"
    assert "  state total: f32[8]" in lines
    assert any("= exp(gain)" in line and line.endswith("main.step:11") for line in lines)
    assert len(lines) == 2 + len(graph.declared) + len(graph.ops)


def test_views_that_change_nothing_add_no_op():
    b, x = Builder(), parameter((2, 3))
    assert (
        x is b.reshape(x, (2, 3)) is b.broadcast(x, (2, 3)) is b.transpose(x, (0, 1)) is b.slice(x, 1, Range(0, 1, 3))
    )
    assert b.ops == []


def test_a_requirement_is_kept_only_if_run_time_must_decide():
    b = Builder()
    b.require(T - 1, "always", "")
    b.require(T - 2, "sometimes", "")
    assert [op.attrs["message"] for op in b.ops] == ["sometimes"]
    with pytest.raises(Error, match="never"):
        b.require(-T, "never", "")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda b: b.map("add", parameter((2,)), parameter((3,))), "do not broadcast"),
        (lambda b: b.map("add", parameter(()), parameter((), "i32")), "does not take f32, i32"),
        (lambda b: b.reshape(parameter((3,)), ()), "cannot reshape"),
        (lambda b: b.transpose(parameter((T, 2)), (1, 0)), "must be the leading axis"),
        (lambda b: b.gather(parameter((3,)), [parameter(())], 0, "x"), "must be `i32`"),
        (lambda b: b.gather(parameter((0,)), [parameter((), "i32")], 0, "x"), "`x` is empty"),
        (lambda b: b.write(parameter((3,)), parameter((2,)), [Range(0, 1, 3)]), "cannot write"),
        (lambda b: check_shape((2**19, 2**19, 2)), "too large"),
    ],
)
def test_refusals(make, words):
    with pytest.raises(Error, match=words):
        make(Builder())


def test_roles_are_inferred_again_once_state_is_known():
    b, declared = Builder(), Tensor("t", (2,), "f32", "constant")
    result = b.map("neg", b.map("exp", declared))
    assert result.role == "constant"
    declared.role = "state"
    assign_roles(b.ops)
    assert result.role == "activation"


def test_a_score_keeps_only_what_depends_on_the_pair():
    b, keys, gain = Emitter(), parameter((3, 1, 2)), parameter(())

    def score(s, *_):
        return b.map("mul", s, b.map("exp", gain))

    attention(b, parameter((1, 2)), keys, keys, pos=None, scale=1.0, score=score)
    op = next(op for op in b.ops if op.kind == "attention")
    assert [inner.label for inner in op.score.ops] == ["mul"]
    assert [x.op.label for x in op.captured] == ["exp"]
