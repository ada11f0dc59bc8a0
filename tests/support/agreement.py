"""Holds a target against the interpreter, and against itself across chunks, batches and threads."""

import random
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
from compiling import as_list, compile_text

import lanec
from lanec.ir import pipeline

# Of the largest element. A last-bit difference can round a narrow cache's element the other way.
TOLERANCES = {"f32": 2e-4, "f16": 2e-3, "q8_0": 2e-2}


def lane_for(folder, program, cache="f32", **options):
    return compile_text(folder, program.text, program.weights, context=program.context, cache=cache, **options)


def attempt(call, *arguments, **options):
    """The results, or the text of the error."""
    try:
        return as_list(call(*arguments, **options))
    except lanec.Error as error:
        return str(error)


def state_of(sequence):
    return [sequence.state[name] for name in sorted(sequence.state)]


def outcomes(lane, program):
    """What each named call gives, and each token up to the first that fails. The state comes last."""
    sequence = lane.sequence()
    results = [attempt(sequence.call, step, *arguments) for step, arguments in program.calls]
    for token in program.tokens:
        results.append(attempt(sequence.decode, token))
        if isinstance(results[-1], str):
            break
    return [*results, state_of(sequence)]


def assert_agree(actual, expected, tolerance=0):
    """Two lists of outcomes. With no tolerance, they must have the same bits."""
    for call, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if isinstance(ours, str) or isinstance(theirs, str):
            assert str(ours) == str(theirs), f"outcome {call}: {str(ours)[:400]}, not {str(theirs)[:400]}"
            continue
        for index, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            label = f"result {index} of outcome {call}"
            assert (a.dtype, a.shape) == (b.dtype, b.shape), label
            if tolerance and a.dtype == np.float32:
                limit = tolerance * np.abs(b).max(initial=1)
                np.testing.assert_allclose(a, b, rtol=0, atol=limit, equal_nan=False, err_msg=label)
            else:
                assert a.tobytes() == b.tobytes(), label


def assert_rows_agree(lane, program, decoded, tolerance=0):
    """Derived prefill and batches give what `outcomes` gave for one token at a time."""
    *steps, state = decoded
    if isinstance(steps[-1], str):
        sequence = lane.sequence()
        assert attempt(sequence.prefill, program.tokens, all_logits=True) == steps.pop()
        assert_agree([state_of(sequence)], [state_of(lane.sequence())])
    tokens = program.tokens[: len(steps)]
    if not tokens:
        return
    sequence = lane.sequence()
    rows = as_list(sequence.prefill(tokens, all_logits=True))
    assert_agree([*zip(*rows, strict=True), state_of(sequence)], [*steps, state], tolerance)

    cuts = sorted({0, len(tokens) // 3, len(tokens) - 1})
    batch = [lane.sequence() for _ in cuts]
    for sequence, cut in zip(batch[1:], cuts[1:], strict=True):
        assert_agree([as_list(sequence.prefill(tokens[:cut]))], [steps[cut - 1]], tolerance)
    rows = as_list(lane.decode(batch, [tokens[cut] for cut in cuts]))
    assert_agree([*zip(*rows, strict=True), state_of(batch[-1])], [*(steps[cut] for cut in cuts), state], tolerance)


@contextmanager
def shuffled_waves(seed):
    """Lanes that are compiled inside list each wave's kernels in another order."""
    compile_steps, order = pipeline.compile_steps, random.Random(seed)

    def shuffled(*arguments):
        compiled = compile_steps(*arguments)
        steps = {
            name: step._replace(waves=tuple(tuple(order.sample(wave, len(wave))) for wave in step.waves))
            for name, step in compiled.plan.steps.items()
        }
        return replace(compiled, plan=compiled.plan._replace(steps=steps))

    with mock.patch.object(pipeline, "compile_steps", shuffled):
        yield


def assert_right(folder, program, cache="f32", **options):
    """Every check above, for the CPU. Gives a lane."""
    lane = lane_for(folder, program, cache, target="cpu", threads=1, **options)
    results = outcomes(lane, program)
    assert_agree(results, outcomes(lane_for(folder, program, cache, target="numpy"), program), TOLERANCES[cache])
    with shuffled_waves(len(program.text)):
        other = lane_for(folder, program, cache, target="cpu", threads=3, chunk=5, **options)
    if program.calls:
        assert_agree(outcomes(other, program), results)
    else:
        assert_rows_agree(lane, program, results)
        assert_rows_agree(other, program, results)
    return lane


def assert_agrees_on(target, folder, program, cache="f32"):
    """For a target whose bits may depend on the batch."""
    lane = lane_for(folder, program, cache, target=target)
    results = outcomes(lane, program)
    assert_agree(results, outcomes(lane_for(folder, program, cache, target="numpy"), program), TOLERANCES[cache])
    if program.tokens:
        assert_rows_agree(lane, program, results, TOLERANCES[cache])
