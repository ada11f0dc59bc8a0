from functools import partial

from tests.fuzz.bodies import case
from tests.fuzz.runner import REFUSAL, RESULT, replay


def test_a_short_run():
    outcomes = replay(partial(case, target="numpy"), range(40))
    assert outcomes[RESULT] >= 5 and outcomes[REFUSAL] >= 5
