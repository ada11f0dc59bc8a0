"""Whole generated plans on every machine."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
from machines import SAME_FLOATS, machine_fixture

import lanec

pytestmark = pytest.mark.filterwarnings("ignore::lanec.Notice")
machine = machine_fixture(*SAME_FLOATS)

FIXTURES = Path(__file__).parents[1] / "weights" / "fixtures"
TOKENS = np.random.default_rng(0).integers(0, 300, 70)


def logits(model, cuts=(), **options):
    sequence = lanec.compile(weights=FIXTURES / model, cache="f32", context=128, **options).sequence()
    return np.concatenate([sequence.prefill(piece, all_logits=True) for piece in np.split(TOKENS, cuts)])


@cache
def interpreted(model):
    return logits(model, target="numpy")


def assert_right(got, model):
    np.testing.assert_allclose(got, interpreted(model), 0, 2e-5 * np.abs(interpreted(model)).max())


@pytest.mark.slow
@pytest.mark.parametrize("model", ["granitemoe", "mamba"])
def test_a_tiny_model(machine, model):
    whole = logits(model, target="cpu", threads=2)
    assert_right(whole, model)
    np.testing.assert_array_equal(logits(model, [1, 3, 40], target="cpu", threads=3), whole)
