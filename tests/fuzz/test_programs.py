"""A short seeded run of the fuzzer of programs."""

import pytest

from tests.fuzz.programs import case
from tests.fuzz.runner import REFUSAL, RESULT, replay


@pytest.mark.slow
def test_each_program_gives_a_plan_or_an_error():
    outcomes = replay(case, range(300))
    assert min(outcomes[RESULT], outcomes[REFUSAL]) > 30
