"""The bundled drafts against transformers, and in the engine."""

import numpy as np
import pytest
from drafts import CASES, DRAFTS, check_drafts, draft_arguments, quiet_lane
from goldens import EVERYTHING, expected, golden_lane
from small_lanes import alone, run_all, tokens

from lanec.lanes.engine.program_drafter import ProgramDrafter

LOGITS = {"capture": "*draft_logits"}


@pytest.mark.parametrize("case", CASES)
def test_a_draft_has_the_logits_of_transformers(case, tmp_path):
    lane = quiet_lane(**{"draft": True, "target": "numpy"} | draft_arguments(case, tmp_path), **LOGITS)
    assert check_drafts(lane, case)


@pytest.mark.parametrize("case", ["qwen3_5", "glm4_moe"])
def test_a_gguf_file_has_them_too(case):
    assert check_drafts(quiet_lane(weights=DRAFTS / f"{case}.gguf", draft=True, target="numpy", **LOGITS), case)


@pytest.fixture(scope="module", params=CASES if EVERYTHING else ["qwen3_5"])
def on_cpu(request, tmp_path_factory):
    return request.param, quiet_lane(**draft_arguments(request.param, tmp_path_factory.mktemp("draft")))


def test_on_the_cpu_a_draft_changes_neither_logits_nor_rollback(on_cpu):
    case, lane = on_cpu
    check_drafts(lane, case)
    plain, (ids, _) = golden_lane(case, "cpu"), expected(case)
    np.testing.assert_array_equal(*(each.sequence().prefill(ids, all_logits=True) for each in (lane, plain)))
    assert (lane.truncates, lane.windowed) == (plain.truncates, plain.windowed)


def test_the_engine_drafts_as_a_new_sequence_would(on_cpu, monkeypatch):
    """After rejections, prefix hits and preemption. Every other draft is made right, so that some rows stand."""
    lane, drafted = on_cpu[1], []
    jobs = [(tokens(26) + tokens(2, n), 14, {"temperature": 1.0, "seed": n}) for n in range(3)]
    answers = [alone(lane, prompt, count, speculate=None, **sampling) for prompt, count, sampling in jobs]
    texts = {tuple(prompt): prompt + answer for (prompt, *_), answer in zip(jobs, answers, strict=True)}
    predict = ProgramDrafter.predict

    def recorded(self, sequence, known, count):
        drafted.append((list(known), draft := predict(self, sequence, known, count)))
        return draft if len(drafted) % 2 else texts[tuple(known[:28])][len(known) :][:count]

    monkeypatch.setattr(ProgramDrafter, "predict", recorded)
    requests, stats = run_all(lane, jobs, max_batch=2, speculate="draft")
    assert [request.tokens for request in requests] == answers
    assert stats["guessed_tokens"] > stats["accepted_tokens"] > 0 and stats["prefix_hits"] > 0
    layout = lane.backend.plan.state
    monkeypatch.setattr(lane.budget, "limit", lane.budget.used + 2 * layout.dense_bytes + 3 * layout.page_bytes)
    requests, stats = run_all(lane, jobs, prefix_cache=False)
    assert [request.tokens for request in requests] == answers and stats["preemptions"] > 0
    monkeypatch.undo()
    for known, draft in drafted:
        with lane.sequence() as sequence:
            sequence.prefill(known[:-1])
            assert draft == sequence.draft(known[-1], len(draft))
