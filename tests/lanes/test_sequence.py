"""Fork, rollback, failed calls, the budget and windows, each held against a sequence that took the straight way."""

import sys

import numpy as np
import pytest
from compiling import compile_text
from small_lanes import COUNTER, KINDS, small_lane, state_of, tokens

import lanec
from lanec.base.checks import byte_size
from lanec.lanes.backends.pool import SLAB_BYTES, Memory

UNWINDOWED = ["attention", "recurrent", "hybrid"]


def straight(lane, ids):
    sequence = lane.sequence()
    if len(ids):
        sequence.prefill(ids)
    return sequence


def assert_continues_alike(sequence, other):
    assert sequence.pos == other.pos
    np.testing.assert_array_equal(*(s.fork().prefill([3, 1, 4], all_logits=True) for s in (sequence, other)))


@pytest.fixture(scope="module", params=["cpu", "numpy"])
def counter(request, tmp_path_factory):
    return compile_text(tmp_path_factory.mktemp("counter"), COUNTER, target=request.param, context=64, chunk=4)


@pytest.mark.parametrize("kind", UNWINDOWED)
def test_forks_do_not_see_each_other(kind):
    lane, shared = small_lane(kind), tokens(45)
    first = straight(lane, shared)
    before = lane.backend.usage()
    second = first.fork()
    assert lane.backend.usage() == before
    first.prefill(tokens(30, 1))
    second.prefill(tokens(9, 2))
    assert state_of(first) == state_of(straight(lane, shared + tokens(30, 1)))
    assert state_of(second) == state_of(straight(lane, shared + tokens(9, 2)))


@pytest.mark.parametrize("kind", KINDS)
def test_random_forks_and_rollbacks_give_the_bits_of_a_straight_run(kind):
    lane, random = small_lane(kind), np.random.default_rng(5)
    before = lane.backend.usage()
    lines = [(lane.sequence(), [])]
    for turn in range(70):
        sequence, ids = lines[random.integers(len(lines))]
        action = random.choice(["grow", "fork", "back", "just back"], p=[0.55, 0.1, 0.15, 0.2])
        if action == "grow" and len(ids) < 500:
            ids += (more := tokens(random.choice([1, 5, 33, 130]), turn))
            sequence.prefill(more)
        elif action == "fork":
            lines.append((sequence.fork(), list(ids)))
        else:
            del ids[random.integers(0 if action == "back" else max(0, len(ids) - 4), len(ids) + 1) :]
            sequence.rollback(len(ids))
        assert_continues_alike(sequence, straight(lane, ids))
        assert kind == "windowed" or turn % 5 or state_of(sequence) == state_of(straight(lane, ids))
    for sequence, _ in lines:
        sequence.close()
    assert lane.backend.usage() == before


@pytest.mark.parametrize("kind", KINDS)
def test_reused_memory_leaves_no_trace(kind):
    lane = small_lane(kind)
    first = state_of(straight(lane, [5, 6]))
    for sequence in [straight(lane, tokens(200, seed)) for seed in range(3)]:
        sequence.close()
    assert state_of(straight(lane, [5, 6])) == first


def test_a_large_block_is_cleared_to_its_edges():
    memory = Memory()
    whole = memory.zeros(SLAB_BYTES + 20000, "a test")
    memory.read(whole)[:] = 1
    memory.clear(whole.part(100, SLAB_BYTES + 9000))
    assert np.flatnonzero(np.diff(memory.read(whole))).tolist() == [99, SLAB_BYTES + 9099]


def test_rollback_keeps_the_calls_before_it_and_forgets_those_after(counter):
    sequence, expected = counter.sequence(), counter.sequence()
    for each in (sequence, expected):
        each.call("encode", 2)
        each.prefill([1, 2, 3])
    sequence.decode(4)
    sequence.call("encode", 5)
    sequence.rollback(3)
    assert state_of(sequence) == state_of(expected)
    assert sequence.state["shift"] == 2
    for pos in (-1, 4, 1.5):
        with pytest.raises(lanec.Error, match="`pos` cannot be"):
            sequence.rollback(pos)


def test_a_failed_call_changes_nothing(counter):
    first, second = straight(counter, [1, 2]), straight(counter, [3])
    before = state_of(first), state_of(second)
    with pytest.raises(lanec.Error, match="unlucky"):
        first.prefill([1, 2, 3, 4, 5, 6, 7, 8])
    with pytest.raises(lanec.Error, match="unlucky"):
        counter.decode([first, second], [1, 7])
    assert (first.pos, second.pos) == (2, 1)
    assert (state_of(first), state_of(second)) == before


