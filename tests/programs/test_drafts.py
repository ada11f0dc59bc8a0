"""The bundled drafts against transformers."""

import numpy as np
import pytest
from drafts import CASES, DRAFTS, check_drafts, draft_arguments, quiet_lane
from goldens import EVERYTHING, expected, golden_lane

ON_CPU = CASES if EVERYTHING else ["glm4_moe", "gemma4"]
LOGITS = {"capture": "*draft_logits"}


@pytest.mark.parametrize("case", CASES)
def test_a_draft_has_the_logits_of_transformers(case, tmp_path):
    lane = quiet_lane(**{"draft": True, "target": "numpy"} | draft_arguments(case, tmp_path), **LOGITS)
    assert check_drafts(lane, case)


@pytest.mark.parametrize("case", ["qwen3_5", "glm4_moe"])
def test_a_gguf_file_has_them_too(case):
    assert check_drafts(quiet_lane(weights=DRAFTS / f"{case}.gguf", draft=True, target="numpy", **LOGITS), case)


@pytest.mark.parametrize("case", ON_CPU)
def test_on_the_cpu_a_draft_changes_neither_logits_nor_rollback(case, tmp_path):
    lane, plain = quiet_lane(**draft_arguments(case, tmp_path)), golden_lane(case, "cpu")
    check_drafts(lane, case)
    tokens, _ = expected(case)
    ours, theirs = (each.sequence().prefill(tokens, all_logits=True) for each in (lane, plain))
    np.testing.assert_array_equal(ours, theirs)
    assert (lane.truncates, lane.windowed) == (plain.truncates, plain.windowed)
