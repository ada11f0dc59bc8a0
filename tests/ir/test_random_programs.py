"""Seeded random programs, on the CPU against the interpreter."""

import random

import pytest
from agreement import TOLERANCES, assert_right
from plans import job_for, lifted, planned
from random_programs import random_decode, random_steps

from lanec import PASSES


def program_for(seed):
    large = seed % 4 >= 2
    return random_decode(seed, 20, large) if seed % 2 else random_steps(seed, 2, 10, large)


def switched_off(seed):
    return ((), random.Random(seed).sample(PASSES, 5), (), PASSES, ())[seed % 5]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_the_cpu_agrees_with_the_interpreter_and_with_itself(seed, tmp_path):
    assert_right(tmp_path, program_for(seed), list(TOLERANCES)[seed % 3], without=switched_off(seed))


@pytest.mark.parametrize("seed", range(100, 160))
def test_no_wave_has_a_hazard(seed, tmp_path):
    program = program_for(seed)
    planned(lifted(tmp_path, program.text, program.context), job_for(switched_off(seed)), list(TOLERANCES)[seed % 3])
