"""The ways of cutting up work that only many threads bring about: the same bits as one thread, and their counts."""

import numpy as np
import pytest
from compiling import as_list, compile_text
from goldens import EVERYTHING
from machines import ON_HOST, use_machine

from lanec.tools.explain import explain
from lanec.tools.outline import outline

THREADS, DEPTH = 12, 700
PROGRAM = """
tensor table[64, 16]
tensor indexed[context, 16]
tensor keys[context, 1, 16]
tensor queries[24, 16]
tensor w[2560, 2048]
tensor experts[3, 128, 2048]

step decode(token, pos) {
  x = table[token]
  indexed[pos] := x
  keys[pos] := x[none]
  scores = sum(relu((queries * x) @ transpose(indexed)), axis = 0)
  best, ids = top_k(where(arange(context) <= pos and arange(context) > pos - 500, scores, -inf), 40)
  return best, ids, attention(queries * x, keys, keys, pos)
}
step matmul(x[T, 2048]: f32) { return x @ transpose(w) }
step routed(x[T, 2048]: f32, ids[T]) { return matvec(experts[ids], x) }
step vector(x[2048]: f32) { return w @ x }
"""


def results(folder, threads):
    sequence = compile_text(folder, PROGRAM, target="cpu", context=1024, threads=threads).sequence()
    random, got = np.random.default_rng(0), []
    tokens = random.integers(0, 64, DEPTH)  # they repeat, so that scores tie
    for part in np.split(tokens, [1, 30, 33, 128, 129, 690, 698, 699]):
        got += as_list(sequence.prefill(part))
    x = random.normal(size=(203, 2048)).astype(np.float32)
    return [*got, sequence.call("matmul", x[:101]), sequence.call("routed", x, random.integers(0, 3, len(x)))]


@pytest.mark.parametrize("machine", [ON_HOST[0], *["asan", "tsan"] * bool(EVERYTHING)])
def test_many_threads_give_the_bits_of_one(machine, tmp_path, monkeypatch):
    use_machine(machine, monkeypatch)
    for many, one in zip(results(tmp_path, THREADS), results(tmp_path, 1), strict=True):
        assert many.tobytes() == one.tobytes()


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("threads") / "cut.step"
    path.write_text(PROGRAM)
    return path


def waves(program, threads, phase):
    model = outline(program, target="cpu", context=1024, threads=threads, chunk=203)
    return explain(model, depth=DEPTH)["parallelism"]["phases"][phase]["waves"]


def test_those_cuts_take_a_second_round_and_repeat_little(program):
    for phase in ("matmul", "routed"):
        (wave,) = waves(program, THREADS, phase)
        assert wave["rounds"] == 2 and wave["repeated"] < 0.3
    (wave,) = (wave for wave in waves(program, THREADS, "decode, one token") if "attention" in wave["labels"])
    assert wave["rounds"] == 2 and len(wave["labels"]) == 2  # with the sweep
    assert wave["tasks"] > 2 * 6  # each has 6 spans of keys, and attention slices its heads too


@pytest.mark.parametrize(("threads", "tiles_each"), [(1, 80), (16, 5), (64, 2), (200, 1)])
def test_the_bound_follows_from_the_tasks(program, threads, tiles_each):
    (wave,) = waves(program, threads, "vector")
    assert wave["tasks"] == 80 and wave["bound"] == pytest.approx(80 / tiles_each, rel=0.02)
    assert (wave["repeated"] > 0) == (threads > 1)  # each thread prepares the vector
