"""Random programs and tiny models under AddressSanitizer with UBSan, or under ThreadSanitizer.

The sanitisers reserve terabytes of addresses, so lift the runner's cap on memory:

    python -m tests.fuzz sanitised --minutes 8 --seconds 120 --memory 1e6
"""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from agreement import TOLERANCES, assert_agree, assert_rows_agree, lane_for, outcomes
from goldens import CONTEXT, FOLDER, GOLDENS, expected
from machines import ON_HOST, sanitised
from random_programs import random_decode, random_steps

import lanec
from lanec.codegen.cpu import blocks


def case(random, scratch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LANEC_ISA", random.choice(ON_HOST[:1] * 3 + ON_HOST))
        install(random.choice(("asan", "asan", "tsan")), patch, on_stack=random.random() < 0.7)
        try:
            if random.random() < 0.25:
                check_model(random, random.choice(GOLDENS), random.choice((None, "q8_0", "q4_0")))
            else:
                check_program(random, scratch)
        except lanec.Error as error:  # such as a compiler's failure: no case here should be refused
            raise AssertionError(str(error)) from error


def install(name, patch, on_stack=True):
    """AddressSanitizer sees where a tile ends if it lies on the stack. ThreadSanitizer's passes are rehearsed."""
    if on_stack:
        patch.setattr(blocks, "STACK_BYTES", 1 << 20)
    driver = sanitised(name)
    replace(driver, arguments=("rehearse",) * (name == "tsan")).install(patch)


def check_program(random, folder, length=20):
    """It agrees with the interpreter, and its prefill and batches with its decoding."""
    seed, large, cache = random.getrandbits(32), random.random() < 0.5, random.choice(list(TOLERANCES))
    program = random_decode(seed, length, large) if random.random() < 0.6 else random_steps(seed, 2, length // 2, large)
    if random.random() < 0.8:  # each call starts a process
        del program.tokens[5:]
    without = random.sample(lanec.PASSES, random.choice((0, 0, 0, 2, 5, len(lanec.PASSES))))
    lane = lane_for(folder, program, cache, target="cpu", threads=random.randint(2, 3), without=without)
    results = outcomes(lane, program)
    assert_agree(results, outcomes(lane_for(folder, program, cache, target="numpy"), program), TOLERANCES[cache])
    if program.tokens:
        assert_rows_agree(lane, program, results)


def check_model(random, name, quant):
    """A prefill, and a batch of two that starts from parts of it, give the same bits."""
    tokens, logits = expected(name)
    cache = random.choice(list(TOLERANCES)) if quant else "f32"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lanec.Notice)
        options = {"quant": quant, "cache": cache, "context": CONTEXT, "threads": random.randint(2, 3)}
        lane = lanec.compile(weights=FOLDER / name, target="cpu", **options)
    whole = lane.sequence().prefill(tokens, all_logits=True)
    assert np.isfinite(whole).all()
    if not quant:
        np.testing.assert_allclose(whole, logits, rtol=0, atol=1e-4)
    cuts = random.sample(range(1, len(tokens)), 2)
    batch = [lane.sequence() for _ in cuts]
    for sequence, cut in zip(batch, cuts, strict=True):
        np.testing.assert_array_equal(sequence.prefill(tokens[:cut]), whole[cut - 1])
    np.testing.assert_array_equal(lane.decode(batch, tokens[cuts]), whole[cuts])
