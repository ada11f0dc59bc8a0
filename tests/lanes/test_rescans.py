"""After a rejected draft, state has the bits that it would have had without the draft."""

import numpy as np
import pytest
from agreement import attempt, lane_for
from cache_programs import FAST, cache_program
from goldens import EVERYTHING, GOLDENS, golden_lane
from random_branches import random_branches
from random_caches import random_caches
from random_programs import random_decode
from small_lanes import small_lane, state_of, tokens
from state_programs import CACHES, LOOP, OTHER_STATE, program_of

from lanec.lanes.state.drafts import check_drafts, confirm, reject
from lanec.lanes.state.sequence import feed

pytestmark = pytest.mark.filterwarnings("ignore::lanec.Notice")
wide = pytest.mark.skipif(not EVERYTHING, reason="set LANEC_TEST_ALL=1")
CASES = OTHER_STATE | CACHES
RESCANNED = ["swapped", "shift register", "counter", "returned", "returned from before its write", "ring"]


def assert_rejections_are_exact(lane, ids, wrong):
    """Three sequences share each forward pass: one drafts nothing, and the others keep more and more."""
    ours, plain = ([lane.sequence() for _ in range(3)] for _ in range(2))
    for kept in (0, 1, 3, 5, 2):
        fed = [ids[sequence.pos :][:count] for sequence, count in zip(ours, (1 + kept, 1, 1 + kept // 2), strict=True)]
        drafts = [[*fed[0], *wrong][:6], fed[1], [*fed[2], *wrong][:4]]
        results = np.split(check_drafts(ours, drafts, [6, 1, 4]), [6, 7])
        for sequence, other, some, rows in zip(ours, plain, fed, results, strict=True):
            assert all(confirm(sequence, sequence.pos, token) for token in some[1:])
            reject(sequence)
            np.testing.assert_array_equal(rows[: len(some)], feed([other], [some], [len(some)]))
            assert (sequence.tokens, state_of(sequence)) == (other.tokens, state_of(other))


@pytest.mark.parametrize("kind", ["recurrent", "hybrid"])
def test_a_rejection_runs_only_scans(kind, monkeypatch):
    lane, runs = small_lane(kind), []
    assert_rejections_are_exact(lane, tokens(20), tokens(5, 1))
    sequence, run, plan = lane.sequence(), lane.backend.run, lane.backend.plan.steps["decode"]
    check_drafts([sequence], [tokens(4)], [4])
    assert confirm(sequence, 1, tokens(4)[1]) and not confirm(sequence, 2, tokens(4)[2] + 1)
    monkeypatch.setattr(lane.backend, "run", lambda *args: runs.append(args) or run(*args))
    assert state_of(sequence)
    ((_, (segment,), step),) = runs
    scans = [wave[at] for wave, part in zip(plan.waves, plan.rescan, strict=True) for at in part.scans]
    assert len(segment.args[0]) == 2 and all(launch.label.startswith("scan") for launch in scans)
    assert step.wave_count <= 2 * len(scans) < len(plan.waves)


@pytest.mark.parametrize(
    "names", [RESCANNED, ["through a matmul", "delay"], *(pytest.param([name], marks=wide) for name in CASES)], ids=str
)
def test_odd_uses_of_state(names, tmp_path):
    lane = lane_for(tmp_path, program := program_of([CASES[name][0] for name in names]), target="cpu", threads=2)
    assert lane.replays_drafts == any(LOOP in CASES[name][1] and not lane.truncates for name in names)
    assert_rejections_are_exact(lane, program.tokens, [2, 7, 6, 9, 0])


def test_state_that_is_copied_in_parts(tmp_path):
    body = "tensor s[3000, 64]; tensor unread[5] = 2; s := s / 2 + f32(arange(3000))[:, none] * x; y = s[2999]"
    lane = lane_for(tmp_path, program := program_of([body]), target="cpu", threads=2)
    assert_rejections_are_exact(lane, program.tokens, [2, 7, 6, 9, 0])


@wide
@pytest.mark.parametrize("case", GOLDENS)
def test_every_golden(case):
    lane = golden_lane(case, "cpu")
    if "decode" in lane.steps and not lane.truncates:
        assert lane.replays_drafts == lane.backend.plan.steps["decode"].overwrites_pages
        assert_rejections_are_exact(lane, tokens(20), tokens(5, 1))


@wide
@pytest.mark.parametrize("name", FAST)
def test_caches_beside_a_scan(name, tmp_path):
    program = cache_program([FAST[name], OTHER_STATE["delay"][0]])
    assert_rejections_are_exact(lane_for(tmp_path, program, target="cpu"), program.tokens, [2, 7, 6, 9, 0])


@wide
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("make", [random_decode, random_branches, random_caches])
def test_random_programs(make, seed, tmp_path):
    lane = lane_for(tmp_path, program := make(seed), target="cpu", threads=2)
    ids = (program.tokens * 22)[:22]
    if lane.context < 22 or isinstance(attempt(lane.sequence().prefill, ids), str):
        pytest.skip("this program is too short, or fails a check")
    assert_rejections_are_exact(lane, ids, ids[:6][::-1])
