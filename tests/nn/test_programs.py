"""Every op and every use of state, against the interpreter and against finite differences."""

import pytest
import torch
from branch_programs import mixture_of_depths
from cache_programs import FAST, SAMPLE, SLOW, cache_program
from cases import CASES, CONTEXT
from compiling import as_list
from goldens import EVERYTHING
from modules import batch_of, check_calls, check_decode, module_of
from random_branches import random_branches
from random_caches import random_caches
from random_programs import random_decode, random_steps
from state_programs import CACHES, OTHER_STATE, program_of

SEEDS = range(100) if EVERYTHING else [11]
STATE, MASKS = CACHES | OTHER_STATE, FAST | SLOW
SOME_STATE = ["read before its write", "written in two parts", "swapped", "moving scatter", "failing assert"]
SOME_MASKS = [*SAMPLE, "a sliding slice", "a window and blocks", "part of a ring", "one too far"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_cases(case):
    module, done = module_of(case.text, case.weights, context=CONTEXT), []

    def run(step, args):
        results = as_list(module(*batch_of(args), step=step, before=done))
        done.append((step, batch_of(args)))
        return [x[0].numpy() for x in results]

    with torch.no_grad():
        case.check(run)


@pytest.mark.parametrize("name", STATE if EVERYTHING else SOME_STATE)
def test_state(tmp_path, name):
    check_decode(tmp_path, program_of([STATE[name][0]]))


@pytest.mark.parametrize("name", MASKS if EVERYTHING else SOME_MASKS)
def test_caches(tmp_path, name):
    check_decode(tmp_path, cache_program([MASKS[name]], tokens=45))


def test_a_mixture_of_depths(tmp_path):
    check_decode(tmp_path, mixture_of_depths()[0])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("generator", [random_decode, random_branches, *[random_caches] * EVERYTHING])
def test_random_decoding(tmp_path, generator, seed):
    check_decode(tmp_path, generator(seed))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_steps(tmp_path, seed):
    check_calls(tmp_path, random_steps(seed))
