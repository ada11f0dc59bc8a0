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

SEEDS = range(100) if EVERYTHING else [11, 20]
# Finite differences give no slope here. The first two have a softmax whose scores are all lost in a mask of -1e30,
# and the third jumps within the step.
NO_SLOPE = {(random_caches, 43), (random_caches, 71), (random_steps, 85)}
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


@pytest.mark.parametrize(("update", "second"), [("s + w", 2), ("0.5 * s + w", 1.5)])
def test_a_recurrence_that_takes_only_weights(update, second):
    text = f"tensor w[4]\ntensor s[4]\nstep decode(token, pos) {{\n  s := {update}\n  return s * token\n}}"
    w = torch.arange(4.0)
    result = module_of(text, {"w": w}, context=8)(torch.tensor([[1, 1, 1], [2, 3, 4]]))
    assert result.shape == (2, 3, 4) and torch.allclose(result[1, 1], 3 * second * w)


def test_a_mixture_of_depths(tmp_path):
    check_decode(tmp_path, mixture_of_depths()[0])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("generator", [random_decode, random_branches, *[random_caches] * EVERYTHING])
def test_random_decoding(tmp_path, generator, seed):
    check_decode(tmp_path, generator(seed), (generator, seed) not in NO_SLOPE)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_steps(tmp_path, seed):
    check_calls(tmp_path, random_steps(seed), (random_steps, seed) not in NO_SLOPE)
