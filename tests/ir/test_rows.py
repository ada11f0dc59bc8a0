"""Odd but legal uses of state: how each is classified, and that all ways to run its rows agree."""

import pytest
from agreement import TOLERANCES, assert_agree, assert_right, attempt, lane_for, outcomes, state_of
from plans import job_for, lifted, planned
from random_values import Program
from state_programs import APPEND, CACHES, DECLARED, LOOP, OTHER_STATE, RING, SCAN, WEIGHTS, program_of

import lanec


def classes(folder, body, cache):
    job = job_for()
    compiled = planned(lifted(folder, program_of([body]).text), job, cache)
    texts = [note.text for note in job.notes if note.stage == "rows"]
    return sorted(name for text in texts for name in (APPEND, SCAN, RING, LOOP) if name in text), compiled


@pytest.mark.parametrize("name", [*CACHES, *OTHER_STATE])
def test_classification(name, tmp_path):
    body, expected = (CACHES | OTHER_STATE)[name]
    for cache in ("f32", "f16"):
        found, compiled = classes(tmp_path, body, cache)
        assert found == sorted(expected)
        assert len(compiled.plan.steps["decode"].loops) == expected.count(LOOP)
    assert set(classes(tmp_path, body, "q8_0")[0]) == set(expected)  # such a cache is two tensors


@pytest.mark.parametrize("cache", TOLERANCES)
@pytest.mark.parametrize("name", CACHES)
def test_no_activation_grows_with_the_context(name, cache, tmp_path):
    text = program_of([CACHES[name][0]]).text
    short, long = (planned(lifted(tmp_path, text, context), cache=cache).plan for context in (128, 8192))
    assert short.steps["decode"].row_bytes == long.steps["decode"].row_bytes


@pytest.mark.parametrize("cache", TOLERANCES)
def test_caches_agree(cache, tmp_path):
    assert_right(tmp_path, program_of([body for body, _ in CACHES.values()]), cache)


@pytest.mark.parametrize("optimize", [True, False])
def test_other_state_agrees(optimize, tmp_path):
    bodies = [body for name, (body, _) in OTHER_STATE.items() if name != "failing assert"]
    assert_right(tmp_path, program_of(bodies), optimize=optimize)


def test_a_failing_assert_undoes_its_chunk(tmp_path):
    program = program_of([OTHER_STATE["failing assert"][0]])
    lane = assert_right(tmp_path, program)
    sequence, untouched = lane.sequence(), lane.sequence()
    for each in (sequence, untouched):
        each.prefill(program.tokens[:15])
    assert "the twentieth fails" in attempt(sequence.prefill, program.tokens[:10])
    assert_agree([[sequence.decode(2)], state_of(sequence)], [[untouched.decode(2)], state_of(untouched)])


def test_a_loop_over_time_is_announced(tmp_path):
    path = tmp_path / "looped.step"
    path.write_text(program_of([OTHER_STATE["through a matmul"][0]]).text)
    with pytest.warns(lanec.Notice) as notices:
        lanec.compile(path, weights=WEIGHTS, target="cpu")
    assert any("looped.step:8" in str(notice.message) and LOOP in str(notice.message) for notice in notices)


AUTHORED = """
tensor keys[context, 2, 32]
tensor values[context, 2, 32]
step decode(token, pos) {{
  x = embed[token]
  keys[pos] := heads(wk @ x)
  values[pos] := heads(wv @ x)
  return flatten(attention(heads(wq @ x), keys, values, pos))
}}
step prefill(tokens[T], pos) {{
  x, at = embed[tokens], pos + arange(T)
  k, v = heads(matvec(wk, x)), heads(matvec(wv, x))
  {}
  return flatten(attention(heads(matvec(wq, x)), keys, values, at))[-1]
}}
"""
WRITES = {
    "in order": ("keys[at] := k\nvalues[at] := v", True),
    "backwards": ("keys[at[::-1]] := k[::-1]\nvalues[at] := v", False),
    "twice": ("keys[concat([at, at], axis = 0)] := concat([v, k], axis = 0)\nvalues[at] := v", False),
}


@pytest.mark.parametrize(
    ("name", "cache"), [("in order", "f32"), ("in order", "q8_0"), ("backwards", "f16"), ("twice", "f32")]
)
def test_an_authored_prefill_leaves_what_decoding_does(name, cache, tmp_path):
    writes, paged = WRITES[name]
    program = Program(70, DECLARED + AUTHORED.format(writes), WEIGHTS, tokens=[3, 1, 4, 10, 5] * 8)
    *steps, state = outcomes(lane_for(tmp_path, program, cache, target="numpy"), program)
    lane = lane_for(tmp_path, program, cache, target="cpu", chunk=13)
    assert all(slab.paged for slab in lane.backend.plan.state.slabs.values()) == paged
    sequence = lane.sequence()
    results = [[sequence.prefill(program.tokens[:-1])], [sequence.decode(program.tokens[-1])], state_of(sequence)]
    assert_agree(results, [*steps[-2:], state], TOLERANCES[cache])
