from functools import partial

import pytest

from tests.fuzz.bodies import case
from tests.fuzz.runner import REFUSAL, RESULT, replay


@pytest.mark.slow
def test_a_short_run():
    outcomes = replay(partial(case, target="numpy"), range(40))
    assert outcomes[RESULT] >= 5 and outcomes[REFUSAL] >= 5