@pytest.mark.parametrize("kind", KINDS)
def test_an_interrupted_prefill_changes_nothing(kind, monkeypatch):
    lane = small_lane(kind)
    sequence, run, passes = straight(lane, tokens(50)), lane.backend.run, []

    def interrupted(step, segments):
        passes.append(run(step, segments))
        if len(passes) == 4:
            raise KeyboardInterrupt
        return passes[-1]

    monkeypatch.setattr(lane.backend, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sequence.prefill(tokens(200, 1))
    assert state_of(sequence) == state_of(straight(lane, tokens(50)))


def test_the_budget_refuses_a_call_and_loses_nothing():
    layout = small_lane("hybrid").backend.plan.state
    lane = small_lane("hybrid", memory=layout.dense_bytes + 12 * layout.page_bytes)
    with lane.sequence() as sequence:
        for part in np.split(np.array(tokens(380)), 10):  # its snapshots must give way
            sequence.prefill(part)
        with pytest.raises(lanec.OutOfMemory, match="raise `memory`"):
            sequence.prefill(tokens(10))
        assert state_of(sequence) == state_of(straight(small_lane("hybrid"), tokens(380)))
    assert lane.backend.usage() == (0, 0)


def test_sizes():
    sizes = [byte_size("memory", size) for size in (7, "7", "2K", "1.5 MiB", "2gb")]
    assert sizes == [7, 7, 2048, 1572864, 2_000_000_000]
    for bad in (0, -1, True, 1.5, "lots", "1XB", "0G"):
        with pytest.raises(lanec.Error, match="`memory` cannot be"):
            byte_size("memory", bad)


def test_a_windowed_cache_holds_only_its_window():
    lane, ids = small_lane("windowed"), tokens(300)
    before = lane.backend.usage().pages
    sequence = lane.sequence()
    logits = [sequence.decode(token) for token in ids]
    assert lane.backend.usage().pages - before <= 3
    expected = small_lane("windowed", "numpy").sequence().prefill(ids[:140], all_logits=True)
    np.testing.assert_allclose(logits[:140], expected, atol=1e-4)
    assert sequence.cheap_rollback(290) == 290
    assert sequence.cheap_rollback(100) == 0
    np.testing.assert_array_equal(sequence.call("decode", ids[50], 50), logits[50])  # it needs rows that were freed
    sequence.rollback(100)
    np.testing.assert_array_equal(sequence.decode(ids[100]), logits[100])


MIXED = """
tensor embed[67, 256]

layer attend(name, x, pos, window) {
  tensor keys[context, 2, 128]
  keys[pos] := unflatten(x, [2, -1])
  return x + flatten(attention(unflatten(x, [2, -1]), keys, keys, pos, window = window))
}

step decode(token, pos) {
  return attend("far", attend("near", embed[token], pos, 20), pos, none)[:67]
}
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked to take memory back")
def test_beside_full_layers_the_windowed_part_of_old_pages_is_released(tmp_path):
    lane, oracle = (compile_text(tmp_path, MIXED, target=target, context=256, chunk=16) for target in ("cpu", "numpy"))
    ids, sequence = tokens(200), lane.sequence()
    sequence.prefill(ids[:33])
    sharing = sequence.fork()
    logits = sequence.prefill(ids[33:], all_logits=True)
    np.testing.assert_allclose(logits, oracle.sequence().prefill(ids, all_logits=True)[33:], atol=1e-4)
    slab = lane.backend.plan.state.slabs["near.keys"]
    shared, released, recent = (
        np.count_nonzero(slab.view(lane.backend.pages.memory.read(sequence._timeline.state._pages[index].span)))
        / slab.size
        for index in (0, 2, 5)
    )
    assert lane.backend.usage().bytes < 0.85 * lane.backend.usage().pages * lane.backend.plan.state.page_bytes
    assert released < 0.25 < 0.99 < min(shared, recent)
    np.testing.assert_array_equal(sharing.decode(ids[33]), logits[0])
    sequence.rollback(70)
    np.testing.assert_array_equal(sequence.decode(ids[70]), logits[70 - 33])


FRAMES = """
tensor total[]
step frame(x[4096]: f32) { total := total + sum(x) }
step decode(token, pos) { return total + token }
"""


def test_the_arguments_that_a_history_keeps_count_toward_the_budget(tmp_path):
    lane, frame = compile_text(tmp_path, FRAMES, memory="256KiB", threads=1), np.ones(4096, "f4")
    sequence = lane.sequence()
    with pytest.raises(lanec.OutOfMemory):
        for _ in range(17):
            sequence.call("frame", frame)
            sequence.decode(0)
    used, fork = lane.backend.usage().bytes, sequence.fork()
    assert sequence.pos * frame.nbytes < sequence.size == used == lane.backend.usage().bytes
    assert sequence.decode(0) == 4096 * fork.pos
    fork.close()
    sequence.rollback(2)
    assert sequence.decode(0) == 4096 * 3
    assert sequence.size == lane.backend.usage().bytes < 4 * frame.nbytes


def test_a_stream_of_calls_at_one_position_takes_constant_memory(tmp_path):
    sequence = compile_text(tmp_path, FRAMES, memory="128KiB", threads=1).sequence()
    for _ in range(2):
        for _ in range(100):
            sequence.call("frame", np.ones(4096, "f4"))
        sequence.decode(0)
    sequence.save(tmp_path / "s")
    sequence.rollback(0)
    assert sequence.decode(0) == 100 * 4096
    sequence.close()
    assert sequence.lane.restore(tmp_path / "s").decode(0) == 200 * 4096
