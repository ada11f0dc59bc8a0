"""The language's table of cases, through the public API on each target."""

import pytest
from cases import CASES, CONTEXT
from compiling import as_list, compile_text

SETTINGS = {"cpu": {"target": "cpu"}, "unoptimised": {"target": "cpu", "optimize": False}, "numpy": {"target": "numpy"}}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case, setting, tmp_path):
    lane = compile_text(tmp_path, case.text, case.weights, context=CONTEXT, cache="f32", **SETTINGS[setting])
    sequence = lane.sequence()
    case.check(lambda step, args: as_list(sequence.call(step, *args)))
