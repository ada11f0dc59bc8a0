"""Every way to use a cache: how it is planned, and that it is right in any chunk, batch or order of calls."""

import os
import random

import numpy as np
import pytest
from agreement import TOLERANCES, assert_agree, assert_right, lane_for, state_of
from cache_programs import ATTENDED, FAST, SLOW, SPELT, SWEPT, cache_program
from plans import job_for, lifted, planned
from random_caches import random_caches

from lanec import PASSES
from lanec.ir.kernels.code import AttentionCode

EVERYTHING = bool(os.environ.get("LANEC_TEST_ALL"))


def plan_of(folder, body, context, cache="f16"):
    job = job_for()
    compiled = planned(lifted(folder, cache_program([body]).text, context), job, cache)
    return compiled, [note for note in job.notes if note.outcome == "slow"]


@pytest.mark.parametrize("name", FAST)
def test_nothing_is_stored_for_each_key_and_all_rows_run_at_once(name, tmp_path):
    (short, _), (long, slow) = (plan_of(tmp_path, FAST[name], context) for context in (1200, 12000))
    assert slow == [] and long.plan.steps["decode"].loops == ()
    assert short.plan.steps["decode"].row_bytes == long.plan.steps["decode"].row_bytes
    assert short.plan.state.dense_bytes == long.plan.state.dense_bytes
    if name in SPELT or name in SWEPT:
        assert any(isinstance(code, AttentionCode) for code in long.codes) == (name in SPELT)


@pytest.mark.parametrize("name", SLOW)
def test_what_stays_slow_is_reported_with_its_line(name, tmp_path):
    _, slow = plan_of(tmp_path, SLOW[name], 1200)
    assert {note.origin.span.text.strip() for note in slow} == {SLOW[name].split("; ")[-1]}
    assert all("follows `context`" in note.text for note in slow)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(6))
def test_each_agrees_with_the_interpreter_and_with_itself(part, tmp_path):
    bodies = list((FAST | SLOW).values())[part::6]
    for cache in TOLERANCES if EVERYTHING else [list(TOLERANCES)[part % 3]]:
        assert_right(tmp_path, cache_program(bodies), cache)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60 if EVERYTHING else 3))
def test_so_do_random_ones(seed, tmp_path):
    without = random.Random(seed).sample(PASSES, 4) if seed % 3 == 2 else ()
    assert_right(tmp_path, random_caches(seed, 6), list(TOLERANCES)[seed % 4 % 3], without=without)


def lanes_for(folder, names):
    program = cache_program([FAST[name] for name in names])
    return program.tokens, [lane_for(folder, program, target=target) for target in ("cpu", "numpy")]


def test_rollback_truncates_where_nothing_is_overwritten(tmp_path, monkeypatch):
    names = ["relu", "chosen", "forget gates from the cache", "written as they close", "written in a branch"]
    tokens, (lane, reference) = lanes_for(tmp_path, names)
    sequence = lane.sequence()
    sequence.prefill(tokens)
    with sequence.fork() as fork:
        for pos in (70, 64, 33, 31, 2):
            with monkeypatch.context() as patched:
                patched.setattr(lane, "execute", lambda *_: pytest.fail("it replays"))
                sequence.rollback(pos)
                rolled_back = state_of(sequence)
            fresh = reference.sequence()
            fresh.prefill(tokens[:pos])
            expected = [state_of(fresh), list(fresh.prefill([1, 2, 3])), state_of(fresh)]
            assert_agree([rolled_back, list(sequence.prefill([1, 2, 3])), state_of(sequence)], expected, 2e-4)
        fresh = reference.sequence()
        fresh.prefill(tokens)
        assert_agree([state_of(fork)], [state_of(fresh)], 2e-4)


def test_overwritten_caches_fork_roll_back_save_and_take_calls_out_of_order(tmp_path):
    names = ["one too far", "chosen, with the future", "closed blocks", "long blocks", "a short ring", "heads first"]
    tokens, lanes = lanes_for(tmp_path, names)

    def story(lane):
        sequence = lane.sequence()
        sequence.prefill(tokens[:34])
        fork = sequence.fork()
        seen = [sequence.prefill(tokens[34:]), fork.prefill([5] * 9), state_of(sequence)]
        sequence.rollback(50)
        sequence.save(tmp_path / "saved")
        restored = lane.restore(tmp_path / "saved")
        seen += [restored.prefill([7] * 5), restored.call("decode", 4, 20), restored.call("decode", 9, 70)]
        seen += [restored.prefill(tokens[:9], all_logits=True), state_of(restored), state_of(fork)]
        return [list(each) for each in seen]

    assert_agree(*map(story, lanes), 2e-4)


def test_a_saved_compressed_cache_holds_only_its_written_rows(tmp_path):
    program = cache_program([ATTENDED["overwritten"]])
    program.context = 100_000
    sequence = lane_for(tmp_path, program, target="cpu").sequence()
    sequence.prefill(program.tokens)
    sequence.save(tmp_path / "saved")
    assert (tmp_path / "saved").stat().st_size < 20_000
    assert np.count_nonzero(sequence.state["case0.keys"].any(axis=(1, 2))) == 19
