"""Random programs, matmuls, attention and tiny models under AddressSanitizer with UBSan, or under ThreadSanitizer.

The sanitisers reserve terabytes of addresses, so lift the runner's cap on memory:

    python -m tests.fuzz sanitised --minutes 8 --seconds 120 --memory 1e6
"""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from agreement import TOLERANCES, assert_agree, assert_rows_agree, lane_for, outcomes
from compiling import compile_text
from goldens import CONTEXT, FOLDER, GOLDENS, expected
from machines import MACHINES, ON_HOST, sanitised
from random_branches import random_branches
from random_programs import random_decode, random_steps
from raw_blocks import IN_GGUF, assert_matmul, random_blocks, values_of, write_gguf

import lanec
from lanec.codegen.cpu import blocks
from lanec.ir.formats import FORMATS


def case(random, scratch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LANEC_ISA", random.choice(ON_HOST[:1] * 6 + [name for name in ON_HOST if name in MACHINES]))
        install(random.choice(("asan", "asan", "tsan")), patch, on_stack=random.random() < 0.7)
        try:
            if random.random() < 0.15:
                check_model(random, random.choice(GOLDENS), random.choice((None, "q8_0", "q4_0")))
            else:
                random.choice((check_program, check_program, check_matmul, check_attention))(random, scratch)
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
    if seed % 7 == 0:
        program = random_branches(seed)
    if random.random() < 0.8:  # each call starts a process
        del program.tokens[5:]
    without = random.sample(lanec.PASSES, random.choice((0, 0, 0, 2, 5, len(lanec.PASSES))))
    lane = lane_for(folder, program, cache, target="cpu", threads=random.randint(2, 3), without=without)
    results = outcomes(lane, program)
    assert_agree(results, outcomes(lane_for(folder, program, cache, target="numpy"), program), TOLERANCES[cache])
    if program.tokens:
        assert_rows_agree(lane, program, results)


def check_matmul(random, folder):
    """A matrix and a stack of experts, of any format and size, against the gguf package."""
    format = FORMATS[random.choice(IN_GGUF)]
    outputs, inputs = random.randint(5, 300), format.block * random.randint(1, 800 // format.block)
    stack = random_blocks(format.name, 3, outputs, inputs)
    weights = write_gguf(folder / "w.gguf", {"w": (format.name, stack[0]), "stack": (format.name, stack)})
    text = f"""tensor w[{outputs}, {inputs}]
        tensor stack[3, {outputs}, {inputs}]
        step f(x[T, {inputs}]: f32, ids[T]) {{ return matvec(w, x), matvec(stack[ids], x) }}"""
    sequence = compile_text(folder, text, weights, target="cpu", threads=random.randint(1, 3)).sequence()
    values, arrays = values_of(stack, format.name), np.random.default_rng(random.getrandbits(32))
    for rows in (1, random.randint(2, 16), random.randint(17, 260)):
        x, ids = arrays.normal(size=(rows, inputs)).astype(np.float32), arrays.integers(0, 3, rows)
        plain, routed = sequence.call("f", x, ids)
        assert_matmul(plain, x, values[0], format.name)
        for expert in set(ids):
            assert_matmul(routed[ids == expert], x[ids == expert], values[expert], format.name)


def check_attention(random, folder):
    """Heads of any size, over enough keys to be split into spans, against the interpreter."""
    heads, group, length = random.randint(1, 2), random.randint(1, 9), random.randint(40, 600)
    features, width = (random.choice((32, 64, 128, random.randint(1, 100))) for _ in range(2))
    text = f"""tensor q[11, {heads * group}, {features}]
        tensor k[11, {heads}, {features}]
        tensor v[11, {heads}, {width}]
        tensor keys[context, {heads}, {features}]
        tensor values[context, {heads}, {width}]
        step decode(token, pos) {{
          keys[pos] := k[token]
          values[pos] := v[token]
          return attention(q[token], keys, values, pos, window = {random.choice(("none", random.randint(1, 400)))})
        }}"""
    arrays, cache = np.random.default_rng(random.getrandbits(32)), random.choice(list(TOLERANCES))
    shapes = {"q": (heads * group, features), "k": (heads, features), "v": (heads, width)}
    weights = {name: arrays.normal(size=(11, *shape)).astype(np.float32) for name, shape in shapes.items()}
    first, *rest = np.split(arrays.integers(0, 11, length), [random.randint(1, length - 37), length - 36, length - 1])
    results = []
    for target in ("cpu", "numpy"):
        lane = compile_text(folder, text, weights, target=target, cache=cache, context=length, threads=3)
        sequence = lane.sequence()
        results.append([[sequence.prefill(first, all_logits=True), *map(sequence.prefill, rest)]])
    assert_agree(*results, TOLERANCES[cache])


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
