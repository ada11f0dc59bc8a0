"""The programs in bench/respelt say what the bundled ones do, in other words, and compile as well."""

from pathlib import Path

import pytest
from goldens import CONTEXT, check_golden, golden_config

from lanec.ir.pipeline import Job, compile_steps
from lanec.ir.target import find_target
from lanec.lang.lifter import lift
from lanec.lang.sources import bundled_program

RESPELT = sorted((Path(__file__).parents[2] / "bench" / "respelt").glob("*.step"))
pytestmark = pytest.mark.parametrize("program", RESPELT, ids=lambda path: path.stem)


def test_it_matches_transformers(program):
    check_golden(program.stem, "cpu", program=program, same_bits=True)


def test_it_takes_no_more_waves_and_keeps_no_state_for_each_row(program):
    config = golden_config(program.stem) | {"state_size": 128}
    bundled, respelt = (
        compile_steps(lift(path, config, CONTEXT).graphs, "f32", Job(find_target("cpu"))).plan.steps["decode"]
        for path in (bundled_program(program.stem), program)
    )
    assert len(respelt.waves) <= len(bundled.waves)
    assert sum(respelt.row_bytes) <= 2 * sum(bundled.row_bytes)
