"""The runner tells every kind of fault from a pass, and outlives each."""

import os
import signal
import time
from random import Random

import pytest

from lanec.base.errors import Error
from tests.fuzz.runner import REFUSAL, RESULT, fuzz, replay


def refuse():
    raise Error("no")


def spin():
    while True:
        pass


ACTS = [
    lambda: None,
    refuse,
    lambda: [][0],
    lambda: bytearray(1 << 46),
    lambda: os.kill(os.getpid(), signal.SIGKILL),
    spin,
    lambda: time.sleep(1000),
    lambda: None,
]
BY_DRAW = {Random(seed).random(): act for seed, act in enumerate(ACTS)}


def case(random, scratch):
    assert not any(scratch.iterdir())
    (scratch / "left").touch()
    BY_DRAW[random.random()]()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_faults_are_named_with_their_seeds():
    tally = fuzz(case, range(len(ACTS)), seconds=0.1, memory=1 << 45)
    kinds = {kind.split(" at ")[0]: seeds for kind, seeds in tally.faults.items()}
    assert kinds == {"IndexError": [2], "MemoryError": [3], "crash (SIGKILL)": [4], "OutOfTime": [5], "hang": [6]}
    assert (tally.outcomes[RESULT], tally.outcomes[REFUSAL]) == (2, 1)


def test_a_replayed_fault_is_raised():
    assert replay(case, [0, 1]) == {RESULT: 1, REFUSAL: 1}
    with pytest.raises(IndexError) as caught:
        replay(case, [2])
    assert caught.value.__notes__ == ["seed 2"]
