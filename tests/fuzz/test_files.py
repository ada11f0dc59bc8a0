"""A short run of each fuzzer of files."""

from functools import partial

import pytest

from tests.fuzz import adapters, checkpoints, saved_sequences, shipped, tokenizer_files
from tests.fuzz.runner import REFUSAL, RESULT, replay

RUNS = {
    "checkpoints": (checkpoints.case, 40),
    "shipped checkpoints": (shipped.case, 40),
    "tokenizers": (tokenizer_files.case, 200),
    "adapters": (adapters.case, 60),
    "saved sequences": (partial(saved_sequences.case, samples=["pointers"]), 100),
}


@pytest.mark.slow
@pytest.mark.parametrize("subject", RUNS)
def test_a_damaged_file_is_used_or_refused(subject):
    case, count = RUNS[subject]
    outcomes = replay(case, range(count))
    assert min(outcomes[RESULT], outcomes[REFUSAL]) > count / 10
